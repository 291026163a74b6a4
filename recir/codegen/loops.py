"""Loops and the statements in them.

A body is written for a list of points at once: one point, or several where a loop is jammed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from recir.codegen.address import Position
from recir.codegen.code import Block, Names, Value
from recir.codegen.expressions import Expressions
from recir.codegen.memory import Memory, Point
from recir.ir import Const, Expr, Index, IndexValue, Op, Read, postorder
from recir.passes.nests import Loop
from recir.passes.program import TIME, Kind, Statement, count

# The running sum of a statement at each point.
Sums = dict[Statement, list[Value]]
Spreads = tuple[Read, ...]  # those of the loop around a statement


class NestWriter:
    def __init__(self, memory: Memory, root: Block, names: Names) -> None:
        self._memory, self._expressions, self._names = memory, Expressions(root), names

    def write(
        self, item: Loop | Statement, points: list[Point], block: Block, spreads: Spreads = ()
    ) -> None:
        if isinstance(item, Statement):
            for point in points:
                self._statement(item, point, block, spreads)
            return
        sums: Sums = {
            s: [self._zero(s, point, block, item.unrolled) for point in points]
            for s in item.body
            if isinstance(s, Statement) and s.kind is Kind.SUM and s.over == item.along
        }
        for inner, places in self._iterations(item, points[0], block):
            inside: list[Point] = [{**point, **place} for point in points for place in places]
            for start, length in item.prefetches:
                self._memory.prefetch(start, length, inside[0], inner)
            for part in item.body:
                if isinstance(part, Statement) and part in sums:
                    self._accumulate(part, sums[part], inside, inner, item)
                else:
                    self.write(part, inside, inner, item.spreads)
        for statement, totals in sums.items():
            for point, total in zip(points, totals, strict=True):
                self._memory.store(statement.target, point, total, block)

    def _statement(
        self, statement: Statement, point: Point, block: Block, spreads: Spreads
    ) -> None:
        memory = self._memory
        if statement.kind is Kind.TRANSPOSE:
            memory.transpose(statement, point, block)
        elif statement.kind is Kind.FOLD:
            memory.fold(statement, point, self._value(statement, point, spreads), block)
        elif statement.kind is Kind.TOTAL:
            memory.store(statement.target, point, memory.total(statement, point, block), block)
        else:
            memory.store(statement.target, point, self._value(statement, point, spreads), block)

    def _value(self, statement: Statement, point: Point, spreads: Spreads) -> Value:
        values: dict[Expr, Value] = {}
        for expr in postorder(statement.body):
            if isinstance(expr, Const):
                values[expr] = self._expressions.constant(expr.value)
            elif isinstance(expr, IndexValue):
                values[expr] = self._expressions.index(point[expr.index])
            elif isinstance(expr, Read):
                if expr not in spreads:
                    values[expr] = self._memory.load(expr, point)
            else:
                assert isinstance(expr, Op)
                # Only after the other operand is loaded, or LLVM keeps the load apart.
                for read in (read for read in spreads if read in expr.args):
                    values[read] = self._memory.spread(read, point)
                hint = statement.name if expr is statement.body else "v"
                args = (values[arg] for arg in expr.args)
                values[expr] = self._expressions.apply(expr.name, *args, hint=hint)
        return values[statement.body]

    def _zero(self, statement: Statement, point: Point, block: Block, unrolled: bool) -> Value:
        if unrolled:
            return self._expressions.constant(0.0)
        lanes = point[statement.lane].lanes if statement.lane else 1
        return block.value(f"zeros({lanes})", hint="sum", pinned=True)

    def _accumulate(
        self,
        statement: Statement,
        sums: list[Value],
        points: list[Point],
        block: Block,
        loop: Loop,
    ) -> None:
        for at, point in enumerate(points):
            term = self._value(statement, point, loop.spreads)
            if loop.unrolled:
                sums[at] = self._expressions.apply("add", sums[at], term, hint="sum")
            else:
                block.line("{} += {}", sums[at], term)

    def _iterations(
        self, loop: Loop, point: Point, block: Block
    ) -> Iterator[tuple[Block, list[Point]]]:
        """Each copy of the loop's body that is needed: its block, and where the indices stand."""
        index, blocks = loop.along, loop.blocks
        lanes, trips = (blocks.width, blocks.full) if blocks else (0, index.size)
        step = lanes or 1
        if loop.reverse:
            yield from self._rest(loop, block)
        if loop.is_dynamic:
            yield from self._dynamic(loop, block)
        elif loop.merged:
            yield from self._merged((index, *loop.merged), block)
        elif loop.unrolled or (trips <= 1 and not loop.shared):
            for trip in reversed(range(trips)) if loop.reverse else range(trips):
                yield block, [{index: Position(None, trip * step, block, lanes=lanes, valid=step)}]
        else:
            with self._counted(loop, trips, step, point, block) as (inner, variable):
                last = (trips - 1) * step
                yield inner, [{index: Position(variable, 0, inner, 0, last, step, lanes, step)}]
        if not loop.reverse:
            yield from self._rest(loop, block)

    def _rest(self, loop: Loop, block: Block) -> Iterator[tuple[Block, list[Point]]]:
        """The vector after the full ones, if there is one."""
        blocks = loop.blocks
        if blocks and blocks.rest:
            tail = block.inner("if part == parts - 1:") if loop.shared else block
            start = blocks.full * blocks.width
            rest = Position(None, start, tail, lanes=blocks.rest_width, valid=blocks.rest)
            yield tail, [{loop.along: rest}]
            if tail is not block:
                block.items.append(tail)

    @contextmanager
    def _counted(
        self, loop: Loop, trips: int, step: int, point: Point, block: Block
    ) -> Iterator[tuple[Block, str]]:
        variable = self._names.new("i_", loop.along.name)
        scaled = f" * {step}" if step > 1 else ""
        stepping = f", {step}" if step > 1 else ""
        if loop.alternates:
            token = next((p.text for index, p in point.items() if index.name == TIME), "turn")
            trip = self._names.new("n_", loop.along.name)
            inner = block.inner(f"for {trip} in range({trips}):")
            inner.line(f"{variable} = mirror({trip}, {trips}, {token}){scaled}")
        elif loop.shared:
            start, stop = (f"{trips} * {part} // parts{scaled}" for part in ("part", "(part + 1)"))
            inner = block.inner(f"for {variable} in range({start}, {stop}{stepping}):")
        elif loop.reverse:
            inner = block.inner(f"for {variable} in range({(trips - 1) * step}, -1, -{step}):")
        else:
            inner = block.inner(f"for {variable} in range(0, {trips * step}{stepping}):")
        yield inner, variable
        block.items.append(inner)

    def _dynamic(self, loop: Loop, block: Block) -> Iterator[tuple[Block, list[Point]]]:
        index = loop.along
        hint, stop = ("token", "count") if index.name == TIME else ("stream", "streams")
        variables = [self._names.new("", hint) for _ in range(loop.jam)]
        bounds = f"0, {stop}, {loop.jam}" if loop.jam > 1 else stop
        if loop.reverse:
            bounds = f"{stop} - 1, -1, -1"
        inner = block.inner(f"for {variables[0]} in range({bounds}):")
        for ahead, variable in enumerate(variables[1:], 1):
            # Past the end, the last one is simply computed again.
            inner.line(f"{variable} = least({variables[0]} + {ahead}, {stop} - 1)")
        yield inner, [{index: Position(v, 0, inner, 0, index.size - 1)} for v in variables]
        block.items.append(inner)

    def _merged(
        self, indices: tuple[Index, ...], block: Block
    ) -> Iterator[tuple[Block, list[Point]]]:
        flat = self._names.new("", "flat")
        inner = block.inner(f"for {flat} in range({count(indices)}):")
        place = {}
        for depth, index in enumerate(indices):
            variable = self._names.new("i_", index.name)
            inner.line(f"{variable} = {flat} // {count(indices[depth + 1 :])} % {index.size}")
            place[index] = Position(variable, 0, inner, 0, index.size - 1)
        yield inner, [place]
        block.items.append(inner)
