"""Adds a leading axis, of tokens or of streams, to every buffer but the weights."""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import Role
from recir.compiler.layout import Layout
from recir.compiler.plan import Plan
from recir.compiler.program import Axis, Program, Streams, Tokens
from recir.ir import Read, Subscript

_ROWS = (Role.INPUT, Role.OUTPUT)


def row_layouts(plan: Plan) -> dict[str, Layout]:
    """The layouts of the buffers that are the caller's arrays."""
    roles = (*_ROWS, Role.WEIGHT, Role.STATE) if plan.spec.is_row_major else _ROWS
    buffers = plan.program.buffers.values()
    return {b.name: Layout.row_major(b.shape) for b in buffers if b.role in roles}


def add_axes(plan: Plan) -> Plan:
    spec, program, rows = plan.spec, plan.program, row_layouts(plan)
    buffers = program.buffers
    # The step's packing of a weight is as good as any, and is there already.
    weights = {
        name: layout
        for name, layout in plan.fixed.items()
        if name in buffers and buffers[name].role is Role.WEIGHT
        if (buffers[name].shape, buffers[name].minor) == (layout.shape, layout.minor)
    }
    states = {n: s for n, s in plan.fixed.items() if n in buffers and buffers[n].role is Role.STATE}
    fixed = rows | states
    if spec.tokens:
        program = add_tokens(program, spec.tokens)
        fixed = {n: s.behind(spec.tokens, s.size * (n in rows)) for n, s in fixed.items()}
    if spec.streams:
        streams = Streams("#b", spec.streams)
        program = replace(_with_axis(program, streams), streams=streams)
        for name, layout in fixed.items():
            if spec.stream_lanes:
                fixed[name] = layout.interleaved(spec.streams)
            elif name in rows:
                fixed[name] = replace(layout.behind(spec.streams, rows[name].size), spanned=True)
            else:
                fixed[name] = layout.behind(spec.streams, plan.state_size)
    program = _along_streams(program) if spec.stream_lanes else program
    return replace(plan, program=program, fixed=fixed | weights)


def add_tokens(program: Program, size: int) -> Program:
    tokens = Tokens("#t", size)
    return replace(_with_axis(program, tokens), tokens=tokens)


def _along_streams(program: Program) -> Program:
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
