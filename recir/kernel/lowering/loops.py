"""Loops and the statements in them.

A body is written for a list of points at once: one point, or several where a loop is jammed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from recir.ir import Const, Expr, IndexValue, Op, Read, postorder
from recir.kernel.builder import Builder
from recir.kernel.code import ARITHMETIC, Operand
from recir.kernel.integers import Int, equal, least, select
from recir.kernel.lowering.address import Position
from recir.kernel.lowering.memory import Memory, Point
from recir.kernel.values import F32, Constant, Type, Variable
from recir.passes.nests import Loop
from recir.passes.program import TIME, Kind, Statement, count

Sum = Variable | Operand  # at one point; an unrolled loop needs no variable
Spreads = tuple[Read, ...]  # those of the loop around a statement


class Counts(NamedTuple):
    """What a call decides."""

    tokens: Int  # in this block
    streams: Int
    part: Int
    parts: Int
    turn: Int  # it differs by one from one call to the next


class NestWriter:
    def __init__(self, builder: Builder, memory: Memory, counts: Counts) -> None:
        self._builder, self._memory, self._counts = builder, memory, counts

    def write(self, item: Loop | Statement, points: list[Point], spreads: Spreads = ()) -> None:
        if isinstance(item, Statement):
            for point in points:
                self._statement(item, point, spreads)
            return
        sums: dict[Statement, list[Sum]] = {
            s: [self._zero(s, point, item.unrolled) for point in points]
            for s in item.body
            if isinstance(s, Statement) and s.kind is Kind.SUM and s.over == item.along
        }
        for places in self._iterations(item, points[0]):
            inside: list[Point] = [{**point, **place} for point in points for place in places]
            for start, length in item.prefetches:
                self._memory.prefetch(start, length, inside[0])
            for part in item.body:
                if isinstance(part, Statement) and part in sums:
                    self._accumulate(part, sums[part], inside, item.spreads)
                else:
                    self.write(part, inside, item.spreads)
        for statement, totals in sums.items():
            for point, total in zip(points, totals, strict=True):
                value = self._builder.read(total) if isinstance(total, Variable) else total
                self._memory.store(statement.target, point, value)

    def _statement(self, statement: Statement, point: Point, spreads: Spreads) -> None:
        memory = self._memory
        if statement.kind is Kind.TRANSPOSE:
            memory.transpose(statement, point)
        elif statement.kind is Kind.FOLD:
            memory.fold(statement, point, self._value(statement, point, spreads))
        elif statement.kind is Kind.TOTAL:
            memory.store(statement.target, point, memory.total(statement, point))
        else:
            memory.store(statement.target, point, self._value(statement, point, spreads))

    def _value(self, statement: Statement, point: Point, spreads: Spreads) -> Operand:
        builder, values = self._builder, dict[Expr, Operand]()
        for expr in postorder(statement.body):
            if isinstance(expr, Const):
                values[expr] = Constant(Type(F32), expr.bits)
            elif isinstance(expr, IndexValue):
                at, lanes, _ = point[expr.index]
                values[expr] = builder.convert(builder.counting(at, lanes) if lanes else at, F32)
            elif isinstance(expr, Read):
                if expr not in spreads:
                    values[expr] = self._memory.load(expr, point)
            else:
                assert isinstance(expr, Op)
                # Only after the other operand is loaded, or LLVM keeps the load apart.
                for read in (read for read in spreads if read in expr.args):
                    values[read] = self._memory.spread(read, point)
                hint = statement.name if expr is statement.body else "v"
                make = builder.apply if expr.name in ARITHMETIC else builder.math
                values[expr] = make(expr.name, *(values[arg] for arg in expr.args), hint=hint)
        return values[statement.body]

    def _zero(self, statement: Statement, point: Point, unrolled: bool) -> Sum:
        if unrolled:
            return Constant.of(0.0)
        lanes = point[statement.lane].lanes if statement.lane else 1
        return self._builder.variable(Constant.of(0.0, F32, lanes), "sum")

    def _accumulate(
        self, statement: Statement, sums: list[Sum], points: list[Point], spreads: Spreads
    ) -> None:
        for at, (total, point) in enumerate(zip(sums, points, strict=True)):
            term = self._value(statement, point, spreads)
            if isinstance(total, Variable):
                self._builder.accumulate(total, term)
            else:
                sums[at] = self._builder.apply("add", total, term, hint="sum")

    def _iterations(self, loop: Loop, point: Point) -> Iterator[list[Point]]:
        """Where the indices stand in each copy of the loop's body, with the builder inside it."""
        index, blocks = loop.along, loop.blocks
        lanes, trips = (blocks.width, blocks.full) if blocks else (0, index.size)
        step = lanes or 1
        if loop.reverse:
            yield from self._rest(loop)
        if loop.is_dynamic:
            yield from self._dynamic(loop)
        elif loop.merged:
            yield from self._merged(loop)
        else:
            for trip in self._trips(loop, trips, point):
                yield [{index: Position(trip * step, lanes, step)}]
        if not loop.reverse:
            yield from self._rest(loop)

    def _rest(self, loop: Loop) -> Iterator[list[Point]]:
        """The vector after the full ones, if there is one."""
        blocks, counts = loop.blocks, self._counts
        if blocks and blocks.rest:
            is_last = equal(counts.part, counts.parts - 1)
            with self._builder.when(is_last) if loop.shared else nullcontext():
                start = Int(blocks.full * blocks.width)
                yield [{loop.along: Position(start, blocks.rest_width, blocks.rest)}]

    def _trips(self, loop: Loop, trips: int, point: Point) -> Iterator[Int]:
        builder, counts, hint = self._builder, self._counts, loop.along.name
        if loop.unrolled or (trips <= 1 and not loop.shared):
            yield from map(Int, reversed(range(trips)) if loop.reverse else range(trips))
        elif loop.alternates:
            token = next((p.at for index, p in point.items() if index.name == TIME), counts.turn)
            with builder.loop(0, trips, hint=hint) as trip:
                yield select(token % 2, trips - 1 - trip, trip)
        elif loop.shared:
            start, stop = ((counts.part + k) * trips // counts.parts for k in (0, 1))
            with builder.loop(start, builder.integer(stop, 0, trips), hint=hint) as trip:
                yield trip
        else:
            with builder.loop(0, trips, reverse=loop.reverse, hint=hint) as trip:
                yield trip

    def _dynamic(self, loop: Loop) -> Iterator[list[Point]]:
        index, counts = loop.along, self._counts
        hint, stop = ("token", counts.tokens) if index.name == TIME else ("stream", counts.streams)
        with self._builder.loop(0, stop, loop.jam, reverse=loop.reverse, hint=hint) as first:
            # Past the end, the last one is simply computed again.
            others = (least(first + ahead, stop - 1) for ahead in range(1, loop.jam))
            yield [{index: Position(at)} for at in (first, *others)]

    def _merged(self, loop: Loop) -> Iterator[list[Point]]:
        indices = (loop.along, *loop.merged)
        with self._builder.loop(0, count(indices), hint="flat") as flat:
            yield [
                {
                    index: Position(flat // count(indices[depth + 1 :]) % index.size)
                    for depth, index in enumerate(indices)
                }
            ]
