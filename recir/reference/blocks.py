"""Boxes of index values, small enough that a body's values over one fit in bounded memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from recir import ir
from recir.reference.primitives import Array

_MAX_POINTS = 1 << 18
_MAX_VALUES = 1 << 23
_TERMS = 256  # of a long sum at a time, so that a block takes whole lines of a matrix


class Block(NamedTuple):
    """A range for each live index. One longer than 1 is an array axis, in the order of `spans`.

    A reduction puts its index first, so values from outside it broadcast as they are. `room` is the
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
        return tensor[self.slices].squeeze() if self.spans else tensor

    def terms_of(self, total: ir.Reduction) -> Iterator[Block]:
        """This block extended by the reduced index, a run of ascending values at a time."""
        length = max(1, self.room // math.prod(self.shape_of(total.free)))
        for span in _runs(total.index.size, length):
            yield Block({total.index: span, **self.spans}, self.room)

    def values_of(self, index: ir.Index) -> np.ndarray:
        span = self.spans[index]
        counted = np.arange(span.start, span.stop, dtype=np.int64)
        return counted.reshape(self.shape_of(frozenset([index])))

    def picks(
        self, read: ir.Read, shape: tuple[int, ...], values: Mapping[ir.Expr, Array]
    ) -> tuple[Array, Array]:
        """The row-major position that a read takes at each point, and whether it is in range.

        `values` has those of its lookups. A position that is out of range is given as 0.
        """
        inside = np.ones(self.shape_of(read.free), bool)
        for arg in read.args:
            inside &= np.abs(values[arg]) < ir.LOOKUP_LIMIT
        position: Array = 0
        for subscript, size in zip(read.subscripts, shape, strict=True):
            coordinate = self._coordinates(subscript, values)
            inside &= (coordinate >= 0) & (coordinate < size)
            position = position * size + coordinate
        return np.where(inside, position, 0), inside

    def box(
        self, read: ir.Read, shape: tuple[int, ...], values: Mapping[ir.Expr, Array]
    ) -> tuple[slice, ...]:
        """A part of the tensor that holds every element that the read takes, and at least one."""
        box = []
        for subscript, size in zip(read.subscripts, shape, strict=True):
            if subscript.along:
                span = self.spans[subscript.along]
                ends = span[0] + subscript.offset, span[-1] + subscript.offset
            else:
                coordinates = self._coordinates(subscript, values)
                ends = int(coordinates.min()), int(coordinates.max())
            first, last = (min(max(end, 0), size - 1) for end in ends)
            box.append(slice(first, last + 1))
        return tuple(box)

    def _coordinates(self, subscript: ir.Subscript, values: Mapping[ir.Expr, Array]) -> Array:
        total: Array = np.int64(subscript.offset)
        for atom, factor in subscript.summands:
            if isinstance(atom, ir.Quotient):
                found = self._coordinates(atom.of, values) // atom.by
            elif isinstance(atom, ir.Remainder):
                found = self._coordinates(atom.of, values) % atom.by
            elif isinstance(atom, ir.Lookup):
                usable = np.abs(values[atom.value]) < ir.LOOKUP_LIMIT
                found = np.floor(np.where(usable, values[atom.value], 0)).astype(np.int64)
            else:
                found = self.values_of(atom)
            total = total + factor * found
        return total

    def window(
        self, read: ir.Read, tensor: np.ndarray
    ) -> tuple[tuple[slice, ...], np.ndarray] | None:
        """The points at which a read is in range, and a view of the elements that it takes there.

        None if there is no such point. No subscript is computed.
        """
        spans = {index: self.spans[index] for index in read.free}
        for (along, offset, _), size in zip(read.subscripts, tensor.shape, strict=True):
            if along:
                span = spans[along]
                spans[along] = range(max(span.start, -offset), min(span.stop, size - offset))
            if not (spans[along] if along else 0 <= offset < size):
                return None
        first: list[Any] = []
        strides = dict.fromkeys(self.axes, 0)
        for (along, offset, _), stride in zip(read.subscripts, tensor.strides, strict=True):
            first.append(slice(offset + (spans[along].start if along else 0), None))
            if along in strides:
                strides[along] += stride
        shape, points = [], []
        for index in strides:
            whole = self.spans[index]
            span = spans.get(index, whole[:1])
            shape.append(len(span))
            points.append(slice(span.start - whole.start, span.stop - whole.start))
        view = np.lib.stride_tricks.as_strided(tensor[*first, ...], shape, [*strides.values()])
        return tuple(points), view


def is_computed(read: ir.Read) -> bool:
    return any(subscript.terms for subscript in read.subscripts)


def cover(
    indices: tuple[ir.Index, ...], body: ir.Expr, at: tuple[int, ...] = ()
) -> Iterator[Block]:
    """Blocks that hold once each element of a target whose first coordinates are `at`."""
    room, left = _room(body)
    runs: list[Iterable[range]] = []
    for index in reversed(indices[len(at) :]):
        length = min(index.size, left)
        left //= length
        runs.append(_runs(index.size, length))
    runs += ([range(value, value + 1)] for value in reversed(at))
    for spans in itertools.product(*reversed(runs)):
        yield Block(dict(zip(indices, spans, strict=True)), room)


@lru_cache(maxsize=4096)
def _room(body: ir.Expr) -> tuple[int, int]:
    """The points that a value may have, and those of them that are the target's."""
    exprs = list(ir.postorder(body))
    room = max(1, min(_MAX_POINTS, _MAX_VALUES // len(exprs)))
    terms = max((expr.index.size for expr in exprs if isinstance(expr, ir.Reduction)), default=1)
    return room, max(1, room // min(terms, _TERMS))


def _runs(size: int, length: int) -> Iterator[range]:
    return (range(start, min(start + length, size)) for start in range(0, size, length))


def in_order(
    lets: Iterable[ir.Assignment], at: tuple[int, ...] = ()
) -> Iterator[tuple[ir.Assignment, tuple[int, ...]]]:
    """The lets as they are computed, each with the steps of the inner recurrences around it."""
    depth = len(at)
    for scans, group in itertools.groupby(lets, lambda let: let.scans[depth : depth + 1]):
        if not scans:
            yield from ((let, at) for let in group)
            continue
        inside, steps = list(group), range(scans[0].over.size)
        for step in reversed(steps) if scans[0].reverse else steps:
            yield from in_order(inside, (*at, step))
