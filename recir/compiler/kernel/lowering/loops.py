"""Loops and the statements in them.

A body is written for a list of points at once: one point, or several where a loop is jammed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache, reduce
from itertools import islice

from recir.compiler.analysis.ranges import within
from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import ARITHMETIC, Operand
from recir.compiler.kernel.integers import Int, equal, greatest
from recir.compiler.kernel.lowering.coordinates import Point
from recir.compiler.kernel.lowering.iterations import Iterations
from recir.compiler.kernel.lowering.memory import Memory
from recir.compiler.kernel.values import BOOL, F32, I32, Constant, Type, Variable
from recir.compiler.plan import Item, Loop
from recir.compiler.program import IDENTITIES, REDUCTIONS, Kind, Statement
from recir.ir import Const, Expr, Index, IndexValue, Op, Read, postorder

Total = Variable | Operand  # at one point; an unrolled loop needs no variable


class NestWriter:
    def __init__(
        self,
        builder: KernelBuilder,
        memory: Memory,
        iterations: Iterations,
        around: Callable[[Item], AbstractContextManager[None]],
    ) -> None:
        """Each loop and statement is written inside what `around` gives for it."""
        self._builder, self._memory, self._iterations = builder, memory, iterations
        self._around = around

    def write(self, item: Item, points: list[Point]) -> None:
        with self._around(item), self._iterations.entered(item, points[0]):
            if isinstance(item, Statement):
                for point in points:
                    self._statement(item, point)
                return
            totals: dict[Statement, list[Total]] = {
                s: [self._zero(s, point, item.is_unrolled) for point in points]
                for s in item.body
                if isinstance(s, Statement) and s.kind in REDUCTIONS and s.over == item.along
            }
            for places in self._iterations.of(item, points[0], self._limit(item, points)):
                inside: list[Point] = [{**point, **place} for point in points for place in places]
                for wanted in item.prefetches:
                    start = wanted if isinstance(wanted, Read) else wanted.start
                    for point in {tuple(p[i] for i in start.free): p for p in inside}.values():
                        if isinstance(wanted, Read):
                            self._memory.prefetch(wanted, point)
                        else:
                            share = self._iterations.share(wanted, point)
                            self._memory.prefetch_panel(wanted, point, item.along, *share)
                for part in item.body:
                    if isinstance(part, Statement) and part in totals:
                        self._accumulate(part, totals[part], inside)
                    else:
                        self.write(part, inside)
            for statement, each in totals.items():
                for point, total in zip(points, each, strict=True):
                    self._memory.store(statement.target, point, self._read(total), {})

    def _limit(self, loop: Loop, points: list[Point]) -> Int | None:
        """The value of the loop's limit: the greatest that it has at any of the points."""
        if loop.limit is None:
            return None
        builder, counts = self._builder, (self._memory.load(loop.limit, at, {}) for at in points)
        return reduce(
            greatest, (builder.integer(builder.convert(n, I32), 0, loop.size) for n in counts)
        )

    def _statement(self, statement: Statement, point: Point) -> None:
        memory, values = self._memory, dict[Expr, Operand]()
        if statement.kind is Kind.TRANSPOSE:
            memory.transpose(statement, point)
        elif statement.kind is Kind.FOLD:
            memory.fold(statement, point, self._value(statement, point, values))
        elif statement.kind is Kind.TOTAL:
            memory.store(statement.target, point, memory.total(statement, point), values)
        else:
            value = self._value(statement, point, values)
            memory.store(statement.target, point, value, values)

    def _value(self, statement: Statement, point: Point, values: dict[Expr, Operand]) -> Operand:
        return [*self._stages(statement, point, values)][-1]

    def _stages(
        self, statement: Statement, point: Point, values: dict[Expr, Operand]
    ) -> Iterator[Operand]:
        """Writes the body. It pauses at each result that joins others, and at the last."""
        builder = self._builder
        counted = (e.index for e in statement.exprs if isinstance(e, IndexValue))
        ranges = tuple((i, (point[i].at.least, point[i].at.most + point[i].valid)) for i in counted)
        exprs = _decided(statement.body, ranges) if ranges else statement.exprs
        for expr in exprs:
            if isinstance(expr, Const):
                values[expr] = Constant(Type(F32), expr.bits)
            elif isinstance(expr, IndexValue):
                at, lanes, *_ = point[expr.index]
                values[expr] = builder.convert(builder.counting(at, lanes) if lanes else at, F32)
            elif isinstance(expr, Read):
                values[expr] = self._memory.load(expr, point, values)
            elif isinstance(expr, Op) and expr.name == "detach":
                values[expr] = values[expr.args[0]]
            else:
                assert isinstance(expr, Op)
                hint = statement.name if expr is exprs[-1] else "v"
                make = builder.apply if expr.name in ARITHMETIC else builder.math
                values[expr] = make(expr.name, *(values[arg] for arg in expr.args), hint=hint)
                if expr is not exprs[-1] and any(isinstance(arg, Op) for arg in expr.args):
                    yield values[expr]
        yield values[exprs[-1]]

    def _zero(self, statement: Statement, point: Point, unrolled: bool) -> Total:
        if unrolled:
            return Constant.of(0.0)
        lanes = point[statement.lane].lanes if statement.lane else 1
        start = IDENTITIES[statement.kind] if statement.limit else 0.0  # it may have no term
        return self._builder.variable(Constant.of(start, F32, max(1, lanes)), "sum")

    def _read(self, total: Total) -> Operand:
        return self._builder.read(total) if isinstance(total, Variable) else total

    def _accumulate(self, statement: Statement, totals: list[Total], points: list[Point]) -> None:
        builder = self._builder
        # Long terms go in step, or all that the points share would have to stay in registers.
        stages = [self._stages(statement, point, {}) for point in points]
        terms: dict[int, Operand] = {}
        adds_floats = statement.kind is Kind.SUM and not statement.on_words
        for _ in range(statement.joins):
            terms |= {at: v for at, each in enumerate(stages) for v in islice(each, 1)}
        for at, (total, point) in enumerate(zip(totals, points, strict=True)):
            term = [terms.get(at), *stages[at]][-1]
            assert term is not None
            if adds_floats and isinstance(total, Variable):
                builder.accumulate(total, term)
            elif isinstance(total, Variable):
                builder.assign(total, self._joined(statement, self._read(total), term, point))
            else:
                totals[at] = self._joined(statement, total, term, point)

    def _joined(self, statement: Statement, total: Operand, term: Operand, point: Point) -> Operand:
        builder = self._builder
        if statement.on_words:
            return builder.math("word_add", total, term, hint="sum")
        if statement.kind is Kind.SUM:
            return builder.apply("add", total, term, hint="sum")
        assert statement.over is not None
        is_first = equal(point[statement.over].at, 0)
        if is_first.known == 1:
            return term
        pair = (total, term) if statement.kind is Kind.MAX else (term, total)
        wins = builder.compare("lt", *pair)
        if is_first.known is None:
            wins = builder.apply("or", builder.convert(is_first, BOOL), wins)
        return builder.apply("select", wins, term, total)


@lru_cache(maxsize=1024)
def _decided(body: Expr, ranges: tuple[tuple[Index, tuple[int, int]], ...]) -> list[Expr]:
    """The parts of a body in order, without the branches that the indices rule out."""
    return list(postorder(within(body, dict(ranges), lambda read, _: read)))
