"""What has to hold of a program's statements, whatever their loops."""

from __future__ import annotations

from collections.abc import Iterator

from recir.compiler.buffers import Role
from recir.compiler.program import REDUCTIONS, Kind, Program, Statement
from recir.ir.subscript import MAX_REACH
from recir.ir.text import spell


def faults(program: Program) -> Iterator[str]:
    buffers, written = program.buffers, set[str]()
    for statement in program.statements:
        name = statement.name
        for access in statement.accesses:
            if access.tensor not in buffers:
                yield f"{name} uses {access.tensor}, which is no buffer"
            if len(access.subscripts) != len(buffers[access.tensor].shape):
                yield f"{spell(access)} has the wrong rank"
        if name in written or buffers[name].role in (Role.INPUT, Role.WEIGHT, Role.STATE):
            yield f"{name} is written twice, or may not be written"
        if stray := statement.body.free - {*statement.loops}:
            yield f"{name} uses {min(stray).name}, which is none of its indices"
        for read in statement.reads:
            buffer = buffers[read.tensor]
            is_made = buffer.role in (Role.TEMP, Role.OUTPUT) and buffer.view is None
            if is_made and read.tensor not in written and read is not statement.carried:
                yield f"{name} reads {read.tensor} before it is written"
        yield from _of_statement(program, statement)
        written.add(name)
    yield from (f"{after} is never written" for after in {*program.updates.values()} - written)


def _of_statement(program: Program, statement: Statement) -> Iterator[str]:
    name, kind = statement.name, statement.kind
    if kind is not Kind.SCATTER and not program.in_range(statement.target):
        yield f"{spell(statement.target)} is written out of bounds"
    for read in statement.reads:
        if any(subscript.terms and subscript.reach > MAX_REACH for subscript in read.subscripts):
            yield f"a subscript of {spell(read)} may overflow"
    if (statement.over is not None) != (kind in (*REDUCTIONS, Kind.FOLD)):
        yield f"{name} must have an index to run over if it is a reduction, and none otherwise"
    if (None not in (statement.lane, statement.across)) != (kind is Kind.TRANSPOSE):
        yield f"{name} must have two indices along its vectors if it is a transpose, and only then"
