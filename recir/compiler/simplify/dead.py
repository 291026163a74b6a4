"""Drops the statements that nothing needs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from recir.compiler.buffers import Role
from recir.compiler.program import Program


def drop_dead(program: Program, states: Iterable[str] | None = None) -> Program:
    """Keeps the outputs, `states` (by default all) and whatever they need, now or a token later."""
    buffers = program.buffers
    pending = [name for name, b in buffers.items() if b.role is Role.OUTPUT or b.box is not None]
    pending += program.updates if states is None else states
    live: set[str] = set()
    while pending:
        name = pending.pop()
        if name not in live:
            live.add(name)
            pending.append(buffers[name].storage)
            if name in program.writers:
                pending += (read.tensor for read in program.writers[name].reads)
            if name in program.updates:
                pending.append(program.updates[name])
    dropped = [s for s in program.statements if s.name not in live]
    return replace(
        program,
        buffers={name: buffer for name, buffer in buffers.items() if name in live},
        statements=tuple(s for s in program.statements if s.name in live),
        updates={state: after for state, after in program.updates.items() if state in live},
        notes=(*program.notes, *(f"{s.name} is dropped: nothing needs it" for s in dropped)),
    )


def drop_outputs(program: Program) -> Program:
    """Keeps only the statements that advance the state."""
    outputs = (buffer for buffer in program.buffers.values() if buffer.role is Role.OUTPUT)
    unneeded = (replace(buffer, role=Role.TEMP, home=None) for buffer in outputs)
    return drop_dead(program.changed(program.statements, unneeded))
