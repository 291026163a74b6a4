"""Turns whatever a caller calls an array into a NumPy one."""

from __future__ import annotations

import math
import mmap
import sys
from collections import deque
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from recir.errors import UsageError
from recir.fpmode import ieee_mode

FLOAT32 = np.dtype(np.float32)
_WORTH_TRIMMING = 2**12  # elements
_CACHE_LINE = 64
_NESTS = list, tuple, deque


def as_float32(value: Any, what: str) -> np.ndarray:
    return as_floats(value, what, FLOAT32)


def as_floats(value: Any, what: str, dtype: np.dtype) -> np.ndarray:
    """A native, aligned, row-major array of `dtype`; `value` itself if it is one already.

    A masked or missing element becomes NaN. An integer that `dtype` cannot hold is refused, and so
    is a finite number that would become infinite.
    """
    if type(value) is np.ndarray and value.dtype is dtype:
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    with ieee_mode(), np.errstate(all="ignore"):
        return np.require(_converted(value, what, dtype), dtype, ["C", "A", "E"]).view(dtype)


def as_whole(value: Any, what: str) -> np.ndarray:
    """An array of whatever type `value` has, for where NaN cannot stand in for an element."""
    array = _as_numpy(value, what)
    if _is_masked(array):
        raise UsageError(f"{what} has masked elements; fill them first")
    return np.asarray(array)


def is_pandas(value: Any) -> bool:
    return _is_of(value, "pandas", "Series", "DataFrame")


def writable_view(value: Any, what: str, dtype: np.dtype) -> np.ndarray:
    """The memory of an array that recir is to write to."""
    if (
        _is_of(value, "torch", "Tensor")
        and not value.requires_grad
        and str(value.dtype) == f"torch.{dtype}"
    ):
        value = _as_numpy(value, what)
    if not isinstance(value, np.ndarray):
        raise UsageError(f"{what} must be a {dtype} NumPy array, not {type(value).__name__}")
    if _is_masked(value):
        raise UsageError(f"{what} has masked elements, which would hide what is written to them")
    if value.dtype != dtype:
        raise UsageError(f"{what} must be {dtype}, not {value.dtype}")
    if not value.flags.writeable:
        raise UsageError(f"{what} is read-only")
    steps = zip(value.shape, value.strides, strict=True)
    if 0 in value.strides and value.size and any(n > 1 and not step for n, step in steps):
        raise UsageError(f"{what} is broadcast: its elements share memory")
    return np.asarray(value)


def aligned_empty(size: int, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """A flat array that starts on a cache line."""
    return _on_cache_line(np.empty(size + _CACHE_LINE // dtype.itemsize, dtype), size)


def aligned_zeros(size: int, dtype: np.dtype = FLOAT32) -> np.ndarray:
    return _on_cache_line(np.zeros(size + _CACHE_LINE // dtype.itemsize, dtype), size)


def sparse_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Float32 zeros that take memory a small page at a time. NumPy would ask for huge pages."""
    memory = mmap.mmap(-1, math.prod(shape) * FLOAT32.itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, FLOAT32).reshape(shape)


def trimmed(array: np.ndarray) -> np.ndarray:
    """The array without the +0 at the end of each axis, which is most of a barely used cache."""
    if array.size < _WORTH_TRIMMING:
        return array
    for axis in np.argsort(array.shape)[::-1]:
        others = tuple(each for each in range(array.ndim) if each != axis)
        used = np.flatnonzero(array.view(f"u{array.itemsize}").any(others))
        array = np.split(array, [used.max(initial=0) + 1], axis)[0]
    return array


def untrimmed(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape == shape:
        return array
    whole = np.zeros(shape, array.dtype)
    whole[*map(slice, array.shape)] = array
    return whole


def _on_cache_line(raw: np.ndarray, size: int) -> np.ndarray:
    start = -raw.ctypes.data % _CACHE_LINE // raw.itemsize
    return raw[start : start + size]


def _is_of(value: Any, library: str, *classes: str) -> bool:
    """Imports nothing: if the library has not been imported, the value is not from it."""
    if type(value) is np.ndarray or value is None:
        return False
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def _is_masked(array: Any) -> bool:
    return _is_of(array, "numpy.ma", "MaskedArray") and np.ma.is_masked(array)


def _converted(value: Any, what: str, dtype: np.dtype) -> np.ndarray:
    if _is_of(value, "pandas", "DataFrame") and not _one_plain_type(value.dtypes):
        # Their common type would be `object`, or a float that hides which were integers.
        columns = [_converted(c, f"column {name!r} of {what}", dtype) for name, c in value.items()]
        return np.stack(columns, axis=1)
    if _is_of(value, "pandas", "Series", "Index"):
        value = value.array
    if _has_gaps(value):
        present = _narrowed(np.asarray(value.dropna()), what, dtype)
        array = np.full(len(value), np.nan, dtype)
        array[~np.asarray(value.isna())] = present
        return array
    array = _as_numpy(value, what)
    if _is_masked(array):
        return _narrowed(np.ma.filled(array, 0), what, dtype, np.ma.getmaskarray(array))
    if isinstance(value, _NESTS) and array.ndim > 1 and _has_unlike_rows(value, array):
        return np.stack([_converted(row, what, dtype) for row in value])
    if isinstance(value, _NESTS) and array.dtype.kind == "f":
        # Joined with floats, the large integers among the numbers have become floats.
        large = np.abs(array) > 2 ** (np.finfo(dtype).nmant + 1)
        if large.any():
            items = np.array(value, object)[large]
            _narrowed(items[[isinstance(item, Integral) for item in items]], what, dtype)
    return _narrowed(np.asarray(array), what, dtype)


def _has_gaps(value: Any) -> bool:
    """Whether it is a pandas column, which knows which of its numbers are missing."""
    return hasattr(getattr(value, "dtype", None), "na_value") and value.dtype.kind in "fiubO"


def _one_plain_type(dtypes: Any) -> bool:
    distinct = set(dtypes)
    return len(distinct) < 2 and all(isinstance(t, np.dtype) and t.kind != "O" for t in distinct)


def _has_unlike_rows(rows: Any, joined: np.ndarray, depth: int = 1) -> bool:
    """Whether joining a list of arrays has dropped a mask, or made floats of integers."""
    for row in rows:
        if isinstance(row, _NESTS):
            if depth + 1 < joined.ndim and _has_unlike_rows(row, joined, depth + 1):
                return True
        elif type(row) is not np.ndarray or row.dtype.kind != joined.dtype.kind:
            return True
    return False


def _narrowed(
    array: np.ndarray, what: str, dtype: np.dtype, missing: np.ndarray | None = None
) -> np.ndarray:
    # ml_dtypes' bfloat16 and its kin have the kind "V", but cast like any float.
    if array.dtype.kind not in "fiubO" and not np.can_cast(array.dtype, np.float64):
        raise UsageError(f"{what} must hold real numbers, not {array.dtype}")
    overflows = []
    with np.errstate(over="call", call=lambda *_: overflows.append(True)):
        if array.dtype == object:
            floats, rounded = _from_objects(array, what, dtype)
        else:
            floats = array.astype(dtype, order="C", copy=False)
            rounded = array.dtype.kind in "iu" and _differ(array, floats)
    if overflows:
        raise _too_large(what, dtype)
    if rounded:
        raise UsageError(
            f"{what} has integers that {dtype} cannot hold; subtract an offset or take "
            "differences first, or convert them to floats yourself to accept the rounding"
        )
    return floats if missing is None else np.where(missing, dtype.type(np.nan), floats)


def _too_large(what: str, dtype: np.dtype) -> UsageError:
    return UsageError(
        f"{what} has numbers too large for {dtype}, which would become infinite; scale them "
        f"first, or convert them to {dtype} yourself to accept that"
    )


def _differ(integers: np.ndarray, floats: np.ndarray) -> bool:
    safe = 2 ** (np.finfo(floats.dtype).nmant + 1)
    if not integers.size or -safe <= int(integers.min()) <= int(integers.max()) <= safe:
        return False
    # The largest integers round up to one that their type lacks.
    beyond = floats >= float(np.iinfo(integers.dtype).max + 1)
    return bool((beyond | (floats.astype(integers.dtype) != integers)).any())


def _from_objects(array: np.ndarray, what: str, dtype: np.dtype) -> tuple[np.ndarray, bool]:
    """What `to_numpy()` makes of a frame with nullable or mixed columns."""
    absent = getattr(sys.modules.get("pandas"), "NA", np.nan)
    numbers = [np.nan if item is absent else item for item in array.flat]
    for number in numbers:
        if not isinstance(number, Real | Decimal | np.bool_):
            raise UsageError(f"{what} must hold real numbers, not {type(number).__name__}")
    try:
        floats = np.array(numbers, dtype)
    except OverflowError:
        raise _too_large(what, dtype) from None
    except ValueError as error:
        raise UsageError(f"{what} is not an array of numbers: {error}") from None
    pairs = list(zip(numbers, floats.tolist(), strict=True))
    # A Decimal past the range of float64 becomes infinite without raising the overflow flag.
    if any(math.isinf(held) and number != held for number, held in pairs):
        raise _too_large(what, dtype)
    rounded = any(isinstance(number, Integral) and int(number) != held for number, held in pairs)
    return floats.reshape(array.shape), rounded


def _as_numpy(value: Any, what: str) -> np.ndarray:
    if _is_of(value, "dask.array", "Array"):  # NumPy's conversion would drop the chunks' masks
        value = value.compute()
    try:
        if not _is_of(value, "torch", "Tensor"):
            return np.asanyarray(value)
        if value.device.type != "cpu":
            raise TypeError(f"it is on the device '{value.device}', and recir runs on the CPU")
        narrow = value.is_floating_point() and value.element_size() < FLOAT32.itemsize
        return (value.detach().float() if narrow else value).numpy(force=True)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise UsageError(f"{what} is not an array of numbers: {error}") from None
