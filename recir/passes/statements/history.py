"""Holds a history in a ring, so that a token writes only the rows that come in.

The state before the token, the state after it, and any let that joins the old rows to the new are
then views of the same memory.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from recir.ir import Expr, Read, Subscript
from recir.passes.analysis.joins import Joins
from recir.passes.analysis.ranges import index_test, narrowing
from recir.passes.buffers import Buffer, Ring, Role
from recir.passes.program import Kind, Program, Statement, count, expanded, indices_in, substitute

NARROW_ROW = 4  # elements; such a history runs along its axis, and tokens can be its lanes

_LONG_BLOCK = 256  # tokens, where a token is so little work
_SHORTEST = 16  # tokens that a history must keep to be worth the room for a block
_FEW = 8  # rows
_SMALL_ROW = 32  # elements; the room for a block of such rows does not matter


class Shift(NamedTuple):
    axis: int
    places: int
    newest_first: bool


def ring_for(shape: tuple[int, ...], shift: Shift, tokens: int) -> Ring | None:
    """None if the rows are so few that moving them is as quick."""
    length, places = shape[shift.axis], shift.places
    incoming = math.prod(shape) // length * places
    if length < places * (2 if incoming <= _SMALL_ROW else _SHORTEST):
        return None
    ahead = max(tokens, _LONG_BLOCK) if incoming <= NARROW_ROW else tokens
    capacity = (-(-length // places) + ahead) * places
    return Ring(shift.axis - len(shape), length, places, capacity, ahead, shift.newest_first, True)


def ring_views(state: Buffer, ring: Ring) -> list[Buffer]:
    """The state, its value after the token, and the rows that come in."""
    return [
        replace(state, ring=ring, view=0),
        _view(state, ring, f"{state.name}'", ring.length, ring.places),
        _view(state, ring, f"{state.name}.new", ring.places, ring.length),
    ]


def view_lets(program: Program, state: str) -> Program:
    """Replaces each let that is a stretch of the state's rows and the new ones by a view."""
    for name in [reader.name for reader in program.readers[state]]:
        let = program.writers[name]
        if let.kind is Kind.ASSIGN and program.is_intermediate(name) and index_test(let.body):
            program = _viewed(program, let, program.buffers[state]) or program
    return program


def undoubled(program: Program, state: str) -> Program:
    """Keeps wide rows once if only a few are used, each of which can then find its own place."""
    buffer = program.buffers[state]
    ring, views = buffer.ring, [n for n, behind in program.state_of.items() if behind == state]
    assert ring is not None and ring.axis is not None
    users = {s for view in views for s in (*program.readers[view], program.writers[view])}
    accesses = (access for s in users for access in s.accesses if access.tensor in views)
    are_few = (not a.args and count(indices_in(a.subscripts[ring.axis])) <= _FEW for a in accesses)
    if buffer.numel // ring.length <= NARROW_ROW or not all(are_few):
        return program
    return program.changed(program.statements, [replace(buffer, ring=replace(ring, doubled=False))])


def _view(state: Buffer, ring: Ring, name: str, rows: int, oldest: int) -> Buffer:
    assert ring.axis is not None
    shape = list(state.shape)
    shape[ring.axis] = rows
    return Buffer(name, tuple(shape), Role.TEMP, home=state.name, view=oldest)


def _viewed(program: Program, let: Statement, state: Buffer) -> Program | None:
    ring, joins = state.ring, Joins(program)
    assert ring is not None and ring.axis is not None
    kept = [
        (ranges, leaf)
        for ranges, leaf in joins.parts(let.body, {})
        if isinstance(leaf, Read) and leaf.tensor == state.name and leaf.subscripts[ring.axis].along
    ]
    if len(kept) != 1:
        return None
    ranges, old = kept[0]
    index, by, _ = old.subscripts[ring.axis]
    assert index is not None
    # In the declared order: where the let's new rows lie, and which of those that come in they are.
    if ring.newest_first:
        oldest, span, first = ring.length - index.size - by, (0, -by), by + ring.places
        others = (-by, index.size)
    else:
        oldest, span, first = by, (ring.length - by, index.size), by - ring.length
        others = (0, span[0])
    view = _view(state, ring, f"{let.name}.view", index.size, oldest)
    at = list(old.subscripts)
    at[ring.axis] = Subscript(index)
    mapped = Read(view.name, tuple(at))
    viewing = program.changed(program.statements, [view])
    fits = oldest >= 0 and oldest + index.size <= ring.length + ring.places
    whole = viewing.is_plain(mapped) and mapped.free == {*let.free} and view.numel == let.points
    if not (fits and whole and dict(ranges) == {index: others}):
        return None
    values = narrowing({index: span})
    at[ring.axis] = values[index].plus(first)
    incoming = expanded(program.writers[program.updates[state.name]], Read(view.name, tuple(at)))
    if incoming is not substitute(joins.seen(let.body, {index: span}), values):
        return None

    def through_view(read: Read) -> Expr:
        if read.tensor != let.name:
            return read
        pairs = list(zip(let.target.subscripts, read.subscripts, strict=True))
        # A view lacks the let's dimensions of size 1, and with them their range tests.
        if not all(mine.along or mine == theirs for mine, theirs in pairs):
            return read
        return substitute(mapped, {mine.along: theirs for mine, theirs in pairs if mine.along})

    statements = (s if s.carried else s.map_reads(through_view) for s in program.statements)
    return viewing.changed(statements, notes=[f"{let.name} is a view of {state.name}"])
