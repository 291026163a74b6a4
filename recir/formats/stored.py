"""A weight tensor in the type that it is stored in, read a piece at a time."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from recir.errors import UsageError
from recir.formats.arrays import FLOAT32, as_float32
from recir.formats.quantised import QUANTISED, common_type

Shape = tuple[int, ...]

# NumPy has no bfloat16, so those values travel as their bits.
RAW_DTYPES: dict[str, np.dtype] = {
    "F32": FLOAT32,
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(np.uint16),
    "INT8": np.dtype(np.int8),
    "UINT8": np.dtype(np.uint8),
    **{name: kind.dtype for name, kind in QUANTISED.items()},
}
VALUES = "weight"  # the one plane of a type that NumPy has
_WHOLE = {"BF16": "bits"}
_PIECE = 1 << 20  # elements


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Holds no values of its own: each call reads them from the file or the caller's array.

    What a call returns may be a view of that array, so it must be copied to be kept or changed.
    """

    shape: Shape
    _stored_type: str
    # Row-major elements from start to stop, flat and raw. Both ends lie between blocks.
    _read: Callable[[int, int], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str:
        """A key of RAW_DTYPES. It is F32 in a shape whose rows would split quantised blocks."""
        block = block_of(self._stored_type)
        if block > 1 and (len(self.shape) < 2 or self.shape[-1] % block):
            return "F32"
        return self._stored_type

    def reshape(self, shape: Sequence[int]) -> StoredTensor:
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        return replace(self, shape=tuple(shape))

    def item(self, number: int) -> StoredTensor:
        """One entry of the leading axis."""
        origin = number * math.prod(self.shape[1:])
        read = self._read if self.type == self._stored_type else self._widened
        return StoredTensor(self.shape[1:], self.type, lambda a, b: read(origin + a, origin + b))

    def rows(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """`[start:stop]` in RAW_DTYPES[type], row-major. The last axis counts blocks, if any."""
        count, *inner = self.shape or (1,)
        taken, width = range(count)[start:stop], math.prod(inner)
        first, last = taken.start * width, (taken.start + len(taken)) * width
        if self.type in QUANTISED:
            inner[-1] //= block_of(self.type)
        if first == last:
            return np.empty((len(taken), *inner), RAW_DTYPES[self.type])
        read = self._read if self.type == self._stored_type else self._widened
        return read(first, last).reshape(len(taken), *inner)

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, np.ndarray]]:
        """Each first row's number and a few megabytes of `rows`, a multiple of `multiple` rows."""
        count, *inner = self.shape or (1,)
        step = max(1, _PIECE // max(1, math.prod(inner) * multiple)) * multiple
        for start in range(0, count, step):
            yield start, self.rows(start, start + step)

    def planes(self) -> dict[str, np.ndarray]:
        """The whole tensor in as few bytes as it is held in, for `of_planes`."""
        if (kind := QUANTISED.get(self.type)) is None:
            return {_WHOLE.get(self.type, VALUES): self.rows().reshape(self.shape)}
        parts = [[kind.plane(name, raw) for name in kind.spans] for _, raw in self.pieces()]
        return dict(zip(kind.spans, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def values(self) -> np.ndarray:
        """The whole tensor as float32."""
        if self._stored_type == "F32" and self.size:
            return self._read(0, self.size).reshape(self.shape)
        values = np.empty(self.size, FLOAT32)
        for start in range(0, self.size, _PIECE):
            values[start : start + _PIECE] = self._widened(start, min(start + _PIECE, self.size))
        return values.reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values(), dtype, copy=copy or None)

    def __reduce__(self) -> tuple[Any, ...]:
        return of_rows, (self.shape, self.type, self.rows())

    def _widened(self, start: int, stop: int) -> np.ndarray:
        block = block_of(self._stored_type)
        first = start - start % block
        raw = self._read(first, stop + -stop % block)
        return widen(raw, self._stored_type)[start - first : stop - first]


def block_of(stored_type: str) -> int:
    """The values in one raw element."""
    return QUANTISED[stored_type].block if stored_type in QUANTISED else 1


def of_rows(shape: Shape, stored_type: str, rows: np.ndarray) -> StoredTensor:
    """A tensor that holds its own copy of `rows`."""
    raw = np.array(rows).reshape(-1).view(RAW_DTYPES[stored_type])
    raw.flags.writeable = False
    unit = block_of(stored_type)
    return StoredTensor(shape, stored_type, lambda start, stop: raw[start // unit : stop // unit])


def of_planes(shape: Shape, stored_type: str, planes: Mapping[str, np.ndarray]) -> StoredTensor:
    """A tensor that shares the memory of its planes. It is a ValueError if they do not fit."""
    kind, block = QUANTISED.get(stored_type), block_of(stored_type)
    wanted = {_WHOLE.get(stored_type, VALUES): (shape, RAW_DTYPES[stored_type])}
    if kind and len(shape) > 1 and shape[-1] % block == 0:
        wanted = {n: (kind.plane_shape(n, shape), kind.plane_dtype(n)) for n in kind.spans}
    if {name: (plane.shape, plane.dtype) for name, plane in planes.items()} != wanted:
        raise ValueError(f"its arrays are not those of a {stored_type} tensor of {list(shape)}")
    if kind is None:
        return StoredTensor(shape, stored_type, partial(_span, planes[min(planes)]))

    def read(start: int, stop: int) -> np.ndarray:
        first, last = start // shape[-1], -(-stop // shape[-1])
        rows = {name: x.reshape(-1, x.shape[-1])[first:last] for name, x in planes.items()}
        origin = first * shape[-1]
        return kind.blocks(rows).reshape(-1)[(start - origin) // block : (stop - origin) // block]

    return StoredTensor(shape, stored_type, read)


def widen(raw: np.ndarray, stored_type: str) -> np.ndarray:
    """The exact float32 values of raw rows."""
    if stored_type == "BF16":
        return (raw.astype(np.uint32) << 16).view(FLOAT32)
    with np.errstate(all="ignore"):
        if stored_type in QUANTISED:
            return QUANTISED[stored_type].widened(raw)
        return raw.astype(FLOAT32, copy=False)


def as_stored(value: Any, what: str) -> StoredTensor:
    """Shares the memory of an array that has a stored type, and converts anything else."""
    if isinstance(value, StoredTensor):
        return value
    stored_type, array = _shared(value) or ("F32", as_float32(value, what))
    return StoredTensor(array.shape, stored_type, lambda start, stop: _span(array, start, stop))


def stack(tensors: Sequence[StoredTensor]) -> StoredTensor:
    """Tensors of one shape along a new leading axis. Mixed types are read as one that holds all."""
    if len(shapes := {tensor.shape for tensor in tensors}) != 1:
        raise UsageError(f"cannot stack tensors of the shapes {sorted(map(list, shapes))}")
    parts, size = tuple(tensors), tensors[0].size
    types = {part._stored_type for part in parts}
    common = common_type(types) or (min(types) if len(types) == 1 else "F32")
    if size % block_of(common):
        common = "F32"

    def span_of(part: StoredTensor, start: int, stop: int) -> np.ndarray:
        if common in QUANTISED:
            return QUANTISED[common].converted(part._read(start, stop))
        return (part._read if part._stored_type == common else part._widened)(start, stop)

    def read(start: int, stop: int) -> np.ndarray:
        spans = []
        for number in range(start // size, -(-stop // size)):
            part, origin = parts[number], number * size
            ends = max(start - origin, 0), min(stop - origin, size)
            spans.append(span_of(part, *ends))
        return spans[0] if len(spans) == 1 else np.concatenate(spans)

    return StoredTensor((len(parts), *parts[0].shape), common, read)


def type_of(dtype: Any) -> str | None:
    """The stored type of a NumPy or torch dtype that has one."""
    name = str(dtype).removeprefix("torch.")
    floats = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
    return (floats | {"int8": "INT8", "uint8": "UINT8"}).get(name)


def _shared(value: Any) -> tuple[str, np.ndarray] | None:
    stored_type = type_of(getattr(value, "dtype", None))
    if stored_type is None:
        return None
    if type(value) in (np.ndarray, np.memmap):  # other subclasses mean more than their memory
        return stored_type, np.asarray(value).view(RAW_DTYPES[stored_type])
    torch = sys.modules.get("torch")
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and value.device.type == "cpu":
        try:
            plain = value.detach().resolve_neg()
            array = np.from_dlpack(plain.view(torch.int16) if stored_type == "BF16" else plain)
        except (RuntimeError, BufferError, TypeError):  # sparse, say; as_float32 will name it
            return None
        return stored_type, array.view(RAW_DTYPES[stored_type])
    return None


def _span(array: np.ndarray, start: int, stop: int) -> np.ndarray:
    """A range of the flat elements. Of a strided array, it copies only the rows that it touches."""
    if array.ndim and not array.flags.c_contiguous:
        width = array.size // len(array)
        first = start // width
        array = array[first : -(-stop // width)]
        start, stop = start - first * width, stop - first * width
    return np.require(array.reshape(-1)[start:stop], requirements=["C", "A"])
