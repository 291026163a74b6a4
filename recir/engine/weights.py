"""Holds a layer's weights once: packed as its step reads them, in their stored type if that is
how it reads them. Whatever else needs a weight takes it from there, a piece at a time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from recir.engine import packing
from recir.engine.base import Arrays
from recir.engine.calls import call_once
from recir.engine.kernels import Kernel
from recir.formats.arrays import FLOAT32, aligned_zeros
from recir.formats.stored import Q8_0_BLOCK, RAW_DTYPES, StoredTensor, as_stored, of_rows, widen
from recir.passes.buffers import Element
from recir.passes.layout import Layout

_DTYPES: dict[Element, np.dtype] = {
    Element.F32: FLOAT32,
    Element.F16: np.dtype(np.float16),
    Element.BF16: np.dtype(np.uint16),
    Element.QUANT: np.dtype(np.int8),
    Element.SCALE: np.dtype(np.float16),
}


class _Pack(NamedTuple):
    memory: np.ndarray
    layout: Layout

    def rows(self, start: int, stop: int) -> np.ndarray:
        step = self.layout.block if self.layout.blocked == 0 else 1
        first = start - start % step
        where = packing.leading_rows(self.layout, first, stop)
        return packing.unpack(self.memory[None], *where)[0, start - first :]


class Weights:
    def __init__(self, given: Mapping[str, StoredTensor], step: Kernel) -> None:
        """`given` is only borrowed."""
        self.stored = dict(given)
        self._packs: dict[tuple[str, Hashable, Element, Layout], np.ndarray] = {}
        packed = self.packed_for(step)
        held: dict[str, dict[Element, _Pack]] = {}
        for buffer, layout in step.outline.weights:
            pack = _Pack(packed[buffer.name], layout)
            held.setdefault(buffer.source or buffer.name, {}).setdefault(buffer.element, pack)
        self.stored = {
            name: _behind(held[name], tensor) if name in held and tensor.shape else _copied(tensor)
            for name, tensor in given.items()
        }

    def values_for(self, kernel: Kernel) -> Arrays:
        """The weights that a row-major kernel reads."""
        return {b.name: self.stored[b.name].values() for b, _ in kernel.outline.weights}

    def packed_for(self, kernel: Kernel) -> Arrays:
        """The kernel's weights, derived and packed once for all kernels that want them alike."""
        found, prepare = {}, kernel.prepare
        recipe = (prepare.key, prepare.signature) if prepare else None
        derived: Arrays = {}
        for buffer, layout in kernel.outline.weights:
            name = buffer.source or buffer.name
            key = (name, None if name in self.stored else recipe, buffer.element, layout)
            if key not in self._packs:
                if name not in self.stored and not derived:
                    assert prepare is not None
                    derived = call_once(prepare, self.values_for(prepare))
                tensor = self.stored.get(name) or as_stored(derived[name], name)
                self._packs.setdefault(key, _packed(tensor, buffer.element, layout))
            found[buffer.name] = self._packs[key]
        return found


def _packed(tensor: StoredTensor, element: Element, layout: Layout) -> np.ndarray:
    memory = aligned_zeros(layout.size, _DTYPES[element])
    if not layout.shape:
        memory[0] = tensor.values().item()
        return memory
    *rows, columns = layout.shape
    tensor = tensor.reshape([*rows, columns * (Q8_0_BLOCK if element is Element.SCALE else 1)])
    for start, raw in tensor.pieces(layout.block if layout.blocked == 0 else 1):
        if element is Element.F32:
            raw = widen(raw, tensor.type)
        elif tensor.type == "Q8_0":
            raw = raw["scale" if element is Element.SCALE else "codes"]
        packing.pack(
            memory[None], *packing.leading_rows(layout, start, start + len(raw)), raw[None]
        )
    return memory


def _behind(packs: dict[Element, _Pack], like: StoredTensor) -> StoredTensor:
    """The tensor that was packed."""
    main = next(pack for element, pack in packs.items() if element is not Element.SCALE)
    kind, width = "F32" if Element.F32 in packs else like.type, math.prod(main.layout.shape[1:])

    def read(start: int, stop: int) -> np.ndarray:
        first, last = start // width, -(-stop // width)
        start, stop = start - first * width, stop - first * width
        values = main.rows(first, last).reshape(-1)[start:stop]
        if kind != "Q8_0":
            return values
        blocks = np.empty(len(values) // Q8_0_BLOCK, RAW_DTYPES[kind])
        scales = packs[Element.SCALE].rows(first, last).reshape(-1)
        blocks["scale"] = scales[start // Q8_0_BLOCK : stop // Q8_0_BLOCK]
        blocks["codes"] = values.reshape(-1, Q8_0_BLOCK)
        return blocks

    return StoredTensor(like.shape, kind, read)


def _copied(tensor: StoredTensor) -> StoredTensor:
    return of_rows(tensor.shape, tensor.type, tensor.rows())
