"""Decides where each state's new value goes, and orders the statements to suit.

An update overwrites the state if every other reader of the old value can run before it, and its
loops can run so that it reads each element of its own state before it writes it. Otherwise it fills
a second buffer, which is copied over the state when the old value is no longer needed.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.analysis import dependence, graph
from recir.compiler.buffers import Buffer
from recir.compiler.program import Kind, Program, Statement
from recir.ir import Index, Read
from recir.ir.text import spell

_MOST_SHIFTS = 3  # each keeps a loop of its own, however deep the nest


def place_states(program: Program, in_place: bool = True) -> Program:
    statements = list(program.statements)
    position = {statement.name: at for at, statement in enumerate(statements)}
    found = dependence.dependences(program, statements)
    needs = dependence.needs_of((d for d in found if d.carried_by is None), len(statements))
    # Also from the step before, in a scan. Few statements follow an update, so a search is short.
    followers = graph.reversed_edges(dependence.needs_of(found, len(statements)))
    buffers: list[Buffer] = []
    updates, notes = dict(program.updates), []
    still = (state for state in program.updates if program.buffers[state].ring is None)
    # A row write cannot go through a second buffer, so it chooses first, and then the largest.
    for state in sorted(
        still, key=lambda s: (not program.buffers[s].filling, -program.buffers[s].numel)
    ):
        new = program.buffers[program.updates[state]]
        at = position[new.name]
        update = statements[at]
        readers = graph.bits_of(position[reader.name] for reader in program.readers[state])
        others = readers & ~(1 << at)
        shifts, obstacle = needed_order(update, state)
        if not in_place and update.kind is not Kind.SCATTER:
            obstacle = "the schedule says so"
        if obstacle is None and graph.reachable(1 << at, followers) & others:
            obstacle = "another statement needs the old value after the new one"
        if obstacle is None:
            needs[at] |= others
            for reader in graph.members(others):
                followers[reader] |= 1 << at
            statements[at] = replace(update, shifts=tuple(shifts.items()))
            buffers.append(replace(new, home=state))
            notes.append(f"{state} is updated in place")
            continue
        updates[state] = f"{new.name}'"
        buffers.append(replace(new, name=updates[state], home=state))
        subscripts = update.target.subscripts
        lane = update.lane if new.minor is None else subscripts[new.minor].along
        target = Read(updates[state], subscripts)
        statements.append(Statement(target, update.target, update.origin, lane=lane))
        needs.append(readers | 1 << at)
        notes.append(f"{state} goes through a second buffer: {obstacle}")
    placed = program.changed((statements[at] for at in graph.ordered(needs)), buffers, notes)
    return replace(placed, updates=updates)


def needed_order(update: Statement, state: str) -> tuple[dict[Index, bool], str | None]:
    """Whether each index that the state moves along must descend, or why no order will do."""
    shifts: dict[Index, bool] = {}
    for read in (read for read in update.reads if read.tensor == state):
        for theirs, own in zip(read.subscripts, update.target.subscripts, strict=True):
            along, offset, _ = theirs
            if theirs != own and (
                along is None
                or along != own.along
                or shifts.setdefault(along, offset < 0) != (offset < 0)
                or len(shifts) > _MOST_SHIFTS
            ):
                return {}, f"its update reads {spell(read)}, which another point writes"
    return shifts, None
