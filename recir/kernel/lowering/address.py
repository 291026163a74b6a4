"""Coordinates, and the addresses and range checks that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from recir.kernel.integers import Int, combination, every, inside
from recir.passes.layout import Layout


class Position(NamedTuple):
    """Where an index stands, or for a vector, where its first lane does."""

    at: Int
    lanes: int = 0  # 0 for a scalar
    valid: int = 1  # the lanes that are not padding

    def shifted(self, by: int) -> Position:
        return Position(self.at + by, self.lanes, self.valid) if by else self

    def is_within(self, size: int) -> bool:
        return self.at.least >= 0 and self.at.most + self.valid <= size


def address(layout: Layout, at: Sequence[Position], span: Int) -> Int:
    parts = []
    for dimension, (position, stride) in enumerate(zip(at, layout.strides, strict=True)):
        if dimension == 0 and layout.spanned:
            parts.append((position.at * span, stride))
        elif dimension == layout.blocked:
            parts.append((position.at // layout.block, layout.block_stride))
            parts.append((position.at % layout.block, stride))
        else:
            parts.append((position.at, stride))
    return combination(parts)


def is_outside(shape: Sequence[int], at: Sequence[Position]) -> bool:
    pairs = zip(at, shape, strict=True)
    return any(p.at.most + p.valid <= 0 or p.at.least >= size for p, size in pairs)


def in_range(shape: Sequence[int], at: Sequence[Position]) -> Int:
    """Whether the scalar coordinates are."""
    return every(inside(p.at, size) for p, size in zip(at, shape, strict=True) if not p.lanes)


def is_contiguous(layout: Layout, at: Sequence[Position]) -> bool:
    """Whether the lanes are neighbours in memory."""
    if [d for d, position in enumerate(at) if position.lanes] != [layout.minor]:
        return False
    if layout.blocked != layout.minor or layout.minor is None:
        return True
    lane = at[layout.minor]
    return (lane.at % layout.block).most + lane.lanes <= layout.block


def lane_stride(layout: Layout, at: Sequence[Position]) -> int | None:
    """The distance between the lanes, if they are all in range and evenly spaced."""
    lanes = [d for d, position in enumerate(at) if position.lanes]
    if layout.blocked in lanes or (layout.spanned and 0 in lanes):
        return None
    if not all(p.is_within(size) for p, size in zip(at, layout.shape, strict=True)):
        return None
    return sum(layout.strides[d] for d in lanes)


def lane_range(layout: Layout, lane: Position) -> tuple[Int, Int]:
    """The lanes that may be touched: padding is free to read and to write."""
    assert layout.minor is not None
    size = layout.shape[layout.minor]
    if lane.is_within(size) and lane.at.most + lane.lanes <= layout.extent:
        return Int(0), Int(lane.lanes)
    return -lane.at, size - lane.at
