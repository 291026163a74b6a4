"""Cuts a state into the parts that its update joins, and finds those that are histories.

A history is a part whose new value is its old one moved along an axis, but for the few rows that
come in. Whatever the spelling, the analysis is the same: hold the update's indices to a range in
which its tests on them are decided, look through the lets that only move data, and see what's left.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from recir.compiler.analysis.joins import Joins, TooManyParts
from recir.compiler.analysis.ranges import Ranges, bounds, narrowing, within
from recir.compiler.buffers import Box, Buffer, Ring, Role
from recir.compiler.editor import Editor
from recir.compiler.heuristics import Heuristics
from recir.compiler.program import ZERO, Kind, Program, Statement, substitute
from recir.compiler.schedule.blocks import has_quick_feedback
from recir.compiler.simplify.dead import drop_dead
from recir.compiler.state.circular_buffers import Shift, ring_for, ring_views, undoubled, view_lets
from recir.ir import Expr, Index, Read, Subscript

Spans = tuple[tuple[int, int], ...]  # a range of each dimension


@dataclass(frozen=True)
class _Piece:
    spans: Spans
    shift: Shift | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.spans)


class _Straddles(Exception):
    """A read reaches into several pieces, so the state has to stay whole."""


def cut_states(program: Program, tokens: int, heuristics: Heuristics) -> Program:
    """Cuts each state that gains by it. `tokens` is the block that a run would like to take."""
    cut = _cut_all(program, tokens, heuristics)
    # Tiny states that a loop waits for anyway are better kept whole, in registers or in lanes.
    is_tiny = (
        sum(program.buffers[state].numel for state in program.updates) <= heuristics.tiny_states
    )
    return program if is_tiny and has_quick_feedback(cut, heuristics) else cut


def _cut_all(program: Program, tokens: int, heuristics: Heuristics) -> Program:
    editor = Editor(program)
    for state in program.updates:
        update = editor.writers[editor.updates[state]]
        if update.kind is Kind.ASSIGN:
            with editor.attempt(TooManyParts, _Straddles):
                _cut(editor, state, update, tokens, heuristics)
    cut = editor.finished()
    return undoubled(replace(drop_dead(cut), notes=cut.notes), heuristics)


def _cut(
    editor: Editor, state: str, update: Statement, tokens: int, heuristics: Heuristics
) -> None:
    whole, joins = editor.buffers[state], Joins(editor)
    pieces = _pieces(joins, state, update)
    rings = [
        piece.shift and ring_for(piece.shape, piece.shift, tokens, heuristics) for piece in pieces
    ]
    if not any(rings) and (
        len(pieces) < 2 or whole.numel < heuristics.partition_size * len(pieces)
    ):
        return
    names = [f"{state}.{n}" for n in range(len(pieces))] if len(pieces) > 1 else [state]
    buffers: list[Buffer] = []
    parts: list[tuple[_Piece, str, str]] = []  # each with its buffers before and after the token
    statements: list[Statement] = []
    editor.note(*[f"{state} is held as {len(pieces)} pieces"] * (len(pieces) > 1))
    for name, piece, ring in zip(names, pieces, rings, strict=True):
        box = Box(state, whole.shape, tuple(start for start, _ in piece.spans))
        held = Buffer(name, piece.shape, Role.STATE, box=box)
        made = ring_views(held, ring) if ring else [held, Buffer(f"{name}'", held.shape, Role.TEMP)]
        statements.append(_part(joins, update, _computed(piece, ring), made[-1].name))
        buffers += made
        parts.append((piece, name, made[1].name))
        editor.note(*[f"{name} is a history: its origin moves, and its rows stay"] * bool(ring))
    editor.remove_update(state)
    editor.declare(*buffers)
    for name, statement in zip(names, statements, strict=True):
        editor.add_update(name, statement.name)
    editor.substitute(update, *statements)
    if len(pieces) > 1:
        _read_by_piece(editor, whole, update.name, parts)
    for name in (name for name, ring in zip(names, rings, strict=True) if ring):
        view_lets(editor, name)


def _pieces(joins: Joins, state: str, update: Statement) -> list[_Piece]:
    indices = [subscript.along for subscript in update.target.subscripts]
    shape = joins.program.buffers[state].shape
    histories: list[_Piece] = []
    others: list[Spans] = []
    for ranges, leaf in joins.parts(update.body, {}):
        spans = tuple(ranges.get(i, (0, i.size)) if i else (0, 1) for i in indices)
        others.append(spans)
        history = _history(update.target, leaf, state, shape, spans)
        if history and histories and (longer := _continued(histories[-1], history)):
            history = longer
            histories.pop()
        if history and not any(_meet(history.spans, other.spans) for other in histories):
            histories.append(history)
    for history in histories:
        others = [rest for spans in others for rest in _without(spans, history.spans)]
    return sorted([*histories, *map(_Piece, others)], key=lambda piece: piece.spans)


def _history(
    target: Read, leaf: Expr, state: str, shape: tuple[int, ...], spans: Spans
) -> _Piece | None:
    """The history of `spans` and the rows that come in, if `leaf` is the state, shifted."""
    if not isinstance(leaf, Read) or leaf.tensor != state:
        return None
    pairs = zip(leaf.subscripts, target.subscripts, spans, strict=True)
    offsets = [_offset(theirs, mine, span) for theirs, mine, span in pairs]
    moved = [(axis, by) for axis, by in enumerate(offsets) if by != 0]
    if len(moved) != 1 or moved[0][1] is None:
        return None
    axis, by = moved[0][0], moved[0][1]
    start, stop = spans[axis]
    start, stop = max(start, -by), min(stop, shape[axis] - by)
    if stop - start < abs(by):
        return None
    reach = (min(start, start + by), max(stop, stop + by))
    return _Piece((*spans[:axis], reach, *spans[axis + 1 :]), Shift(axis, abs(by), by < 0))


def _offset(theirs: Subscript, mine: Subscript, span: tuple[int, int]) -> int | None:
    """How far a read is from the element that is written, if that is the same all over `span`."""
    if theirs.is_constant and span[1] - span[0] == 1:
        return theirs.offset - span[0]
    return theirs.offset if mine.along and theirs.along == mine.along else None


def _continued(first: _Piece, second: _Piece) -> _Piece | None:
    """One history, if some other test only happened to cut it into these two."""
    if first.shift is None or first.shift != second.shift:
        return None
    axis, places, _ = first.shift
    (start, stop), (later, end) = sorted([first.spans[axis], second.spans[axis]])
    spans = [(*p.spans[:axis], (start, end), *p.spans[axis + 1 :]) for p in (first, second)]
    return _Piece(spans[0], first.shift) if stop - later == places and len({*spans}) == 1 else None


def _computed(piece: _Piece, ring: Ring | None) -> Spans:
    """The part of a piece that its update has to write."""
    if ring is None or piece.shift is None:
        return piece.spans
    axis, (start, stop) = piece.shift.axis, piece.spans[piece.shift.axis]
    rows = (start, start + ring.places) if ring.newest_first else (stop - ring.places, stop)
    return (*piece.spans[:axis], rows, *piece.spans[axis + 1 :])


def _part(joins: Joins, update: Statement, spans: Spans, name: str) -> Statement:
    indices = [subscript.along for subscript in update.target.subscripts]
    ranges = {index: span for index, span in zip(indices, spans, strict=True) if index}
    values = _apart(narrowing(ranges))
    at = tuple(Subscript(values[index].along if index else None) for index in indices)
    return Statement(
        Read(name, at), substitute(joins.seen(update.body, ranges), values), update.origin
    )


def _apart(values: dict[Index, Subscript]) -> dict[Index, Subscript]:
    """Two indices that were narrowed before may have come to have one name."""
    taken: set[Index] = set()
    for index, (along, offset, _) in values.items():
        while along in taken and along is not None:
            along = Index(f"{along.name}'", along.size)
        taken.update([along] if along else [])
        values[index] = Subscript(along, offset)
    return values


def _read_by_piece(
    editor: Editor, whole: Buffer, after: str, parts: list[tuple[_Piece, str, str]]
) -> None:
    def retargeted(read: Read, ranges: Ranges) -> Expr:
        if read.tensor not in (whole.name, after):
            return read
        reach = (bounds(subscript, ranges) for subscript in read.subscripts)
        spans = tuple(
            (max(0, a), min(n, b + 1)) for (a, b), n in zip(reach, whole.shape, strict=True)
        )
        met = [part for part in parts if _meet(spans, part[0].spans)]
        if len(met) > 1:
            raise _Straddles
        if not met:
            return ZERO
        piece, old, new = met[0]
        pairs = zip(read.subscripts, piece.spans, strict=True)
        at = tuple(subscript.plus(-start) for subscript, (start, _) in pairs)
        return Read(old if read.tensor == whole.name else new, at)

    readers = editor.readers(whole.name, after)
    for reader, body in [(reader, within(reader.body, {}, retargeted)) for reader in readers]:
        if reader.name in editor.writers:
            editor.substitute(reader, replace(reader, body=body))


def _meet(first: Spans, second: Spans) -> bool:
    return all(min(a[1], b[1]) > max(a[0], b[0]) for a, b in zip(first, second, strict=True))


def _without(spans: Spans, hole: Spans) -> Iterator[Spans]:
    if not _meet(spans, hole):
        yield spans
        return
    for axis, ((start, stop), (low, high)) in enumerate(zip(spans, hole, strict=True)):
        for side in (start, low), (high, stop):
            if side[0] < side[1]:
                yield (*spans[:axis], side, *spans[axis + 1 :])
        spans = (*spans[:axis], (max(start, low), min(stop, high)), *spans[axis + 1 :])
