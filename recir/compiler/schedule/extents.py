"""Finds the loops that may stop early, at an extent that is known only when the kernel runs.

A reduction may leave out the terms that `where(n - t, term, identity)` replaces by its identity.
A temporary is then not needed from `n` on either, if all of its readers stop there. Stopping early
is never required: the tests stay in the bodies, and discard whatever is computed past the extent.
"""

from __future__ import annotations

import math
from dataclasses import replace

from recir.compiler.plan import Item, Loop, Nests, Order, Path
from recir.compiler.program import (
    Kind,
    Limit,
    Program,
    Statement,
    Temporaries,
    expanded,
)
from recir.compiler.simplify.scans import find_scans
from recir.ir import Const, Expr, Index, IndexValue, Op, Read, Subscript

_IDENTITIES = {Kind.SUM: 0.0, Kind.MAX: -math.inf, Kind.MIN: math.inf}


def find_limits(program: Program) -> Program:
    temporaries, counts = Temporaries(program.buffers), dict[tuple[Expr, int], Statement]()
    limits: dict[str, Limit] = {}
    for statement in reversed(program.statements):
        if (limit := _bound(program, statement)) is not None:
            assert statement.over is not None
            key = limit, statement.over.size
            if key not in counts:
                counts[key] = Statement(
                    temporaries.new("extent", ()), _count(*key), statement.origin
                )
            limits[statement.name] = Limit(statement.over, counts[key].target)
        elif needed := _needed(program, statement, limits):
            limits[statement.name] = needed
    if not limits:
        return program
    limited = (replace(s, limit=limits.get(s.name)) for s in program.statements)
    indices = dict.fromkeys(extent.along.name for extent in limits.values())
    notes = [f"loops over {name} stop at an extent that is read at run time" for name in indices]
    return find_scans(program.changed([*counts.values(), *limited], temporaries.made, notes))


def limit_loops(nests: Nests, path: Path = ()) -> Nests:
    """Gives a loop the limit that all of its statements have, if that is one number around it."""
    found: list[Item] = []
    for item in nests:
        if isinstance(item, Loop) and any(statement.limit for statement in item.statements):
            limit, *others = {statement.limit for statement in item.statements}
            scalars = {loop.along for loop in path if not loop.is_vector}
            if limit and not others and limit.along == item.along and limit.stop.free <= scalars:
                order = Order.FORWARD if item.order is Order.ALTERNATING else item.order
                item = item if item.merged else replace(item, limit=limit.stop, order=order)
            item = replace(item, body=limit_loops(item.body, (*path, item)))
        found.append(item)
    return tuple(found)


def _bound(program: Program, reduction: Statement) -> Expr | None:
    """The `n` of a reduction whose terms are its identity from `n` on."""
    body = reduction.body
    if not (isinstance(body, Op) and body.name == "where" and reduction.kind in _IDENTITIES):
        return None
    test, _, otherwise = body.args
    if _number(otherwise) != _IDENTITIES[reduction.kind] or reduction.over is None:
        return None
    if isinstance(test, Read) and program.is_intermediate(test.tensor) and program.is_plain(test):
        let = program.writers[test.tensor]
        test = (let.kind is Kind.ASSIGN and expanded(let, test)) or test
    if isinstance(test, Op) and test.name == "sub" and test.args[1] is IndexValue(reduction.over):
        return None if test.args[0].free else test.args[0]
    return None


def _number(expr: Expr) -> float:
    if isinstance(expr, Op) and expr.name == "neg":
        return -_number(expr.args[0])
    return expr.value if isinstance(expr, Const) else math.nan


def _count(limit: Expr, size: int) -> Expr:
    """Of the whole numbers from 0 that are below `limit`, but at least 1 and at most `size`."""
    within = Op("min", Op("max", limit, Const.of(1)), Const.of(size))  # 1 for a NaN
    return Op("neg", Op("floor", Op("neg", within)))


def _needed(program: Program, statement: Statement, limits: dict[str, Limit]) -> Limit | None:
    """The extent of a temporary, if all of its readers have it along the same dimension."""
    if not program.is_intermediate(statement.name) or statement.kind is Kind.CARRY:
        return None
    found: set[tuple[Index | None, Read]] = set()
    for reader in program.readers[statement.name]:
        if reader.name not in limits:
            return None
        index, count = limits[reader.name]
        for read in (read for read in reader.reads if read.tensor == statement.name):
            pairs = zip(statement.target.subscripts, read.subscripts, strict=True)
            along = (mine.along for mine, theirs in pairs if theirs == Subscript(index))
            found.add((next(along, None), count))
    own, count = found.pop() if len(found) == 1 else (None, None)
    is_step = any(scan.over == own for scan in statement.scans)
    return Limit(own, count) if own and count and not is_step else None
