"""Boxes of index values, small enough that a body's values over one fit in bounded memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from recir import ir

_MAX_POINTS = 1 << 16
_MAX_VALUES = 1 << 23


class Block(NamedTuple):
    """A range for each live index. One longer than 1 is an array axis, in the order of `spans`.

    A sum puts its index first, so values from outside it broadcast as they are. `room` is the
    number of points that a value may have.
    """

    spans: dict[ir.Index, range]
    room: int

    @property
    def axes(self) -> list[ir.Index]:
        return [index for index, span in self.spans.items() if len(span) > 1]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(span.start, span.stop) for span in self.spans.values())

    def shape_of(self, indices: frozenset[ir.Index]) -> tuple[int, ...]:
        """The shape of a value that depends on `indices` alone."""
        return tuple(len(self.spans[index]) if index in indices else 1 for index in self.axes)

    def part_of(self, tensor: np.ndarray) -> np.ndarray:
        """A view of the target's elements in this block, with the block's axes."""
        return tensor[self.slices].squeeze()

    def terms_of(self, total: ir.Sum) -> Iterator[Block]:
        """This block extended by the summed index, a run of ascending values at a time."""
        length = max(1, self.room // math.prod(self.shape_of(total.free)))
        for span in _runs(total.index.size, length):
            yield Block({total.index: span, **self.spans}, self.room)

    def window(
        self, read: ir.Read, tensor: np.ndarray
    ) -> tuple[tuple[slice, ...], np.ndarray] | None:
        """The points at which a read is in range, and a view of the elements that it takes there.

        None if there is no such point. `tensor` is C-contiguous.
        """
        spans = {index: self.spans[index] for index in read.free}
        for (along, offset, _), size in zip(read.subscripts, tensor.shape, strict=True):
            if along:
                span = spans[along]
                spans[along] = range(max(span.start, -offset), min(span.stop, size - offset))
            if not (spans[along] if along else 0 <= offset < size):
                return None
        first = 0
        strides = dict.fromkeys(self.axes, 0)
        for (along, offset, _), stride in zip(read.subscripts, tensor.strides, strict=True):
            first += stride * (offset + (spans[along].start if along else 0))
            if along in strides:
                strides[along] += stride
        shape, points = [], []
        for index in strides:
            whole = self.spans[index]
            span = spans.get(index, whole[:1])
            shape.append(len(span))
            points.append(slice(span.start - whole.start, span.stop - whole.start))
        view = np.ndarray(shape, tensor.dtype, tensor.data, first, list(strides.values()))
        return tuple(points), view


def cover(indices: tuple[ir.Index, ...], body: ir.Expr) -> Iterator[Block]:
    """Blocks that hold each element of a target once."""
    room = left = _room(body)
    runs = []
    for index in reversed(indices):
        length = min(index.size, left)
        left //= length
        runs.append(_runs(index.size, length))
    for spans in itertools.product(*reversed(runs)):
        yield Block(dict(zip(indices, spans, strict=True)), room)


@lru_cache(maxsize=1024)
def _room(body: ir.Expr) -> int:
    return max(1, min(_MAX_POINTS, _MAX_VALUES // sum(1 for _ in ir.postorder(body))))


def _runs(size: int, length: int) -> Iterator[range]:
    return (range(start, min(start + length, size)) for start in range(0, size, length))
