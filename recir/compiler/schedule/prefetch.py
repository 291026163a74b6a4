"""Asks early for what a processor's own prefetcher would fetch too late.

Where time runs inside other loops, a tile reads a short stretch of each token's row, a pattern that
hardware misses. While it works on a token, it asks for the stretch that follows in the same row.
A sum over weights that no cache holds asks for them some way ahead, across the ends of pages.
If tiles of tokens or streams share a panel of them, each asks for its share of the next panel.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from recir.compiler.analysis.footprint import weight_floats
from recir.compiler.buffers import Role, StoredType
from recir.compiler.machine import LINE
from recir.compiler.plan import Loop, NextPanel, Order, Path, Plan, Prefetch, map_loops, taken_by
from recir.compiler.program import Axis, Statement, Streams, Tokens, dimension_of
from recir.ir import Index, Read, Subscript


def prefetch(plan: Plan) -> Plan:
    is_large = weight_floats(plan.program) > plan.choices.machine.second_level

    def change(loop: Loop, path: Path) -> Loop:
        found = list(_of_weights(plan, loop, path)) if is_large else []
        if isinstance(loop.along, Tokens) and loop.step == 1 and not plan.spec.stream_lanes:
            found += _of_rows(plan, loop, path)
        return replace(loop, prefetches=tuple(dict.fromkeys(found)))

    return replace(plan, nests=map_loops(plan.nests, change))


def prefetch_next_rows(plan: Plan) -> Plan:
    """Prefetches the next token's rows, which hardware cannot guess where a list names them."""

    def change(loop: Loop, path: Path) -> Loop:
        found = loop.prefetches or tuple(dict.fromkeys(_of_next_rows(plan, (*path, loop))))
        return replace(loop, prefetches=found)

    return replace(plan, nests=map_loops(plan.nests, change))


def _of_next_rows(plan: Plan, path: Path) -> Iterator[Prefetch]:
    loop, outer = path[-1], {loop.along for loop in path}
    for access in (a for s in loop.statements if s.lane == loop.along for a in s.accesses):
        is_row = plan.program.buffers[access.tensor].role in (Role.INPUT, Role.OUTPUT)
        if is_row and plan.program.is_plain(access) and loop.along in access.free <= outer:
            token, *rest = access.subscripts
            yield Prefetch(Read(access.tensor, (token.plus(1), *rest)), Subscript(None), loop.step)


def _of_weights(plan: Plan, loop: Loop, path: Path) -> Iterator[Prefetch | NextPanel]:
    if loop.is_unrolled:
        return
    tiles = next((outer for outer in path if outer.jam > 1 and outer.is_dynamic), None)
    sums = (s for s in loop.body if isinstance(s, Statement) and s.over == loop.along)
    for statement, read in ((s, read) for s in sums for read in s.reads):
        buffer, dimension = plan.program.buffers[read.tensor], dimension_of(read, loop.along)
        if (
            buffer.role is not Role.WEIGHT
            or buffer.element is StoredType.SCALE
            or dimension is None
        ):
            continue
        layout, is_vector = plan.layouts[buffer.name], statement.lane in read.free
        is_large = layout.size > plan.choices.machine.first_level
        row = layout.strides[dimension]
        if not (
            is_vector and is_large and row <= plan.heuristics.prefetch_length and not read.args
        ):
            continue
        vectors = next(outer for outer in (*path, loop) if outer.along == statement.lane)
        panels = max(1, vectors.step // layout.block) if layout.block else 1
        if tiles is not None:
            if layout.block_stride == row * loop.size:
                back = panels * (vectors.order is Order.ALTERNATING)
                yield NextPanel(read, tiles.along, tiles.jam, vectors.along, back)
        elif panels == 1:  # hardware follows several at once better by itself
            # Asking for every line slows down what comes from the last cache.
            is_cached = weight_floats(plan.program) <= plan.choices.machine.third_level
            line = min(row, 4 * LINE // buffer.element.bytes)
            ahead = Subscript(None, plan.heuristics.prefetch_distance // buffer.element.bytes)
            yield Prefetch(read, ahead, line if is_cached else row)


def _of_rows(plan: Plan, loop: Loop, path: Path) -> Iterator[Prefetch]:
    program, outer = plan.program, taken_by(path)
    for access in (access for statement in loop.statements for access in statement.accesses):
        buffer = program.buffers[access.tensor]
        is_row = buffer.role in (Role.INPUT, Role.OUTPUT) and buffer.home is None
        if is_row and program.is_plain(access):
            yield from _stretch(plan, access, outer)


def _stretch(plan: Plan, access: Read, outer: Mapping[Index, int]) -> Iterator[Prefetch]:
    """Prefetches what follows the elements that a token touches, if that pays."""
    start, length, touched, tiled = [], 1, 1, False
    for subscript, stride in zip(
        access.subscripts, plan.layouts[access.tensor].strides, strict=True
    ):
        index = subscript.along
        if index is not None and not isinstance(index, Axis):
            taken = min(outer.get(index, index.size), index.size)
            length, touched = length + (taken - 1) * stride, touched * taken
            tiled |= taken < index.size
            subscript = subscript if index in outer else Subscript(None)
        elif isinstance(index, Streams) and index not in outer:
            return
        start.append(subscript)
    if (
        tiled
        and touched >= LINE // 2
        and length <= min(2 * touched, plan.heuristics.prefetch_length)
    ):
        yield Prefetch(Read(access.tensor, tuple(start)), Subscript(None, length), length)
