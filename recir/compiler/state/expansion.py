"""Lets a reader of a state leave that state's loop over time, by giving it a copy for each token.

That frees a large computation from a small state, lets tokens fill the lanes of a narrow one, and
lets a backward pass see the forward states.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from recir.compiler.heuristics import Heuristics
from recir.compiler.program import REDUCTIONS, Program, Statement, Temporaries, count
from recir.compiler.state.circular_buffers import NARROW_ROW
from recir.ir import Read


def record_states(program: Program, heuristics: Heuristics) -> Program:
    buffers = program.buffers
    writers = {statement.name: statement for statement in program.statements}
    backward = program.dependents(
        name for name, state in program.state_of.items() if buffers[state].reverse
    )
    temporaries = Temporaries(buffers)
    copies: dict[str, str] = {}
    statements: list[Statement] = []

    def must_leave(reader: Statement, state: str) -> bool:
        if (
            buffers[state].ring
            or buffers[state].filling
            or program.state_of.get(reader.name) == state
        ):
            return False
        if reader.name in backward and not buffers[state].reverse:
            return True
        size = count(reader.free)
        is_narrow = size <= NARROW_ROW and reader.work >= heuristics.expansion_cost * size
        if reader.points < buffers[state].numel * (1 if is_narrow else heuristics.expansion_ratio):
            return False
        return not program.feeds(reader.name, state)

    for statement in program.statements:
        touched = dict.fromkeys(r.tensor for r in statement.reads if r.tensor in program.state_of)
        leaving = [name for name in touched if must_leave(statement, program.state_of[name])]
        for name in leaving:
            if name not in copies:
                update = writers[program.updates[program.state_of[name]]]
                copies[name] = temporaries.named(name, buffers[name].shape)
                at = update.target.subscripts
                statements.append(Statement(Read(copies[name], at), Read(name, at), update.origin))
        freed = statement.map_reads(partial(_moved, {name: copies[name] for name in leaving}))
        if freed.kind in REDUCTIONS and freed.name in program.state_of:
            # As the state's update, it would have to take one token at a time.
            result = temporaries.new(freed.name, freed.free)
            statements.append(replace(freed, target=result))
            freed = Statement(freed.target, result, freed.origin)
        statements.append(freed)
    return program.changed(statements, temporaries.made)


def _moved(copies: dict[str, str], read: Read) -> Read:
    return Read(copies.get(read.tensor, read.tensor), read.subscripts)
