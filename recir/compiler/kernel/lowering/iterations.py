"""Translates a loop's ranges into loops of the kernel IR, and says where the indices stand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.integers import Int, greatest, inside, least, select
from recir.compiler.kernel.lowering.coordinates import Point, Position
from recir.compiler.kernel.values import Array
from recir.compiler.plan import Bound, Extent, Item, Loop, NextPanel, Order, Range, walk
from recir.compiler.program import Axis, Tokens, count
from recir.ir import Index

Copies = Iterator[list[Point]]  # the points of a list are computed side by side


class Counts(NamedTuple):
    """The numbers that a call decides."""

    tokens: Int  # in this block
    streams: Int
    pool: Int
    turn: Int  # it differs by one from one call to the next


class Iterations:
    """While one of its iterators is paused, the builder is inside the loops that it has opened."""

    def __init__(self, builder: KernelBuilder, counts: Counts, private: Array) -> None:
        self._builder, self._counts, self._private = builder, counts, private
        self._taken: dict[Index, tuple[Int, Int]] = {}  # one thread's trips of a shared loop

    @contextmanager
    def entered(self, nest: Item, point: Point) -> Iterator[None]:
        """Opens a nest. If threads share it, what follows is written for the trips of one."""
        if not isinstance(nest, Loop) or nest.sharing is None:
            yield
            return
        loop, parts = nest.shared_loop, Int(nest.sharing.parts)
        for axis in {each.along for _, path in walk([nest]) for each in path if each.is_dynamic}:
            parts = parts * self._extent(axis) // axis.size
        size = self._extent(loop.along) if loop.is_dynamic else Int(loop.size)
        trips = (size + (loop.step - 1)) // loop.step
        turns = loop is nest and loop.order is Order.ALTERNATING
        # Each range of an inner loop goes through the outer loops again.
        operands = trips, parts, self._turn(point) if turns else Int(), loop is not nest
        shared = self._builder.shared(self._private, self._counts.pool, *operands)
        with shared as self._taken[loop.along]:
            yield
        del self._taken[loop.along]

    def of(self, loop: Loop, point: Point, limit: Int | None) -> Copies:
        """The points of each copy of the body. `limit` is the value of the loop's own."""
        if loop.is_dynamic:
            yield from self._dynamic(loop)
            return
        for each in loop.in_order(loop.ranges):
            for at in self._trips(loop, each, point, limit):
                yield from self._trip(loop, each, at)

    def share(self, panel: NextPanel, point: Point) -> tuple[Int, Int]:
        """The tiles that share the prefetch of the next panel, and how many panels on it lies."""
        tiles = (greatest(1, self._extent(panel.tiles)) + (panel.jam - 1)) // panel.jam
        return tiles, select(self._turn(point), -panel.back, 1) if panel.back else Int(1)

    def _extent(self, index: Index) -> Int:
        """The run-time extent of an index, which is at most its size."""
        return self._counts.tokens if isinstance(index, Tokens) else self._counts.streams

    def _turn(self, point: Point) -> Int:
        tokens = (p.at for index, p in point.items() if isinstance(index, Tokens))
        return next(tokens, self._counts.turn) % 2

    def _trips(self, loop: Loop, each: Range, point: Point, limit: Int | None) -> Iterator[Int]:
        """The first value of each trip of a constant range that this thread takes."""
        builder, taken, start = self._builder, self._taken.get(loop.along), each.values.start
        first = start // loop.step  # threads count the trips of the whole loop
        if each.trips == 1 and taken:
            with builder.when(inside(first - taken[0], greatest(0, taken[1] - taken[0]))):
                yield Int(start)
            return
        low, high = Int(first), Int(first + each.trips)
        if limit is not None and each.trips > 1:
            high = least(high, (limit + (each.step - 1 - start)) // each.step + first)
        if taken:
            low, high = greatest(low, taken[0]), least(high, taken[1])
        with builder.loop(low, high, reverse=loop.reverse, hint=_hint(loop)) as trip:
            if loop.order is Order.ALTERNATING:
                trip = select(self._turn(point), low + high - 1 - trip, trip)
                trip = builder.integer(trip, first, first + each.trips - 1) if taken else trip
            yield (trip - first) * each.step + start

    def _trip(self, loop: Loop, outer: Range, at: Int) -> Copies:
        if not outer.inner:
            yield _points(loop, outer.step, at, min(outer.step, len(outer.values)))
        for each in loop.in_order(outer.inner):
            bounds = each.values.start, each.values.stop, each.step
            with self._builder.loop(*bounds, reverse=loop.reverse, hint=_hint(loop)) as offset:
                yield from self._trip(loop, each, at + offset)

    def _dynamic(self, loop: Loop) -> Copies:
        builder, first, end = self._builder, Int(), self._extent(loop.along)
        if taken := self._taken.get(loop.along):
            first, end = taken[0] * loop.step, least(taken[1] * loop.step, end)

        @cache
        def value(bound: Bound) -> Int:
            if not isinstance(bound, Extent):
                return first + bound
            if bound.multiple == 1:
                return end
            whole = builder.integer(end // bound.multiple, 0, loop.size // bound.multiple)
            return whole * bound.multiple

        for each in loop.in_order(loop.ranges):
            bounds = value(each.start), value(each.stop), each.step
            with builder.loop(*bounds, reverse=loop.reverse, hint=_hint(loop)) as at:
                if at.most >= loop.size:  # its linear form has lost the range
                    at = builder.integer(at, 0, loop.size - 1)
                yield _points(loop, each.step, at, each.step, None if each.is_whole else end - 1)


def _points(loop: Loop, step: int, at: Int, valid: int, last: Int | None = None) -> list[Point]:
    """Where the indices stand in a trip that takes `valid` values from `at`, none after `last`."""
    if loop.is_vector:
        return [{loop.along: Position(at, step, valid)}]
    values = [least(at + k, last) if k and last is not None else at + k for k in range(valid)]
    if not loop.merged:
        return [{loop.along: Position(value, copy=copy)} for copy, value in enumerate(values)]
    indices = (loop.along, *loop.merged)
    strides = {index: count(indices[depth + 1 :]) for depth, index in enumerate(indices)}
    return [{i: Position(value // strides[i] % i.size) for i in indices} for value in values]


def _hint(loop: Loop) -> str:
    if loop.is_dynamic and isinstance(loop.along, Axis):
        return "token" if isinstance(loop.along, Tokens) else "stream"
    return "flat" if loop.merged else loop.along.name
