"""Holds a history in a ring, so that a token writes only the rows that come in.

The state before the token, the state after it, and any let that joins the old rows to the new are
then views of the same memory.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from recir.compiler.analysis.joins import Joins
from recir.compiler.analysis.ranges import index_test, narrowing
from recir.compiler.buffers import Buffer, Ring, Role
from recir.compiler.editor import Editor
from recir.compiler.heuristics import Heuristics
from recir.compiler.program import (
    Kind,
    Program,
    Statement,
    count,
    expanded,
    indices_in,
    is_plain,
    substitute,
)
from recir.ir import Expr, Read, Subscript

NARROW_ROW = 4  # elements; such a history runs along its axis, and tokens can be its lanes


class Shift(NamedTuple):
    axis: int
    places: int
    newest_first: bool


def ring_for(
    shape: tuple[int, ...], shift: Shift, tokens: int, heuristics: Heuristics
) -> Ring | None:
    """The ring for a history, or None if its rows are so few that moving them is as quick."""
    length, places = shape[shift.axis], shift.places
    incoming = math.prod(shape) // length * places
    if length < places * (2 if incoming <= heuristics.history_row else heuristics.history_tokens):
        return None
    ahead = max(tokens, heuristics.history_block) if incoming <= NARROW_ROW else tokens
    capacity = (-(-length // places) + ahead) * places
    return Ring(shift.axis - len(shape), length, places, capacity, ahead, shift.newest_first, True)


def ring_views(state: Buffer, ring: Ring) -> list[Buffer]:
    """The state, its value after the token, and the rows that come in."""
    return [
        replace(state, ring=ring, view=0),
        _view(state, ring, f"{state.name}'", ring.length, ring.places),
        _view(state, ring, f"{state.name}.new", ring.places, ring.length),
    ]


def view_lets(editor: Editor, state: str) -> None:
    """Replaces each let that is a stretch of the state's rows and the new ones by a view."""
    for name in [reader.name for reader in editor.readers(state)]:
        let = editor.writers.get(name)
        if (
            let
            and let.kind is Kind.ASSIGN
            and editor.is_intermediate(name)
            and index_test(let.body)
        ):
            _replace_by_view(editor, let, editor.buffers[state])


def undoubled(program: Program, heuristics: Heuristics) -> Program:
    """Keeps wide rows once if only a few are used, each of which can then find its own place."""
    rings = {name: buffer.ring for name, buffer in program.buffers.items() if buffer.ring}
    wide = {n for n, ring in rings.items() if program.buffers[n].numel // ring.length > NARROW_ROW}
    for access in (access for statement in program.statements for access in statement.accesses):
        if (state := program.state_of.get(access.tensor, "")) in wide:
            axis = rings[state].axis
            assert axis is not None
            if access.args or count(indices_in(access.subscripts[axis])) > heuristics.history_reads:
                wide.remove(state)
    single = (replace(program.buffers[n], ring=replace(rings[n], doubled=False)) for n in wide)
    return program.changed(program.statements, single)


def _view(state: Buffer, ring: Ring, name: str, rows: int, oldest: int) -> Buffer:
    assert ring.axis is not None
    shape = list(state.shape)
    shape[ring.axis] = rows
    return Buffer(name, tuple(shape), Role.TEMP, home=state.name, view=oldest)


def _replace_by_view(editor: Editor, let: Statement, state: Buffer) -> None:
    ring, joins = state.ring, Joins(editor)
    assert ring is not None and ring.axis is not None
    kept = [
        (ranges, leaf)
        for ranges, leaf in joins.parts(let.body, {})
        if isinstance(leaf, Read) and leaf.tensor == state.name and leaf.subscripts[ring.axis].along
    ]
    if len(kept) != 1:
        return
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
    fits = oldest >= 0 and oldest + index.size <= ring.length + ring.places
    whole = is_plain(mapped, view.shape) and mapped.free == {*let.free} and view.numel == let.points
    if not (fits and whole and dict(ranges) == {index: others}):
        return
    values = narrowing({index: span})
    at[ring.axis] = values[index].plus(first)
    incoming = expanded(editor.writers[editor.updates[state.name]], Read(view.name, tuple(at)))
    if incoming is not substitute(joins.seen(let.body, {index: span}), values):
        return

    def through_view(read: Read) -> Expr:
        if read.tensor != let.name:
            return read
        pairs = list(zip(let.target.subscripts, read.subscripts, strict=True))
        # A view lacks the let's dimensions of size 1, and with them their range tests.
        if not all(mine.along or mine == theirs for mine, theirs in pairs):
            return read
        return substitute(mapped, {mine.along: theirs for mine, theirs in pairs if mine.along})

    editor.declare(view)
    editor.note(f"{let.name} is a view of {state.name}")
    for reader in editor.readers(let.name):
        if not reader.carried:
            editor.substitute(reader, reader.map_reads(through_view))
