"""Asks early for the rows of the next tile, where time runs inside other loops.

A tile reads a short stretch of each token's row, a pattern that hardware prefetchers miss. While it
works on a token, it asks for the stretch that follows in the same row.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from recir.ir import Index, Read, Subscript
from recir.passes.layout import Layout
from recir.passes.nests import Loop, Nests, taken_by
from recir.passes.program import STREAM, TIME, Program, Role, Statement
from recir.passes.scratch import LINE

_LONGEST = 512  # elements; the hardware follows a longer stretch by itself


def prefetch(program: Program, nests: Nests, layouts: Mapping[str, Layout]) -> Nests:
    def visit(item: Loop | Statement, path: tuple[Loop, ...]) -> Loop | Statement:
        if isinstance(item, Statement):
            return item
        if item.along.name != TIME:
            return replace(item, body=tuple(visit(inner, (*path, item)) for inner in item.body))
        stretches: dict[Read, int] = {}
        outer = taken_by(path)
        for statement in item.statements if item.jam == 1 else ():
            for access in (statement.target, *statement.reads):
                buffer = program.buffers[access.tensor]
                if buffer.role in (Role.INPUT, Role.OUTPUT) and program.is_plain(access):
                    stretches |= _stretch(access, layouts[buffer.name], outer)
        return replace(item, prefetches=tuple(stretches.items()))

    return tuple(visit(item, ()) for item in nests)


def _stretch(access: Read, layout: Layout, outer: Mapping[Index, int]) -> dict[Read, int]:
    """The first element that a token touches and how many follow, if that is worth asking for."""
    start, length, touched, tiled = [], 1, 1, False
    for subscript, stride in zip(access.subscripts, layout.strides, strict=True):
        index = subscript.along
        if index is not None and index.name not in (TIME, STREAM):
            taken = min(outer.get(index, index.size), index.size)
            length, touched = length + (taken - 1) * stride, touched * taken
            tiled |= taken < index.size
            subscript = subscript if index in outer else Subscript(None)
        elif index is not None and index.name == STREAM and index not in outer:
            return {}
        start.append(subscript)
    worthwhile = tiled and touched >= LINE // 2 and length <= min(2 * touched, _LONGEST)
    return {Read(access.tensor, tuple(start)): length} if worthwhile else {}
