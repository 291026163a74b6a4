"""Puts a transposed copy between a statement and a buffer that does not run along its lanes.

Whole tiles turn in registers, which is far quicker than loading or storing lane by lane.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.analysis.costs import transpose_for
from recir.compiler.program import Kind, Program, Statement, Temporaries, dimension_of, indices_of
from recir.ir import Read


def insert_transposes(program: Program) -> Program:
    temporaries = Temporaries(program.buffers)
    copies: dict[tuple[Read, int], str] = {}  # by the part that is copied, and its new minor
    statements: list[Statement] = []
    notes = []

    def staged(statement: Statement, access: Read, made: list[Statement]) -> Read:
        found = transpose_for(program, statement, access, program.buffers[access.tensor].minor)
        if found is None:
            return access
        part, lane, across = found
        along = indices_of(part)
        key = (part, along.index(lane))
        if key not in copies:
            copy = temporaries.new(access.tensor, along, along.index(lane))
            copies[key] = copy.tensor
            name = program.buffers[access.tensor].source or access.tensor
            notes.append(f"{name} runs along {across.name}, so it is transposed to {lane.name}")
            target, source = (part, copy) if access is statement.target else (copy, part)
            made.append(
                Statement(target, source, statement.origin, Kind.TRANSPOSE, None, lane, across)
            )
        dimensions = (dimension_of(part, index) for index in along)
        return Read(copies[key], tuple(access.subscripts[d] for d in dimensions if d is not None))

    for statement in program.statements:
        before: list[Statement] = []
        after: list[Statement] = []
        reads = {read: staged(statement, read, before) for read in statement.reads}
        turned = statement.map_reads(lambda read, to=reads: to.get(read, read))  # type: ignore[misc]
        target = staged(statement, statement.target, after)
        statements += [*before, replace(turned, target=target) if after else turned, *after]
    return program.changed(statements, temporaries.made, notes)
