"""Chooses the layout of each buffer that is ours, from the loops that use it.

Dimensions lie in the order of their loops, so that memory is walked from start to end, and the
lane dimension is cut into the blocks of its loop. A temporary keeps no dimension whose loop holds
both its writer and all of its readers.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from recir.ir import Read
from recir.passes.choices import Choices
from recir.passes.layout import Layout
from recir.passes.nests import Loop, Nests, walk
from recir.passes.program import (
    PARTIALS,
    TIME,
    Buffer,
    Kind,
    Program,
    Role,
    Statement,
    dimension_of,
)


@dataclass(frozen=True)
class _Use:
    access: Read
    statement: Statement
    path: tuple[Loop, ...]

    def depth(self, dimension: int) -> int:
        along = self.access.subscripts[dimension].along
        depths = (d for d, loop in enumerate(self.path) if along in (loop.along, *loop.merged))
        return next(depths, len(self.path))


def arrange(
    program: Program, nests: Nests, fixed: Mapping[str, Layout], choices: Choices
) -> dict[str, Layout]:
    """The layout of every buffer that the nests touch, by storage. Those in `fixed` are kept."""
    uses: dict[str, list[_Use]] = {}
    for statement, path in walk(nests):
        for access in (statement.target, *statement.reads):
            storage = program.buffers[access.tensor].storage
            uses.setdefault(storage, []).append(_Use(access, statement, path))
    return {
        name: fixed.get(name) or _layout(program.buffers[name], found, choices)
        for name, found in uses.items()
    }


def _contraction(buffer: Buffer, uses: list[_Use]) -> tuple[set[int], int | None, Loop | None]:
    """The dimensions that need no memory, the minor one, and its loop if it is one of them."""
    write, minor, lane_loop = uses[0], buffer.minor, None
    if buffer.role is not Role.TEMP:
        at = enumerate(write.access.subscripts)
        return {d for d, s in at if s.along and s.along.name == TIME}, minor, None
    transposed = any(use.statement.kind is Kind.TRANSPOSE for use in uses)
    gone = set()
    for depth, loop in enumerate(write.path):
        if any(use.path[depth : depth + 1] != (loop,) for use in uses):
            break
        dimension = dimension_of(write.access, loop.along)
        assert dimension is not None
        if loop.blocks and transposed and dimension != minor:
            continue
        gone.add(dimension)
        if loop.blocks:
            minor, lane_loop = dimension, loop
    return gone, None if minor in gone and not lane_loop else minor, lane_loop


def _layout(buffer: Buffer, uses: list[_Use], choices: Choices) -> Layout:
    shape = buffer.shape
    gone, minor, lane_loop = _contraction(buffer, uses)
    heaviest = max(uses, key=lambda use: use.statement.points)
    order = sorted(range(len(shape)), key=heaviest.depth)
    size = extent = 1
    pieces = 0
    if minor is not None:
        blocks = choices.blocks(shape[minor])
        size = extent = blocks.extent
        if uses[0].statement.kind is Kind.FOLD and buffer.role is Role.TEMP:
            size = extent = PARTIALS
        elif lane_loop:
            size = blocks.width
        elif blocks.count > 1 and all(_keeps_to_blocks(use, minor, shape[minor]) for use in uses):
            inner = order[order.index(minor) + 1 :]
            if any(shape[d] > 1 and d not in gone for d in inner):
                size, pieces = blocks.width, blocks.count
    blocked, block = (minor, size) if pieces or lane_loop else (None, 0)

    strides, block_stride = [0] * len(shape), 0
    for dimension in reversed(order):
        if dimension == minor:
            strides[dimension] = 1
            if pieces:
                block_stride, size = size, size * pieces
        elif dimension not in gone:
            strides[dimension], size = size, size * shape[dimension]
    return Layout(shape, tuple(strides), size, minor, extent, blocked, block, block_stride)


def _keeps_to_blocks(use: _Use, minor: int, size: int) -> bool:
    along, offset, _ = use.access.subscripts[minor]
    by_vectors = along is not None and along in (use.statement.lane, use.statement.across)
    return not by_vectors or (along is not None and along.size == size and not offset)
