"""Gives a large state that cannot be updated in place several slots, which take turns.

Nothing is then copied back, and a state that only remembers another is that one's older slot.
"""

from __future__ import annotations

from dataclasses import replace

from recir.ir import Read
from recir.passes.buffers import Box, Buffer, Ring, Role
from recir.passes.program import Kind, Program
from recir.passes.statements.in_place import needed_order

_LARGE = 128  # elements; a smaller state is copied in no time, and may stay in registers


def rotate_states(program: Program) -> Program:
    for state in list(program.updates):
        buffer = program.buffers[state]
        if state in program.updates and buffer.ring is None and buffer.numel >= _LARGE:
            _, obstacle = needed_order(program.writers[program.updates[state]], state)
            if obstacle is not None:
                program = _rotated(program, _followers(program, state), obstacle)
    return program


def _followers(program: Program, state: str) -> list[str]:
    """`state`, the state that is a copy of it a token later, and so on."""
    chain = [state]
    while True:
        for copy in program.readers[chain[-1]]:
            follower = program.state_of.get(copy.name)
            same = copy.kind is Kind.ASSIGN and copy.body is Read(chain[-1], copy.target.subscripts)
            if same and follower and follower not in chain:
                buffer = program.buffers[follower]
                if buffer.ring is None and buffer.shape == program.buffers[state].shape:
                    chain.append(follower)
                    break
        else:
            return chain


def _rotated(program: Program, chain: list[str], obstacle: str) -> Program:
    head, oldest, length = chain[0], chain[-1], len(chain)
    update = program.writers[program.updates[head]]
    own_place = Read(oldest, update.target.subscripts)
    last_reads = (r for s in program.readers[oldest] for r in s.reads if r.tensor == oldest)
    # The new value can take the oldest one's slot, if only its own point reads that.
    tight = {*program.readers[oldest]} <= {update} and all(r is own_place for r in last_reads)
    ring = Ring(None, length, 1, length + (not tight))
    buffers: list[Buffer] = []
    for age, name in enumerate(chain):
        before, after = program.buffers[name], program.buffers[program.updates[name]]
        box = before.box or Box(name, before.shape, (0,) * len(before.shape))
        before = replace(before, view=length - 1 - age, box=box)
        held = replace(before, role=Role.TEMP, home=head) if age else replace(before, ring=ring)
        buffers += [held, replace(after, home=head, view=length - age)]
    copies = {program.updates[name] for name in chain[1:]}
    notes = [f"{head} takes turns in {ring.capacity} slots: {obstacle}"]
    notes += (f"{name} is an older slot of {head}" for name in chain[1:])
    rotated = program.changed(
        (s for s in program.statements if s.name not in copies), buffers, notes
    )
    return replace(rotated, updates={s: a for s, a in program.updates.items() if a not in copies})
