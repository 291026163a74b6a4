"""Checks and converts arguments, before anything is computed from them."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from recir.errors import LimitError, SpecError, UsageError, violation, worded
from recir.formats.arrays import as_floats, as_whole, writable_view
from recir.ir import Index, Node, Tensor
from recir.runtime.base import Arrays, Tokens

MAX_THREADS = 256


def whole_number(value: Any, what: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{what} must be an integer of at least {least}, not {value!r}")
    return int(value)


def flag(value: Any, what: str) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise UsageError(f"{what} must be True or False, not {value!r:.60}")
    return bool(value)


def booleans(array: np.ndarray, what: str) -> np.ndarray:
    if array.dtype == bool:
        return array
    if array.dtype.kind not in "iuf" or (array != (flags := array == 1)).any():
        raise UsageError(f"{what} must hold only True and False, or 1 and 0")
    return np.asarray(flags)


def thread_count(value: Any) -> int:
    threads = whole_number(value, "threads", 1)
    if threads > MAX_THREADS:
        raise LimitError(f"threads is {threads}; the limit is {MAX_THREADS}")
    return threads


def names_among(given: Any, argument: str, known: Collection[str], what: str) -> list[str]:
    """One name or several; None stands for all."""
    names = known if given is None else [given] if isinstance(given, str) else given
    try:
        chosen = list(names)
    except TypeError:
        raise UsageError(
            f"{argument} must be a list of names, not {type(given).__name__}"
        ) from None
    for name in chosen:
        if not isinstance(name, str) or name not in known:
            raise unknown_name(name, what, known)
    return chosen


def whole_numbers(values: Any, what: str) -> np.ndarray:
    array = as_whole(list(values) if isinstance(values, range) else values, what)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"{what} must be a flat list of integers")
    if array.size and array.max() > np.iinfo(np.int64).max:
        raise UsageError(f"{what} has {array.max()}, which is too large")
    return array.astype(np.int64)


def unknown_name(name: Any, what: str, known: Iterable[str]) -> UsageError:
    names = list(known)
    close = difflib.get_close_matches(str(name), names, 1)
    hint = f"did you mean '{close[0]}'?" if close else f"there are: {', '.join(names)}"
    return UsageError(f"{name!r} is not {what}; {hint}")


def input_rows(
    node: Node,
    inputs: Sequence[Any],
    dtype: np.dtype,
    streams: int | None,
    timed: bool,
    packed: bool = False,
    may_hold: bool = False,
) -> list[np.ndarray]:
    """Each input as `[streams, tokens, width]`, from arrays with the leading axes of the call."""
    if len(inputs) != len(node.inputs):
        declared = ", ".join(map(str, node.inputs))
        raise UsageError(
            f"the node takes {len(node.inputs)} inputs ({declared}), not {len(inputs)}"
        )
    pairs = zip(node.inputs, inputs, strict=True)
    arrays = [as_floats(value, _declared(tensor).title, dtype) for tensor, value in pairs]
    if may_hold and len(arrays) > 1:
        arrays = _with_held(node, arrays, streams)
    rows = [
        token_rows(array, tensor, streams, timed, position, packed)
        for position, (tensor, array) in enumerate(zip(node.inputs, arrays, strict=True))
    ]
    if len({row.shape[1] for row in rows}) > 1:
        counts = (f"{t.name} has {r.shape[1]}" for t, r in zip(node.inputs, rows, strict=True))
        raise UsageError(f"the inputs differ in their number of tokens: {', '.join(counts)}")
    return rows


def _with_held(node: Node, arrays: list[np.ndarray], streams: int | None) -> list[np.ndarray]:
    """Beside a sequence, a number, a row or a row for each stream is repeated for every token."""
    batch = () if streams is None else (streams,)
    held: dict[int, np.ndarray] = {}
    timed = []
    for place, (tensor, array) in enumerate(zip(node.inputs, arrays, strict=True)):
        rows, shape = row_shapes(tensor), array.shape
        if not shape or shape in rows:
            held[place] = array.reshape(-1)
        elif batch and shape[:1] == batch and shape[1:] in rows:
            held[place] = array.reshape(*batch, 1, tensor.numel)
        if len(shape) > len(batch) and (place not in held or shape[len(batch) + 1 :] in rows):
            timed.append(place)
    # A sequence of one token may look like a row, so any other comes first.
    if not held or (first := min(timed, key=held.__contains__, default=None)) is None:
        return arrays
    leading, found = (*batch, arrays[first].shape[len(batch)]), list(arrays)
    for place in held.keys() - {first}:
        found[place] = np.empty((*leading, node.inputs[place].numel), arrays[place].dtype)
        found[place][...] = held[place]
    return found


def row_shapes(tensor: Tensor) -> tuple[tuple[int, ...], ...]:
    """A row is flat or in its declared shape. One of width 1 may be a bare number."""
    return _declared(tensor).rows


class _Declared(NamedTuple):
    title: str
    width: int
    rows: tuple[tuple[int, ...], ...]


def _declared(tensor: Tensor) -> _Declared:
    """Working these out anew would be much of a short call's time."""
    return _described(tensor.name, tensor.indices)


@lru_cache(maxsize=1024)
def _described(name: str, indices: tuple[Index, ...]) -> _Declared:
    tensor = Tensor(name, indices)
    rows = (tensor.numel,), tensor.shape, *[()] * (tensor.numel == 1)
    return _Declared(f"input {tensor}", tensor.numel, rows)


def token_rows(
    array: np.ndarray,
    tensor: Tensor,
    streams: int | None,
    timed: bool,
    position: int,
    packed: bool = False,
) -> np.ndarray:
    axes = (streams is not None) + timed
    leading, row, width = array.shape[:axes], array.shape[axes:], _declared(tensor).width
    # An empty list says nothing of its rows.
    row_fits = row in row_shapes(tensor) or (not row and 0 in leading)
    if len(leading) == axes and row_fits and (streams is None or leading[0] == streams):
        return array.reshape(1 if streams is None else streams, leading[-1] if timed else 1, width)
    expected = [
        *([] if streams is None else [str(streams)]),
        *["N" if packed else "T"] * timed,
        str(width),
    ]
    problem = f"{tensor} has width {width}, so its shape must be [{', '.join(expected)}]"
    problem += f", not {list(array.shape)}"
    if row_fits or array.shape[-1:] == (width,):
        if packed:
            raise UsageError(f"{problem}: with `offsets`, the streams' rows follow one another")
        advice = worded(
            "`step` takes one token and `run` a sequence, "
            "after one more axis if the state was made with `batch=`",
            "for a batch, every input has one more axis in front",
        )
        raise UsageError(f"{problem}: {advice}")
    raise SpecError(violation(34, problem, f"inputs[{position}]"))


def stream_lengths(lengths: Any, streams: int) -> np.ndarray:
    given = whole_numbers([lengths] if isinstance(lengths, Integral) else lengths, "lengths")
    if len(given) != streams:
        raise UsageError(f"lengths has {len(given)} entries for {streams} streams")
    return given


def tokens_of(rows: list[np.ndarray], lengths: Any, threads: Any) -> Tokens:
    streams, count = rows[0].shape[:2]
    threads = thread_count(threads)
    if lengths is None:
        return Tokens(rows, [count] * streams, threads)
    given = stream_lengths(lengths, streams)
    if ((given < 0) | (given > count)).any():
        raise UsageError(f"lengths must be between 0 and the {count} tokens given: {given}")
    return Tokens(rows, given.tolist(), threads)


def output_view(out: Any, tensor: Tensor, leading: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    view = writable_view(out, "out", dtype)
    if view.shape[: len(leading)] != leading or view.shape[len(leading) :] not in row_shapes(
        tensor
    ):
        flat = (*leading, tensor.numel)
        raise UsageError(f"out must have the shape {list(flat)}, not {list(view.shape)}")
    return view


def stand_in(out: Any, tensor: Tensor, leading: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array to compute into, for a Series or a frame, which lends no writable memory."""
    for held in out.dtypes if out.ndim > 1 else [out.dtype]:
        plain = getattr(held, "numpy_dtype", held)  # a nullable column's values
        if not isinstance(plain, np.dtype) or plain.kind != "f" or plain.itemsize < dtype.itemsize:
            raise UsageError(f"out must be {dtype}, not {held}")
    return output_view(np.empty(out.shape, dtype), tensor, leading, dtype)


def is_direct(view: np.ndarray, others: Iterable[np.ndarray]) -> bool:
    """Whether a kernel can write straight to `view` while it reads `others`."""
    flags = view.flags
    return (
        flags.c_contiguous
        and flags.aligned
        and not any(np.may_share_memory(view, other) for other in others)
    )


def state_values(node: Node, values: Any, streams: int | None, dtype: np.dtype) -> Arrays:
    """Named state tensors as `[streams, *shape]`, or `[1, *shape]` if all streams get the same."""
    if not isinstance(values, Mapping):
        raise UsageError(f"state values must be a mapping by name, not {type(values).__name__}")
    tensors = {tensor.name: tensor for tensor in node.states}
    arrays = {}
    for name, value in values.items():
        if name not in tensors:
            raise unknown_name(name, "a state tensor", tensors)
        tensor, what = tensors[name], f"state '{name}'"
        array = integer_values(value, what) if tensor.is_integer else as_floats(value, what, dtype)
        if _holds(array.shape, tensor):
            arrays[name] = array.reshape(1, *tensor.shape)
        elif array.shape[:1] == (streams,) and _holds(array.shape[1:], tensor):
            arrays[name] = array.reshape(len(array), *tensor.shape)
        else:
            batched = "" if streams is None else f" or {[streams, *tensor.shape]}"
            raise UsageError(
                f"state '{name}' must have the shape {list(tensor.shape)}{batched}, "
                f"not {list(array.shape)}"
            )
    return arrays


def integer_values(value: Any, what: str) -> np.ndarray:
    """A new int64 array of the same numbers. Floats will do if they are whole."""
    array = as_whole(value, what)
    if array.dtype.kind not in "fiub":
        raise UsageError(f"{what} holds 64-bit integers, so it cannot take {array.dtype} values")
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int64)
    differs = integers != array
    if array.dtype.kind == "f":  # on some CPUs 2^63 becomes the largest int64, which equals it
        differs |= array >= np.float64(2**63)
    if differs.any():
        raise UsageError(f"{what} holds 64-bit integers, so it cannot take {array[differs][0]}")
    return integers


def _holds(shape: tuple[int, ...], tensor: Tensor) -> bool:
    """Whether `shape` is the tensor's own or its flat one, give or take axes of size 1."""
    sizes = [size for size in shape if size != 1]
    declared = [size for size in tensor.shape if size != 1]
    return sizes in (declared, [math.prod(declared)])
