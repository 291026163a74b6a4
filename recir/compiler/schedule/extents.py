"""Finds the loops that may stop early, at an extent that is known only when the kernel runs.

A reduction may leave out the terms that `where(n - t, term, identity)` replaces by its identity.
A temporary is then not needed from `n` on either, if all of its readers stop there. The tests stay
in the bodies and discard whatever is computed past the extent, unless a sum's loop stops exactly
there.
"""

from __future__ import annotations

import math
from dataclasses import replace

from recir.compiler.plan import Item, Loop, Nests, Order, Path, Plan, map_loops
from recir.compiler.program import (
    IDENTITIES,
    Kind,
    Limit,
    Program,
    Statement,
    Temporaries,
    expanded,
)
from recir.compiler.simplify.dead import drop_dead
from recir.compiler.simplify.scans import find_scans
from recir.ir import Const, Expr, Index, IndexValue, Op, Read, Subscript


def find_limits(program: Program) -> Program:
    """Gives statements the limits past which nothing needs them."""
    limited = _with_limited_reductions(program)
    if limited is program:
        return program
    limits = {statement.name: statement.limit for statement in limited.statements}
    for statement in reversed(limited.statements):
        limits[statement.name] = statement.limit or _needed(limited, statement, limits)
    return find_scans(limited.changed(replace(s, limit=limits[s.name]) for s in limited.statements))


def _with_limited_reductions(program: Program) -> Program:
    """Gives a limit to each reduction that has a bound.

    Each makes its own test, since a temporary that held the tests could itself stop early.
    """
    temporaries, made = Temporaries(program.buffers), dict[tuple[Expr, Index], list[Statement]]()
    statements = []
    for statement in program.statements:
        bound, over, origin = _bound(program, statement), statement.over, statement.origin
        if bound is not None and over is not None:
            if (bound, over) not in made:
                value, count = temporaries.new("bound", ()), temporaries.new("extent", ())
                made[bound, over] = [Statement(value, bound, origin)]
                made[bound, over].append(Statement(count, _count(value, over.size), origin))
            value, count = (each.target for each in made[bound, over])
            body = Op("where", Op("sub", value, IndexValue(over)), *statement.body.args[1:])
            statement = replace(statement, body=body, limit=Limit(over, count))
        statements.append(statement)
    if not made:
        return program
    notes = (
        f"loops over {over.name} stop at an extent that is read at run time" for _, over in made
    )
    scalars = (statement for pair in made.values() for statement in pair)
    return drop_dead(
        program.changed([*scalars, *statements], temporaries.made, dict.fromkeys(notes))
    )


def limit_loops(plan: Plan) -> Plan:
    """Gives a loop the limit that all of its statements have, if that is one number around it."""
    becomes: dict[Statement, Statement] = {}

    def change(loop: Loop, path: Path) -> Loop:
        if not _stops_exactly(loop, path):
            return loop
        body = [
            s if isinstance(s, Loop) else becomes.setdefault(s, untested(s, loop))
            for s in loop.body
        ]
        return replace(loop, body=tuple(body))

    nests = map_loops(_limited(plan.nests, ()), change)
    if not becomes:
        return replace(plan, nests=nests)
    program = plan.program.changed(becomes.get(s, s) for s in plan.program.statements)
    return replace(plan, nests=nests, program=program)


def untested(statement: Statement, loop: Loop) -> Statement:
    """What is left of a statement if a loop around it stops exactly at its extent."""
    is_sum = statement.kind is Kind.SUM and statement.over == loop.along
    is_tested = is_sum and statement.limit and statement.limit.along == loop.along
    return replace(statement, body=statement.body.args[1]) if is_tested else statement


def _stops_exactly(loop: Loop, path: Path) -> bool:
    """A range of one trip ignores the limit, and jammed copies all go on to the greatest."""
    if loop.limit is None or any(r.trips == 1 or r.step > 1 for r in loop.ranges):
        return False
    return all(outer.jam == 1 for outer in path if outer.along in loop.limit.free)


def _limited(nests: Nests, path: Path) -> Nests:
    found: list[Item] = []
    for item in nests:
        if isinstance(item, Loop) and any(statement.limit for statement in item.statements):
            limit, *others = {statement.limit for statement in item.statements}
            scalars = {loop.along for loop in path if not loop.is_vector}
            if limit and not others and limit.along == item.along and limit.stop.free <= scalars:
                order = Order.FORWARD if item.order is Order.ALTERNATING else item.order
                item = item if item.merged else replace(item, limit=limit.stop, order=order)
            item = replace(item, body=_limited(item.body, (*path, item)))
        found.append(item)
    return tuple(found)


def _bound(program: Program, reduction: Statement) -> Expr | None:
    """The `n` of a reduction whose terms are its identity from `n` on."""
    body = reduction.body
    if not (isinstance(body, Op) and body.name == "where" and reduction.kind in IDENTITIES):
        return None
    test, _, otherwise = body.args
    if _number(otherwise) != IDENTITIES[reduction.kind] or reduction.over is None:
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
    """How many whole numbers from 0 are below `limit`, but at most `size`."""
    within = Op("min", Op("max", limit, Const.of(0)), Const.of(size))  # 0 for a NaN
    return Op("neg", Op("floor", Op("neg", within)))


def _needed(
    program: Program, statement: Statement, limits: dict[str, Limit | None]
) -> Limit | None:
    """The extent of a temporary, if all of its readers have it along the same dimension."""
    if not program.is_intermediate(statement.name) or statement.kind is Kind.CARRY:
        return None
    found: set[tuple[Index | None, Read]] = set()
    for reader in program.readers[statement.name]:
        if (limit := limits[reader.name]) is None:
            return None
        index, count = limit
        for read in (read for read in reader.reads if read.tensor == statement.name):
            pairs = zip(statement.target.subscripts, read.subscripts, strict=True)
            along = (mine.along for mine, theirs in pairs if theirs == Subscript(index))
            found.add((next(along, None), count))
    if len(found) != 1:
        return None
    own, count = found.pop()
    is_step = any(scan.over == own for scan in statement.scans)
    return Limit(own, count) if own and not is_step else None
