"""Gives a large state that cannot be updated in place several slots, which take turns.

Nothing is then copied back, and a state that only remembers another is that one's older slot.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import Box, Buffer, Ring, Role
from recir.compiler.editor import Editor
from recir.compiler.heuristics import Heuristics
from recir.compiler.program import Kind, Program
from recir.compiler.state.in_place import needed_order
from recir.ir import Read


def rotate_states(program: Program, heuristics: Heuristics) -> Program:
    editor = Editor(program)
    for state in program.updates:
        buffer = editor.buffers[state]
        is_large = buffer.numel >= heuristics.multibuffer_size
        if state in editor.updates and buffer.ring is None and is_large:
            _, obstacle = needed_order(editor.writers[editor.updates[state]], state)
            if obstacle is not None:
                _rotate(editor, _followers(editor, state), obstacle)
    return editor.finished()


def _followers(program: Editor, state: str) -> list[str]:
    """`state`, the state that is a copy of it a token later, and so on."""
    chain = [state]
    while True:
        for copy in program.readers(chain[-1]):
            follower = program.state_of.get(copy.name)
            same = copy.kind is Kind.ASSIGN and copy.body is Read(chain[-1], copy.target.subscripts)
            if same and follower and follower not in chain:
                buffer = program.buffers[follower]
                if buffer.ring is None and buffer.shape == program.buffers[state].shape:
                    chain.append(follower)
                    break
        else:
            return chain


def _rotate(program: Editor, chain: list[str], obstacle: str) -> None:
    head, oldest, length = chain[0], chain[-1], len(chain)
    update = program.writers[program.updates[head]]
    own_place = Read(oldest, update.target.subscripts)
    last_reads = (r for s in program.readers(oldest) for r in s.reads if r.tensor == oldest)
    # The new value can take the oldest one's slot, if only its own point reads that.
    tight = {*program.readers(oldest)} <= {update} and all(r is own_place for r in last_reads)
    ring = Ring(None, length, 1, length + (not tight))
    buffers: list[Buffer] = []
    for age, name in enumerate(chain):
        before, after = program.buffers[name], program.buffers[program.updates[name]]
        box = before.box or Box(name, before.shape, (0,) * len(before.shape))
        before = replace(before, view=length - 1 - age, box=box)
        held = replace(before, role=Role.TEMP, home=head) if age else replace(before, ring=ring)
        buffers += [held, replace(after, home=head, view=length - age)]
    for name in chain[1:]:
        program.substitute(program.writers[program.updates[name]])
        program.remove_update(name)
    program.declare(*buffers)
    program.note(f"{head} takes turns in {ring.capacity} slots: {obstacle}")
    program.note(*(f"{name} is an older slot of {head}" for name in chain[1:]))
