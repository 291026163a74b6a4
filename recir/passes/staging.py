"""Puts a transposed copy between a statement and a buffer that does not run along its lanes.

Whole tiles turn in registers, which is far quicker than loading or storing lane by lane.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from recir.ir import Index, Read
from recir.passes.lanes import crossing
from recir.passes.program import Kind, Program, Statement, Temporaries, indices_of


def stage_transposes(program: Program) -> Program:
    temporaries = Temporaries(program.buffers)
    turned: dict[tuple[Read, Index | None], Read] = {}
    statements: list[Statement] = []
    notes = []

    def stage(statement: Statement, access: Read, written: bool) -> Statement | None:
        """The copy that `access` needs, unless it needs none or has one already."""
        lane = statement.lane
        across = crossing(program, access, lane, program.buffers[access.tensor].minor)
        if lane is None or across is None or (access, lane) in turned:
            return None
        along = indices_of(access)
        copy = turned[access, lane] = temporaries.new(access.tensor, along, along.index(lane))
        notes.append(
            f"{access.tensor} runs along {across.name}, so it is transposed to {lane.name}"
        )
        target, source = (access, copy) if written else (copy, access)
        return Statement(target, source, statement.origin, Kind.TRANSPOSE, lane=lane, across=across)

    def staged(lane: Index | None, read: Read) -> Read:
        return turned.get((read, lane), read)

    for statement in program.statements:
        lane = statement.lane
        if statement.kind is not Kind.TOTAL:
            statements += filter(None, [stage(statement, read, False) for read in statement.reads])
            statement = statement.map_reads(partial(staged, lane))
        back = stage(statement, statement.target, True)
        if back is None:
            statements.append(statement)
        else:
            statements += [replace(statement, target=turned[statement.target, lane]), back]
    return program.changed(statements, temporaries.made, notes)
