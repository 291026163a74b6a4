"""Takes apart a body that joins tensors by tests on its indices, through lets that move data."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from recir.compiler.analysis.ranges import Ranges, bounds, branch_taken, index_test, within
from recir.compiler.editor import Editor
from recir.compiler.program import ZERO, Kind, expanded
from recir.ir import Expr, Read

_BUDGET = 2000  # ranges tried and lets looked through
_DEEPEST = 40


class TooManyParts(Exception):
    pass


class Joins:
    def __init__(self, program: Editor) -> None:
        self.program, self._left = program, _BUDGET

    def parts(self, body: Expr, ranges: Ranges, depth: int = 0) -> Iterator[tuple[Ranges, Expr]]:
        """Ranges that cover `ranges` once, each with what `body` is there."""
        self._spend(depth)
        while inner := branch_taken(body, ranges) or self._behind(body, ranges):
            body = inner
        test = index_test(body)
        if test is None:
            yield ranges, body
            return
        index, _, changes = test
        assert index is not None
        start, stop = ranges.get(index, (0, index.size))
        for span in pairwise([start, *(c for c in changes if start < c < stop), stop]):
            yield from self.parts(body, {**ranges, index: span}, depth + 1)

    def seen(self, body: Expr, ranges: Ranges, depth: int = 0) -> Expr:
        """`body` within `ranges`, reading what the lets that only move data read."""

        def through(read: Read, held: Ranges) -> Expr:
            inner = self._behind(read, held)
            return read if inner is None else self.seen(inner, held, depth + 1)

        self._spend(depth)
        return within(body, ranges, through)

    def _behind(self, read: Expr, ranges: Ranges) -> Expr | None:
        if not isinstance(read, Read) or read.args:
            return None
        shape = self.program.buffers[read.tensor].shape
        reach = [(*bounds(s, ranges), n) for s, n in zip(read.subscripts, shape, strict=True)]
        if any(last < 0 or first >= size for first, last, size in reach):
            return ZERO
        if not self.program.is_intermediate(read.tensor):
            return None
        let = self.program.writers[read.tensor]
        moves = isinstance(let.body, Read) or index_test(let.body) is not None
        inside = all(first >= 0 and last < size for first, last, size in reach)
        return expanded(let, read) if let.kind is Kind.ASSIGN and moves and inside else None

    def _spend(self, depth: int) -> None:
        self._left -= 1
        if self._left < 0 or depth > _DEEPEST:
            raise TooManyParts
