"""Adds a leading axis, of tokens or of streams, to everything but the weights."""

from __future__ import annotations

from dataclasses import replace

from recir.ir import Index, Read, Subscript
from recir.passes.program import Program, Role


def add_axis(program: Program, axis: Index) -> Program:
    def widened(access: Read) -> Read:
        if program.buffers[access.tensor].role is Role.WEIGHT:
            return access
        return Read(access.tensor, (Subscript(axis), *access.subscripts))

    buffers = (
        replace(b, shape=(axis.size, *b.shape), minor=None if b.minor is None else b.minor + 1)
        for b in program.buffers.values()
        if b.role is not Role.WEIGHT
    )
    statements = (
        replace(statement.map_reads(widened), target=widened(statement.target))
        for statement in program.statements
    )
    return program.changed(statements, buffers)


def along_streams(program: Program, streams: Index) -> Program:
    """Fills every vector with streams. They must be the leading axis."""
    buffers = (replace(b, minor=0) for b in program.buffers.values() if b.role is not Role.WEIGHT)
    return program.changed((replace(s, lane=streams) for s in program.statements), buffers)
