"""Where the indices stand in each copy of a loop's body. The builder is inside it meanwhile."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import NamedTuple

from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.integers import Int, greatest, inside, least, select
from recir.compiler.kernel.lowering.coordinates import Point, Position
from recir.compiler.kernel.values import Array
from recir.compiler.plan import Item, Loop, NextPanel, walk
from recir.compiler.program import Tokens, count
from recir.ir import Index

Copies = Iterator[list[Point]]  # the points of a list are computed side by side


class Counts(NamedTuple):
    """What a call decides."""

    tokens: Int  # in this block
    streams: Int
    team: Int
    turn: Int  # it differs by one from one call to the next


class Share(NamedTuple):
    """Of the next panel, which lies `onwards` panels from this one."""

    tile: Int
    tiles: Int
    onwards: Int


class Iterations:
    def __init__(
        self, builder: KernelBuilder, counts: Counts, private: Array, vector_width: int
    ) -> None:
        self._builder, self._counts, self._vector_width = builder, counts, vector_width
        self._private = private
        self._taken: dict[Index, tuple[Int, Int]] = {}  # one thread's trips of a shared loop

    @contextmanager
    def entered(self, nest: Item, point: Point) -> Iterator[None]:
        """If threads share the nest, it is written for the trips of one."""
        if not isinstance(nest, Loop) or nest.sharing is None:
            yield
            return
        loop, parts = nest.shared_loop, Int(nest.sharing.parts)
        for axis in {each.along for _, path in walk([nest]) for each in path if each.is_dynamic}:
            parts = parts * self._extent(axis) // axis.size
        size = self._extent(loop.along) if loop.is_dynamic else Int(loop.along.size)
        trips = (size + (loop.step - 1)) // loop.step
        backwards = self._turn(point) if loop is nest and loop.alternates else Int()
        # Each range of an inner loop goes through the outer loops again.
        operands = self._counts.team, trips, parts, backwards, loop is not nest
        with self._builder.shared(self._private, *operands) as self._taken[loop.along]:
            yield
        del self._taken[loop.along]

    def of(self, loop: Loop, point: Point) -> Copies:
        if loop.is_dynamic:
            yield from self._token_vectors(loop) if loop.blocks else self._dynamic(loop)
        elif loop.merged:
            yield from self._merged(loop)
        else:
            whole, rest = self._whole(loop, point), self._rest(loop)
            for copies in (rest, whole) if loop.reverse else (whole, rest):
                yield from copies

    def share(self, panel: NextPanel, point: Point) -> Share:
        tiles = (greatest(1, self._extent(panel.tiles)) + (panel.jam - 1)) // panel.jam
        onwards = select(self._turn(point), -panel.back, 1) if panel.back else Int(1)
        return Share(point[panel.tiles].at // panel.jam, tiles, onwards)

    def _extent(self, axis: Index) -> Int:
        return self._counts.tokens if isinstance(axis, Tokens) else self._counts.streams

    def _turn(self, point: Point) -> Int:
        tokens = (p.at for index, p in point.items() if isinstance(index, Tokens))
        return next(tokens, self._counts.turn) % 2

    def _if_taken(self, loop: Loop, trip: int) -> AbstractContextManager[None]:
        if loop.along not in self._taken:
            return nullcontext()
        first, stop = self._taken[loop.along]
        return self._builder.when(inside(trip - first, greatest(0, stop - first)))

    def _whole(self, loop: Loop, point: Point) -> Copies:
        trips = loop.blocks.full if loop.blocks else loop.trips // loop.jam
        spans = list(pairwise([0, *loop.cuts, trips]))
        for start, stop in reversed(spans) if loop.reverse else spans:
            for trip in self._trips(loop, start, stop, point):
                yield from self._at(loop, trip * loop.step, loop.step, loop.step)

    def _rest(self, loop: Loop) -> Copies:
        """What the whole trips leave."""
        blocks = loop.blocks
        rest = blocks.rest if blocks else loop.trips % loop.jam
        if rest:
            with self._if_taken(loop, loop.along.size // loop.step):
                lanes = blocks.rest_width if blocks else rest
                yield from self._at(loop, Int(loop.along.size - rest), lanes, rest)

    def _at(self, loop: Loop, start: Int, lanes: int, valid: int) -> Copies:
        index = loop.along
        if loop.blocks is None:
            yield [{index: Position(start + copy, copy=copy)} for copy in range(valid)]
            return
        width = min(lanes, loop.narrowed or lanes)
        full, rest = divmod(valid, width)
        last = Position(start + full * width, min(width, lanes - full * width), rest)
        if rest and loop.reverse:
            yield [{index: last}]
        if full:
            with self._builder.loop(0, full, reverse=loop.reverse, hint=index.name) as piece:
                yield [{index: Position(start + piece * width, width, width)}]
        if rest and not loop.reverse:
            yield [{index: last}]

    def _trips(self, loop: Loop, start: int, stop: int, point: Point) -> Iterator[Int]:
        builder, hint, taken = self._builder, loop.along.name, self._taken.get(loop.along)
        if stop - start <= 1 or (loop.unrolled and not taken):
            for number in range(start, stop)[:: -1 if loop.reverse else 1]:
                with self._if_taken(loop, number):
                    yield Int(number)
        elif taken:
            low, high = greatest(start, taken[0]), least(stop, taken[1])
            with builder.loop(low, high, hint=hint) as trip:
                if loop.alternates:
                    turned = select(self._turn(point), low + high - 1 - trip, trip)
                    yield builder.integer(turned, start, stop - 1)
                else:
                    yield trip
        elif loop.alternates:
            with builder.loop(start, stop, hint=hint) as trip:
                yield select(self._turn(point), start + stop - 1 - trip, trip)
        elif loop.strip:
            with (
                builder.loop(0, stop, loop.strip, hint=hint) as first,
                builder.loop(0, loop.strip, hint=hint) as trip,
            ):
                yield first + trip
        else:
            with builder.loop(start, stop, reverse=loop.reverse, hint=hint) as trip:
                yield trip

    def _span(self, loop: Loop) -> tuple[Int, Int]:
        """The first trip of a dynamic loop, and the end of its index."""
        if loop.along not in self._taken:
            return Int(), self._extent(loop.along)
        first, stop = self._taken[loop.along]
        return first, least(stop * loop.step, self._extent(loop.along))

    def _dynamic(self, loop: Loop) -> Copies:
        builder, index, (start, stop) = self._builder, loop.along, self._span(loop)
        hint = "token" if isinstance(index, Tokens) else "stream"

        def copies(places: Iterable[Int]) -> list[Point]:
            return [{index: Position(at, copy=copy)} for copy, at in enumerate(places)]

        # Past the end, the last one is computed again. From four copies on, that wastes too much.
        last = loop.jam if loop.jam < 4 else -(-loop.jam // 2)
        whole = (
            start
            if last == loop.jam
            else builder.integer(stop // loop.jam, 0, index.size // loop.jam)
        )
        if last < loop.jam:
            with builder.loop(start, whole, hint=hint) as trip:
                yield copies(trip * loop.jam + ahead for ahead in range(loop.jam))
        with builder.loop(whole * loop.jam, stop, last, reverse=loop.reverse, hint=hint) as first:
            if first.most >= index.size:  # its linear form has lost the range
                first = builder.integer(first, 0, index.size - 1)
            yield copies([first, *(least(first + ahead, stop - 1) for ahead in range(1, last))])

    def _token_vectors(self, loop: Loop) -> Copies:
        """Whole vectors, then single registers, and the last few tokens one at a time."""
        builder, (first, end) = self._builder, self._span(loop)
        done = first * loop.step
        for lanes in dict.fromkeys([loop.step, math.gcd(loop.step, self._vector_width), 1]):
            stop = builder.integer(end // lanes, 0, loop.along.size // lanes)
            with builder.loop(done // lanes, stop, hint="token") as trip:
                yield [{loop.along: Position(trip * lanes, lanes * (lanes > 1), lanes)}]
            done = stop * lanes

    def _merged(self, loop: Loop) -> Copies:
        indices = (loop.along, *loop.merged)
        with self._builder.loop(0, count(indices), hint="flat") as flat:
            yield [
                {
                    index: Position(flat // count(indices[depth + 1 :]) % index.size)
                    for depth, index in enumerate(indices)
                }
            ]
