"""What a body comes to when its indices are held to ranges: tests on an index decide."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from recir.compiler.program import Kind, Statement
from recir.fpmode import ieee_mode
from recir.ir import Const, Expr, Index, IndexValue, Op, Read, Subscript, postorder

Ranges = Mapping[Index, tuple[int, int]]  # from the first value to before the second

_LONGEST = 2**24  # beyond it, an index's value is no longer exact
_MOST_RUNS = 64
_AT_ONCE = 2**20  # values of all parts of a test, so that memory does not grow with its index
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "distance": lambda a, b: np.abs(a - b),
    "relu": lambda a: np.where(a > 0, a, np.float32(0)),
    "max": lambda a, b: np.where(a >= b, a, b),
    "min": lambda a, b: np.where(a <= b, a, b),
    "atleast": lambda a, b: np.float32(a >= b),
    "where": lambda c, a, b: np.where(c > 0, a, b),
}


def index_test(expr: Expr) -> tuple[Index | None, bool, tuple[int, ...]] | None:
    """Decides a `where` whose test depends on at most one index, or else gives None.

    It returns that index, whether the test holds at 0, and the values at which that changes.
    """
    is_where = isinstance(expr, Op) and expr.name == "where"
    return _outcomes(expr.args[0]) if is_where and len(expr.args[0].free) <= 1 else None


def branch_taken(expr: Expr, ranges: Ranges) -> Expr | None:
    """The operand that a `where` picks everywhere in `ranges`, if its indices say."""
    test = index_test(expr)
    if test is None:
        return None
    index, holds, changes = test
    start, stop = ranges.get(index, (0, index.size)) if index else (0, 1)
    if any(start < change < stop for change in changes):
        return None
    return expr.args[1 + (sum(change <= start for change in changes) + (not holds)) % 2]


def stacked_along(statement: Statement) -> Index | None:
    """The index along which it stacks tensors: each value picks one, and none of them has it."""
    test = index_test(statement.body) if statement.kind is Kind.ASSIGN else None
    index = test and test[0]
    if not index or index == statement.lane or any(index in r.free for r in statement.reads):
        return None
    tests = filter(None, map(index_test, statement.exprs))
    changes = {at for along, _, changes in tests if along == index for at in changes}
    return index if len(changes) == index.size - 1 else None


def bounds(subscript: Subscript, ranges: Ranges) -> tuple[int, int]:
    """The least and the greatest coordinate."""
    if not subscript.terms:
        along = subscript.along
        start, stop = ranges.get(along, (0, along.size)) if along else (0, 1)
        return start + subscript.offset, stop - 1 + subscript.offset
    held = subscript.replaced(narrowing(ranges).get)  # type: ignore[arg-type]
    return held.first, held.last


def narrowing(ranges: Ranges) -> dict[Index, Subscript]:
    """Each index in terms of one that runs through its range alone."""
    return {
        index: Subscript(narrowed(index, stop - start) if stop - start > 1 else None, start)
        for index, (start, stop) in ranges.items()
    }


def narrowed(index: Index, size: int) -> Index:
    return index if size == index.size else Index(f"{index.name.split(':')[0]}:{size}", size)


def within(root: Expr, ranges: Ranges, change: Callable[[Read, Ranges], Expr]) -> Expr:
    """`root` without the branches that `ranges` rule out, and with each read changed.

    `change` is told the ranges outside which the read's value is not used.
    """
    done: dict[Expr, Expr] = {}
    for expr in postorder(root, stop=lambda e: index_test(e) is not None):
        test = index_test(expr)
        if test is None:
            rebuilt = expr.with_args(tuple(done[arg] for arg in expr.args))
            done[expr] = change(rebuilt, ranges) if isinstance(rebuilt, Read) else rebuilt
        elif (branch := branch_taken(expr, ranges)) is not None:
            done[expr] = within(branch, ranges, change)
        else:
            index, holds, changes = test
            assert index is not None
            start, stop = ranges.get(index, (0, index.size))
            runs = list(zip((0, *changes), (*changes, index.size), strict=True))
            arms = []
            for arm, picked in (expr.args[1], runs[not holds :: 2]), (expr.args[2], runs[holds::2]):
                met = [(max(a, start), min(b, stop)) for a, b in picked if a < stop and b > start]
                arms.append(within(arm, {**ranges, index: (met[0][0], met[-1][1])}, change))
            done[expr] = Op("where", expr.args[0], *arms)
    return done[root]


@lru_cache(maxsize=4096)
def _outcomes(test: Expr) -> tuple[Index | None, bool, tuple[int, ...]] | None:
    index = next(iter(test.free), None)
    exprs = list(postorder(test))
    exact = (isinstance(e, Const | IndexValue) or _name(e) in _EXACT for e in exprs)
    if not all(exact) or (index and index.size > _LONGEST):
        return None
    size, changes, before = index.size if index else 1, list[int](), None
    step = max(1, _AT_ONCE // len(exprs))
    for start in range(0, size, step):
        holds = _holds(exprs, np.arange(start, min(start + step, size), dtype=np.float32))
        if holds is None:
            return None
        before = holds[:1] if before is None else before
        changes += (np.flatnonzero(np.diff(holds, prepend=before))[:_MOST_RUNS] + start).tolist()
        if len(changes) >= _MOST_RUNS:
            return None
        before = holds[-1:]
    assert before is not None
    return index, bool(before[0]) ^ bool(len(changes) % 2), tuple(changes)


def _holds(exprs: list[Expr], counted: np.ndarray) -> np.ndarray | None:
    """Whether the last expression is positive at these values of its index."""
    values: dict[Expr, Any] = {}
    with ieee_mode(), np.errstate(all="ignore"):
        for expr in exprs:
            if isinstance(expr, Const):
                values[expr] = np.array([expr.bits], np.uint32).view(np.float32)
            elif isinstance(expr, IndexValue):
                values[expr] = counted
            else:
                values[expr] = _EXACT[_name(expr)](*(values[arg] for arg in expr.args))
            # A kernel that flushes subnormals would see another value.
            if ((values[expr] != 0) & (np.abs(values[expr]) < 2.0**-126)).any():
                return None
        return values[exprs[-1]] > 0


def _name(expr: Expr) -> str:
    return expr.name if isinstance(expr, Op) else ""
