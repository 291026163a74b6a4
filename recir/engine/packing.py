"""Moves elements between row-major order and a layout. It copies bits and computes nothing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from recir.formats.arrays import aligned_zeros
from recir.passes.layout import Layout
from recir.passes.scratch import whole_lines


def packed(array: np.ndarray, layout: Layout) -> np.ndarray:
    memory = aligned_zeros(layout.size)
    pack(memory[None], 0, layout, array[None])
    return memory


def pack(block: np.ndarray, start: int, layout: Layout, value: np.ndarray) -> None:
    """Writes `value`, one for all rows of `block` or one each, at element `start` of each row."""
    for laid_out, logical in _views(block, start, layout, value):
        laid_out[...] = logical


def unpack(block: np.ndarray, start: int, layout: Layout) -> np.ndarray:
    value = np.empty((len(block), *layout.shape), np.float32)
    for laid_out, logical in _views(block, start, layout, value):
        logical[...] = laid_out
    return value


class Row:
    """Several tensors one after another, each on its own cache line."""

    def __init__(self, layouts: dict[str, Layout]) -> None:
        self.layouts, self.starts, self.size = layouts, dict[str, int](), 0
        for name, layout in layouts.items():
            self.starts[name] = self.size
            self.size += whole_lines(layout.size)

    def write(self, block: np.ndarray, name: str, value: np.ndarray) -> None:
        pack(block, self.starts[name], self.layouts[name], value)

    def read(self, block: np.ndarray, name: str) -> np.ndarray:
        return unpack(block, self.starts[name], self.layouts[name])


def _views(
    block: np.ndarray, start: int, layout: Layout, value: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Matching views of both sides: the whole, or else the full blocks and then the rest."""

    def view(offset: int, shape: list[int], strides: list[int]) -> np.ndarray:
        steps = [block.strides[0], *(stride * block.itemsize for stride in strides)]
        return np.lib.stride_tricks.as_strided(
            block[:, start + offset :], [len(block), *shape], steps
        )

    shape, strides, cut = list(layout.shape), list(layout.strides), layout.blocked
    value = value.reshape(len(value), *shape)  # some dimensions may have been merged
    if cut is None:
        yield view(0, shape, strides), value
        return
    full, rest = divmod(shape[cut], layout.block)
    head, tail = np.split(value, [full * layout.block], axis=cut + 1)
    pieces = [*shape[:cut], full, layout.block, *shape[cut + 1 :]]
    stepping = [*strides[:cut], layout.block_stride, *strides[cut:]]
    yield view(0, pieces, stepping), head.reshape(len(value), *pieces)
    if rest:
        yield view(full * layout.block_stride, list(tail.shape[1:]), strides), tail
