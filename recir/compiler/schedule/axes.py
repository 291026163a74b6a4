"""Adds a leading axis, of tokens or of streams, to everything but the weights."""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import Role
from recir.compiler.program import Axis, Program, Streams, Tokens
from recir.ir import Read, Subscript


def add_tokens(program: Program, size: int) -> Program:
    tokens = Tokens("#t", size)
    return replace(_with_axis(program, tokens), tokens=tokens)


def add_streams(program: Program, size: int) -> Program:
    streams = Streams("#b", size)
    return replace(_with_axis(program, streams), streams=streams)


def along_streams(program: Program) -> Program:
    """Fills every vector with streams, which are the leading axis."""
    buffers = (replace(b, minor=0) for b in program.buffers.values() if b.role is not Role.WEIGHT)
    return program.changed((replace(s, lane=program.streams) for s in program.statements), buffers)


def _with_axis(program: Program, axis: Axis) -> Program:
    def widened(access: Read) -> Read:
        if program.buffers[access.tensor].role is Role.WEIGHT:
            return access
        return Read(access.tensor, (Subscript(axis), *access.subscripts))

    buffers = (
        replace(b, shape=(axis.size, *b.shape), minor=None if b.minor is None else b.minor + 1)
        for b in program.buffers.values()
        if b.role is not Role.WEIGHT
    )
    return program.changed((s.map_accesses(widened) for s in program.statements), buffers)
