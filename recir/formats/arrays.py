"""Turns whatever a caller calls an array into a NumPy one."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from recir.errors import UsageError
from recir.fpmode import ieee_mode

FLOAT32 = np.dtype(np.float32)
_CACHE_LINE = 64


def as_float32(value: Any, what: str) -> np.ndarray:
    return as_floats(value, what, FLOAT32)


def as_floats(value: Any, what: str, dtype: np.dtype) -> np.ndarray:
    """A native, aligned, row-major array of `dtype`; `value` itself if it is one already."""
    if type(value) is np.ndarray and value.dtype is dtype:
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    with ieee_mode(), np.errstate(all="ignore"):
        array = _as_numpy(value, what)
        # ml_dtypes' bfloat16 and its kin have the kind "V", but cast like any float.
        if array.dtype.kind not in "fiub" and not np.can_cast(array.dtype, np.float64):
            raise UsageError(f"{what} must hold real numbers, not {array.dtype}")
        return np.require(array, dtype, ["C", "A", "E"]).view(dtype)


def writable_view(value: Any, what: str, dtype: np.dtype) -> np.ndarray:
    """The memory of an array that recir is to write to."""
    if _is_torch(value) and not value.requires_grad and str(value.dtype) == f"torch.{dtype}":
        value = _as_numpy(value, what)
    if not isinstance(value, np.ndarray):
        raise UsageError(f"{what} must be a {dtype} NumPy array, not {type(value).__name__}")
    if value.dtype != dtype:
        raise UsageError(f"{what} must be {dtype}, not {value.dtype}")
    if not value.flags.writeable:
        raise UsageError(f"{what} is read-only")
    if value.size and any(n > 1 and not s for n, s in zip(value.shape, value.strides, strict=True)):
        raise UsageError(f"{what} is broadcast: its elements share memory")
    return np.asarray(value)


def aligned_empty(size: int, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """A flat array that starts on a cache line."""
    return _on_cache_line(np.empty(size + _CACHE_LINE // dtype.itemsize, dtype), size)


def aligned_zeros(size: int, dtype: np.dtype = FLOAT32) -> np.ndarray:
    return _on_cache_line(np.zeros(size + _CACHE_LINE // dtype.itemsize, dtype), size)


def _on_cache_line(raw: np.ndarray, size: int) -> np.ndarray:
    start = -raw.ctypes.data % _CACHE_LINE // raw.itemsize
    return raw[start : start + size]


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _as_numpy(value: Any, what: str) -> np.ndarray:
    try:
        if not _is_torch(value):
            return np.asarray(value)
        if value.device.type != "cpu":
            raise TypeError(f"it is on the device '{value.device}', and recir runs on the CPU")
        narrow = value.is_floating_point() and value.element_size() < FLOAT32.itemsize
        return (value.detach().float() if narrow else value).numpy(force=True)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise UsageError(f"{what} is not an array of numbers: {error}") from None
