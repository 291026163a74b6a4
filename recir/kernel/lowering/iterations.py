"""Where the indices stand in each copy of a loop's body. The builder is inside it meanwhile."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

from recir.kernel.builder import Builder
from recir.kernel.integers import Int, equal, least, select
from recir.kernel.lowering.coordinates import Point, Position
from recir.passes.plan import Loop
from recir.passes.program import Tokens, count

Copies = Iterator[list[Point]]  # the points of a list are computed side by side


class Counts(NamedTuple):
    """What a call decides."""

    tokens: Int  # in this block
    streams: Int
    part: Int
    parts: Int
    turn: Int  # it differs by one from one call to the next


class Iterations:
    def __init__(self, builder: Builder, counts: Counts, vector_width: int) -> None:
        self._builder, self._counts, self._vector_width = builder, counts, vector_width

    def of(self, loop: Loop, point: Point) -> Copies:
        if loop.is_dynamic:
            yield from self._token_vectors(loop) if loop.blocks else self._dynamic(loop)
        elif loop.merged:
            yield from self._merged(loop)
        else:
            whole, rest = self._whole(loop, point), self._rest(loop)
            for copies in (rest, whole) if loop.reverse else (whole, rest):
                yield from copies

    def _whole(self, loop: Loop, point: Point) -> Copies:
        trips = loop.blocks.full if loop.blocks else loop.trips // loop.jam
        spans = list(pairwise([0, *loop.cuts, trips]))
        for start, stop in reversed(spans) if loop.reverse else spans:
            for trip in self._trips(loop, start, stop, point):
                yield from self._at(loop, trip * loop.step, loop.step, loop.step)

    def _rest(self, loop: Loop) -> Copies:
        """What the whole trips leave."""
        blocks, counts = loop.blocks, self._counts
        rest = blocks.rest if blocks else loop.trips % loop.jam
        if rest:
            is_last = equal(counts.part, counts.parts - 1)
            with self._builder.when(is_last) if loop.shared else nullcontext():
                lanes = blocks.rest_width if blocks else rest
                yield from self._at(loop, Int(loop.along.size - rest), lanes, rest)

    def _at(self, loop: Loop, start: Int, lanes: int, valid: int) -> Copies:
        index = loop.along
        if loop.blocks is None:
            yield [{index: Position(start + copy, copy=copy)} for copy in range(valid)]
            return
        width = min(lanes, loop.narrowed or lanes)
        full, rest = divmod(valid, width)
        if full:
            with self._builder.loop(0, full, hint=index.name) as piece:
                yield [{index: Position(start + piece * width, width, width)}]
        if rest:
            yield [{index: Position(start + full * width, min(width, lanes - full * width), rest)}]

    def _trips(self, loop: Loop, start: int, stop: int, point: Point) -> Iterator[Int]:
        builder, counts, hint = self._builder, self._counts, loop.along.name
        if loop.unrolled or (stop - start <= 1 and not loop.shared):
            yield from map(Int, range(start, stop)[:: -1 if loop.reverse else 1])
        elif loop.alternates:
            token = next((p.at for i, p in point.items() if isinstance(i, Tokens)), counts.turn)
            with builder.loop(start, stop, hint=hint) as trip:
                yield select(token % 2, start + stop - 1 - trip, trip)
        elif loop.shared:
            first, last = ((counts.part + k) * stop // counts.parts for k in (0, 1))
            with builder.loop(first, builder.integer(last, 0, stop), hint=hint) as trip:
                yield trip
        elif loop.strip:
            with (
                builder.loop(0, stop, loop.strip, hint=hint) as first,
                builder.loop(0, loop.strip, hint=hint) as trip,
            ):
                yield first + trip
        else:
            with builder.loop(start, stop, reverse=loop.reverse, hint=hint) as trip:
                yield trip

    def _dynamic(self, loop: Loop) -> Copies:
        builder, index, counts = self._builder, loop.along, self._counts
        is_time = isinstance(index, Tokens)
        hint, stop = ("token", counts.tokens) if is_time else ("stream", counts.streams)

        def copies(places: Iterable[Int]) -> list[Point]:
            return [{index: Position(at, copy=copy)} for copy, at in enumerate(places)]

        # Past the end, the last one is computed again. From four copies on, that wastes too much.
        last = loop.jam if loop.jam < 4 else -(-loop.jam // 2)
        whole = (
            Int()
            if last == loop.jam
            else builder.integer(stop // loop.jam, 0, index.size // loop.jam)
        )
        if last < loop.jam:
            with builder.loop(0, whole, hint=hint) as trip:
                yield copies(trip * loop.jam + ahead for ahead in range(loop.jam))
        with builder.loop(whole * loop.jam, stop, last, reverse=loop.reverse, hint=hint) as first:
            yield copies([first, *(least(first + ahead, stop - 1) for ahead in range(1, last))])

    def _token_vectors(self, loop: Loop) -> Copies:
        """Whole vectors, then single registers, and the last few tokens one at a time."""
        builder, done = self._builder, Int()
        for lanes in dict.fromkeys([loop.step, math.gcd(loop.step, self._vector_width), 1]):
            stop = builder.integer(self._counts.tokens // lanes, 0, loop.along.size // lanes)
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
