"""Drops the statements that nothing needs."""

from __future__ import annotations

from collections.abc import Iterable

from recir.passes.program import Program, Role


def drop_dead(program: Program, states: Iterable[str] | None = None) -> Program:
    """Keeps the outputs, `states` (by default all) and whatever they need, now or a token later."""
    writers = {statement.name: statement for statement in program.statements}
    pending = [name for name, buffer in program.buffers.items() if buffer.role is Role.OUTPUT]
    pending += program.updates if states is None else states
    live: set[str] = set()
    while pending:
        name = pending.pop()
        if name not in live:
            live.add(name)
            if name in writers:
                pending += (read.tensor for read in writers[name].reads)
            if name in program.updates:
                pending.append(program.updates[name])
    dropped = [s for s in program.statements if s.name not in live]
    return Program(
        {name: buffer for name, buffer in program.buffers.items() if name in live},
        tuple(s for s in program.statements if s.name in live),
        {state: after for state, after in program.updates.items() if state in live},
        (*program.notes, *(f"{s.name} is dropped: nothing needs it" for s in dropped)),
    )
