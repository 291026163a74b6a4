"""Turns an update that replaces one row of a state, at a computed place, into a store of that row.

A second state counts the rows up to the last one that was ever written. Those after it are still
+0, so a copy need not touch them.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import Buffer, Filling, Role
from recir.compiler.program import Kind, Program, Statement, Temporaries, dimension_of
from recir.ir import Const, Expr, Index, IndexValue, Op, Read, Subscript


def store_rows(program: Program) -> Program:
    temporaries, updates = Temporaries(program.buffers), dict(program.updates)
    statements: list[Statement] = []
    buffers: list[Buffer] = []
    notes = []
    for update in program.statements:
        state = program.state_of.get(update.name, "")
        found = _row_write(update, state)
        if found is None:
            statements.append(update)
            continue
        index, where, new = found
        place = temporaries.new(state, ())
        row = temporaries.new(state, (each for each in update.free if each != index))
        axis, old = dimension_of(update.target, index), update.target.subscripts
        assert axis is not None
        at = (*old[:axis], Subscript.looked_up(place), *old[axis + 1 :])
        used, now_used = Read(f"{state}%used", ()), Read(f"{state}%used'", ())
        reached = Op("min", Op("add", place, Const.of(1)), Const.of(index.size))
        statements += (
            Statement(place, where, update.origin),
            Statement(row, new, update.origin),
            Statement(now_used, Op("max", used, reached), update.origin),
            Statement(
                Read(update.name, at),
                Op("second", Read(state, at), row),
                update.origin,
                Kind.SCATTER,
            ),
        )
        updates[used.tensor] = now_used.tensor
        filling = Filling(axis - len(old), used.tensor)
        buffers += Buffer(used.tensor, (), Role.STATE), Buffer(now_used.tensor, (), Role.TEMP)
        buffers.append(replace(program.buffers[state], filling=filling))
        notes.append(f"{state} is written one row at a time")
    stored = program.changed(statements, [*buffers, *temporaries.made], notes)
    return replace(stored, updates=updates)


def _row_write(update: Statement, state: str) -> tuple[Index, Expr, Expr] | None:
    """The index, place and row of `where(distance(index, place), state, row)`."""
    body = update.body
    if not (isinstance(body, Op) and body.name == "where"):
        return None
    test, old, new = body.args
    is_kept = old is Read(state, update.target.subscripts)
    if is_kept and isinstance(test, Op) and test.name == "distance":
        for counted, place in test.args, test.args[::-1]:
            if isinstance(counted, IndexValue) and not place.free and counted.index not in new.free:
                return counted.index, place, new
    return None
