"""The layouts that a kernel has to take as they are, and its axes of tokens and streams."""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import Role
from recir.compiler.layout import Layout
from recir.compiler.plan import Plan
from recir.compiler.schedule.axes import add_streams, add_tokens, along_streams

_ROWS = (Role.INPUT, Role.OUTPUT)


def row_layouts(plan: Plan) -> dict[str, Layout]:
    """Of the buffers that are the caller's arrays."""
    roles = (*_ROWS, Role.WEIGHT, Role.STATE) if plan.spec.is_row_major else _ROWS
    buffers = plan.program.buffers.values()
    return {b.name: Layout.row_major(b.shape) for b in buffers if b.role in roles}


def add_axes(plan: Plan) -> Plan:
    spec, program, rows = plan.spec, plan.program, row_layouts(plan)
    buffers = program.buffers
    # The step's packing of a weight is as good as any, and is there already.
    weights = {
        name: layout
        for name, layout in plan.given.items()
        if name in buffers and buffers[name].role is Role.WEIGHT
        if (buffers[name].shape, buffers[name].minor) == (layout.shape, layout.minor)
    }
    states = {n: s for n, s in plan.given.items() if n in buffers and buffers[n].role is Role.STATE}
    given = rows | states
    if spec.tokens:
        program = add_tokens(program, spec.tokens)
        given = {n: s.behind(spec.tokens, s.size * (n in rows)) for n, s in given.items()}
    if spec.streams:
        program = add_streams(program, spec.streams)
        for name, layout in given.items():
            if spec.stream_lanes:
                given[name] = layout.interleaved(spec.streams)
            elif name in rows:
                given[name] = replace(layout.behind(spec.streams, rows[name].size), spanned=True)
            else:
                given[name] = layout.behind(spec.streams, plan.state_size)
    program = along_streams(program) if spec.stream_lanes else program
    return replace(plan, program=program, given=given | weights)
