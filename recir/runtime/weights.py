"""Holds a layer's weights once: packed as its step reads them, in their stored type if that is
how it reads them. Whatever else needs a weight takes it from there, a piece at a time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recir.compiler.buffers import StoredType
from recir.compiler.layout import Layout
from recir.formats.arrays import FLOAT32, aligned_zeros
from recir.formats.quantised import CODES, QUANTISED, SCALE, WORD
from recir.formats.stored import StoredTensor, as_stored, block_of, of_rows, widen
from recir.reference.forward import Sliceable
from recir.runtime import packing
from recir.runtime.base import Arrays
from recir.runtime.calls import call_once
from recir.runtime.kernels import Kernel

_DTYPES: dict[StoredType, np.dtype] = {
    StoredType.F32: FLOAT32,
    StoredType.F16: np.dtype(np.float16),
    StoredType.BF16: np.dtype(np.uint16),
    StoredType.INT8: np.dtype(np.int8),
    StoredType.QUANT: np.dtype(np.int8),
    StoredType.WORDS: WORD,
    StoredType.SCALE: np.dtype(np.float16),
    StoredType.SUBSCALES: np.dtype(np.int8),
    StoredType.MINIMUM: np.dtype(np.float16),
    StoredType.SUBMINIMA: np.dtype(np.int8),
    StoredType.FACTORS: WORD,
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
        is_alike = all(pack.layout.shape[:-1] == tensor.shape[:-1] for pack in packs.values())
        self._packs = {element.plane: pack for element, pack in packs.items() if is_alike}

    def __getitem__(self, slices: Any) -> np.ndarray:
        if slices is ...:
            return self._tensor.values()
        box = [range(size)[part] for size, part in zip(self.shape, slices, strict=True)]
        kind = self._tensor.type
        if not self._packs:
            return widen(self._tensor.rows(box[0].start, box[0].stop), kind)[:, *slices[1:]]
        if SCALE in self._packs:
            return self._dequantised(box)
        values = packing.read_box(*next(iter(self._packs.values())), box)
        return _widened_halves(values) if values.dtype == np.float16 else widen(values, kind)

    def _dequantised(self, box: list[range]) -> np.ndarray:
        """In the order that the planes lie in, which spares a transpose."""
        kind, (*rows, columns) = QUANTISED[self._tensor.type], box
        groups = np.arange(columns.start // kind.group, columns[-1] // kind.group + 1) * kind.group

        def part(plane: str) -> tuple[np.ndarray, int]:
            span = kind.spans[plane]
            taken = range(columns.start // span, columns[-1] // span + 1)
            return packing.read_box(*self._packs[plane], [*rows, taken]), taken.start * span

        words, first = part(CODES)
        values = kind.unpacked(words)[..., columns.start - first :][..., : len(columns)]
        values = values.astype(FLOAT32)
        scales = [(name, *part(name), span) for name, span in kind.spans.items() if name != CODES]
        pieces = np.split(values, groups[1:] - columns.start, -1)
        for start, piece in zip(groups, pieces, strict=True):
            planes = {name: x[..., (start - at) // span, None] for name, x, at, span in scales}
            kind.dequantise(piece, planes)
        return values


class Weights:
    def __init__(self, given: Mapping[str, StoredTensor], step: Kernel) -> None:
        """`given` is only borrowed."""
        self.stored = dict(given)
        self._packs: dict[_Key, np.ndarray] = {}
        held = self._held = dict[str, dict[StoredType, _Pack]]()
        wanted: dict[str, list[_Key]] = {}
        for buffer, layout in step.interface.weights:
            if (name := buffer.source or buffer.name) in given:
                wanted.setdefault(name, []).append((name, None, buffer.element, layout))
        for name, keys in wanted.items():
            self._pack(given[name], keys)
            for key in (key for key in keys if key[2] is not StoredType.FACTORS):
                held.setdefault(name, {}).setdefault(key[2], _Pack(self._packs[key], key[3]))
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
                self._pack(self.stored.get(name) or as_stored(derived[name], name), [key])
            found[buffer.name] = self._packs[key]
        return found

    def _pack(self, tensor: StoredTensor, keys: list[_Key]) -> None:
        keys = [*dict.fromkeys(keys)]
        for key, memory in zip(keys, _packed(tensor, [key[2:] for key in keys]), strict=True):
            self._packs.setdefault(key, memory)


def _widened_halves(halves: np.ndarray) -> np.ndarray:
    """By whole-array operations, which take a quarter of the time of NumPy's own conversion."""
    bits = halves.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000
    values = bits.view(FLOAT32)
    values *= np.float32(2.0**112)
    is_finite = max(values.max(), -values.min()) < 2**16
    return values if is_finite else halves.astype(FLOAT32)


def _packed(tensor: StoredTensor, wanted: Sequence[tuple[StoredType, Layout]]) -> list[np.ndarray]:
    """Reads the tensor once for all of its packings, which a plan gives one shape."""
    made, kind = (
        [aligned_zeros(to.size, _DTYPES[e]) for e, to in wanted],
        QUANTISED.get(tensor.type),
    )
    packs = []
    for memory, (element, layout) in zip(made, wanted, strict=True):
        if kind and element is StoredType.FACTORS:
            packing.pack(memory[None], 0, layout, kind.factors(*layout.shape)[None])
        elif layout.shape:
            packs.append((element, _Pack(memory, layout)))
        else:
            memory[:1] = tensor.values().reshape(1)
    if not packs:
        return made
    layouts = [pack.layout for _, pack in packs]
    tensor = tensor.reshape(_shape_of(tensor, layouts[0]))
    for start, raw in tensor.pieces(math.lcm(*(x.block for x in layouts if x.blocked == 0))):
        for element, (memory, layout) in packs:
            if element is StoredType.F32:
                part = widen(raw, tensor.type)
            else:
                part = kind.plane(element.plane, raw) if kind else raw
            where = packing.leading_rows(layout, start, start + len(raw))
            packing.pack(memory[None], *where, part[None])
    return made


def _shape_of(tensor: StoredTensor, layout: Layout) -> tuple[int, ...]:
    """The shape that a plan gives a tensor, from the layout of any of its planes."""
    rows = layout.shape[:-1]
    return *rows, tensor.size // math.prod(rows)


def _behind(packs: dict[StoredType, _Pack], like: StoredTensor) -> StoredTensor:
    """The tensor that was packed."""
    main = next(iter(packs.values()))
    kind = "F32" if StoredType.F32 in packs else like.type
    width, block = like.size // _shape_of(like, main.layout)[0], block_of(kind)

    def read(start: int, stop: int) -> np.ndarray:
        first, last = start // width, -(-stop // width)
        if kind in QUANTISED:
            planes = {element.plane: pack.rows(first, last) for element, pack in packs.items()}
            raw = QUANTISED[kind].blocks(planes)
        else:
            raw = main.rows(first, last)
        return raw.reshape(-1)[(start - first * width) // block : (stop - first * width) // block]

    return StoredTensor(like.shape, kind, read)


def _copied(tensor: StoredTensor) -> StoredTensor:
    return of_rows(tensor.shape, tensor.type, tensor.rows())
