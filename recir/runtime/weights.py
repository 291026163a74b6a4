"""Holds a layer's weights once: packed as its step reads them, in their stored type if that is
how it reads them. Whatever else needs a weight takes it from there, a piece at a time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from recir.compiler.buffers import StoredType
from recir.compiler.layout import Layout
from recir.formats.arrays import FLOAT32, aligned_zeros
from recir.formats.stored import Q8_0_BLOCK, RAW_DTYPES, StoredTensor, as_stored, of_rows, widen
from recir.reference.forward import Sliceable
from recir.runtime import packing
from recir.runtime.base import Arrays
from recir.runtime.calls import call_once
from recir.runtime.kernels import Kernel

_DTYPES: dict[StoredType, np.dtype] = {
    StoredType.F32: FLOAT32,
    StoredType.F16: np.dtype(np.float16),
    StoredType.BF16: np.dtype(np.uint16),
    StoredType.QUANT: np.dtype(np.int8),
    StoredType.SCALE: np.dtype(np.float16),
}
_SMALL = 2**18  # elements

# A weight's name, what derived it if anything did, and how it is held.
_Key = tuple[str, Hashable, StoredType, Layout]


class _Pack(NamedTuple):
    memory: np.ndarray
    layout: Layout

    def rows(self, start: int, stop: int) -> np.ndarray:
        step = self.layout.block if self.layout.blocked == 0 else 1
        first = start - start % step
        where = packing.leading_rows(self.layout, first, stop)
        return packing.unpack(self.memory[None], *where)[0, start - first :]


class _Sliceable(Sliceable):
    """A weight's float32 values, for a tuple of slices."""

    def __init__(self, tensor: StoredTensor, packs: dict[StoredType, _Pack]) -> None:
        self.shape, self._tensor = tensor.shape, tensor
        main = {e: pack for e, pack in packs.items() if pack.layout.shape == tensor.shape}
        self._packs = packs | main if main else {}

    def __getitem__(self, slices: Any) -> np.ndarray:
        if slices is ...:
            return self._tensor.values()
        box = [range(size)[part] for size, part in zip(self.shape, slices, strict=True)]
        kind = self._tensor.type
        if not self._packs:
            return widen(self._tensor.rows(box[0].start, box[0].stop), kind)[:, *slices[1:]]
        element = next(element for element in self._packs if element is not StoredType.SCALE)
        values = packing.read_box(*self._packs[StoredType.F32 if kind == "F32" else element], box)
        if kind != "Q8_0":
            return _widened_halves(values) if kind == "F16" else widen(values, kind)
        first, last = box[-1].start // Q8_0_BLOCK, box[-1][-1] // Q8_0_BLOCK
        scales = packing.read_box(
            *self._packs[StoredType.SCALE], [*box[:-1], range(first, last + 1)]
        )
        values, scales = values.astype(FLOAT32), scales.astype(FLOAT32)
        for group in range(last + 1 - first):
            start = (first + group) * Q8_0_BLOCK - box[-1].start
            values[..., max(0, start) : start + Q8_0_BLOCK] *= scales[..., group, None]
        return values


class Weights:
    def __init__(self, given: Mapping[str, StoredTensor], step: Kernel) -> None:
        """`given` is only borrowed."""
        self.stored = dict(given)
        self._packs: dict[_Key, np.ndarray] = {}
        held = self._held = dict[str, dict[StoredType, _Pack]]()
        for buffer, layout in step.interface.weights:
            if (name := buffer.source or buffer.name) in given:
                memory = self._pack(given[name], (name, None, buffer.element, layout))
                held.setdefault(name, {}).setdefault(buffer.element, _Pack(memory, layout))
        self.stored = {
            name: _behind(held[name], tensor) if name in held and tensor.shape else _copied(tensor)
            for name, tensor in given.items()
        }

    def values_for(self, kernel: Kernel) -> Arrays:
        """The weights that a row-major kernel reads."""
        return {b.name: self.stored[b.name].values() for b, _ in kernel.interface.weights}

    def sliceable(self) -> dict[str, Any]:
        """Each weight for the reference interpreter. A large one is widened a box at a time."""
        return {
            name: _Sliceable(tensor, self._held.get(name, {}))
            if tensor.size > _SMALL
            else tensor.values()
            for name, tensor in self.stored.items()
        }

    def packed_for(self, kernel: Kernel) -> Arrays:
        """The kernel's weights, derived and packed once for all kernels that want them alike."""
        found, prepare = {}, kernel.prepare
        recipe = (prepare.digest, prepare.signature, prepare.flushes) if prepare else None
        derived: Arrays = {}
        for buffer, layout in kernel.interface.weights:
            name = buffer.source or buffer.name
            key = (name, None if name in self.stored else recipe, buffer.element, layout)
            if key not in self._packs:
                if name not in self.stored and not derived:
                    assert prepare is not None
                    derived = call_once(prepare, self.values_for(prepare))
                self._pack(self.stored.get(name) or as_stored(derived[name], name), key)
            found[buffer.name] = self._packs[key]
        return found

    def _pack(self, tensor: StoredTensor, key: _Key) -> np.ndarray:
        if key not in self._packs:
            self._packs.setdefault(key, _packed(tensor, *key[2:]))
        return self._packs[key]


def _widened_halves(halves: np.ndarray) -> np.ndarray:
    """By whole-array operations, which take a quarter of the time of NumPy's own conversion."""
    bits = halves.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000
    values = bits.view(FLOAT32)
    values *= np.float32(2.0**112)
    is_finite = max(values.max(), -values.min()) < 2**16
    return values if is_finite else halves.astype(FLOAT32)


def _packed(tensor: StoredTensor, element: StoredType, layout: Layout) -> np.ndarray:
    memory = aligned_zeros(layout.size, _DTYPES[element])
    if not layout.shape:
        memory[0] = tensor.values().item()
        return memory
    *rows, columns = layout.shape
    tensor = tensor.reshape([*rows, columns * (Q8_0_BLOCK if element is StoredType.SCALE else 1)])
    for start, raw in tensor.pieces(layout.block if layout.blocked == 0 else 1):
        if element is StoredType.F32:
            raw = widen(raw, tensor.type)
        elif tensor.type == "Q8_0":
            raw = raw["scale" if element is StoredType.SCALE else "codes"]
        packing.pack(
            memory[None], *packing.leading_rows(layout, start, start + len(raw)), raw[None]
        )
    return memory


def _behind(packs: dict[StoredType, _Pack], like: StoredTensor) -> StoredTensor:
    """The tensor that was packed."""
    main = next(pack for element, pack in packs.items() if element is not StoredType.SCALE)
    kind, width = "F32" if StoredType.F32 in packs else like.type, math.prod(main.layout.shape[1:])

    def read(start: int, stop: int) -> np.ndarray:
        first, last = start // width, -(-stop // width)
        start, stop = start - first * width, stop - first * width
        values = main.rows(first, last).reshape(-1)[start:stop]
        if kind != "Q8_0":
            return values
        blocks = np.empty(len(values) // Q8_0_BLOCK, RAW_DTYPES[kind])
        scales = packs[StoredType.SCALE].rows(first, last).reshape(-1)
        blocks["scale"] = scales[start // Q8_0_BLOCK : stop // Q8_0_BLOCK]
        blocks["codes"] = values.reshape(-1, Q8_0_BLOCK)
        return blocks

    return StoredTensor(like.shape, kind, read)


def _copied(tensor: StoredTensor) -> StoredTensor:
    return of_rows(tensor.shape, tensor.type, tensor.rows())
