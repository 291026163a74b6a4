"""Coordinates, and the addresses and range checks that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from recir.codegen.code import Block
from recir.passes.layout import Layout


@dataclass(frozen=True)
class Position:
    """Where an index stands: at `variable + offset`, or for a vector, from there on."""

    variable: str | None
    offset: int
    block: Block = field(compare=False)  # where it is known
    least: int = field(default=0, compare=False)  # the range of `variable`
    most: int = field(default=0, compare=False)
    step: int = field(default=1, compare=False)  # `variable` is a multiple of this
    lanes: int = 0  # 0 for a scalar
    valid: int = 1  # the lanes that are not padding

    def shifted(self, by: int) -> Position:
        return replace(self, offset=self.offset + by) if by else self

    @property
    def first(self) -> int:
        return self.least + self.offset

    @property
    def last(self) -> int:
        """The largest coordinate of the first lane."""
        return self.most + self.offset

    @property
    def text(self) -> str:
        return linear([(self.variable, 1)] if self.variable else [], self.offset)


def linear(terms: Sequence[tuple[str, int]], constant: int) -> str:
    parts = [text if factor == 1 else f"{text} * {factor}" for text, factor in terms if factor]
    if not parts:
        return str(constant)
    tail = f" {'-' if constant < 0 else '+'} {abs(constant)}" if constant else ""
    return " + ".join(parts) + tail


def address(layout: Layout, at: Sequence[Position]) -> str:
    terms: list[tuple[str, int]] = []
    constant = 0
    for dimension, (position, stride) in enumerate(zip(at, layout.strides, strict=True)):
        variable, block = position.variable, layout.block
        if dimension == 0 and layout.spanned:
            terms.append((f"{_atom(position)} * span", stride))
        elif dimension != layout.blocked:
            terms += [(variable, stride)] if variable else []
            constant += position.offset * stride
        elif variable is None or position.step % block == 0:
            terms += [(variable, layout.block_stride // block)] if variable else []
            piece, within = divmod(position.offset, block)
            constant += piece * layout.block_stride + within * stride
        else:
            terms.append((f"{_atom(position)} // {block}", layout.block_stride))
            terms.append((f"{_atom(position)} % {block}", stride))
    return linear(sorted(terms, key=lambda term: -term[1]), constant)


def is_outside(shape: Sequence[int], at: Sequence[Position]) -> bool:
    pairs = zip(at, shape, strict=True)
    return any(p.last + p.valid <= 0 or p.first >= size for p, size in pairs)


def guards(shape: Sequence[int], at: Sequence[Position]) -> list[str]:
    """The range checks of the scalar coordinates that cannot be decided now."""
    return [
        f"inside({position.text}, {size})"
        for position, size in zip(at, shape, strict=True)
        if not position.lanes and (position.first < 0 or position.last >= size)
    ]


def is_contiguous(layout: Layout, at: Sequence[Position]) -> bool:
    """Whether the lanes are neighbours in memory."""
    if [d for d, position in enumerate(at) if position.lanes] != [layout.minor]:
        return False
    if layout.blocked != layout.minor or layout.minor is None:
        return True
    lane = at[layout.minor]
    aligned = lane.variable is None or lane.step % layout.block == 0
    return aligned and lane.offset % layout.block + lane.lanes <= layout.block


def short_stride(layout: Layout, at: Sequence[Position]) -> int | None:
    """The distance between lanes that are all in range, if loading all between them is cheap."""
    lanes = [d for d, position in enumerate(at) if position.lanes]
    pairs = zip(at, layout.shape, strict=True)
    if len(lanes) > 1 or any(p.first < 0 or p.last + p.valid > size for p, size in pairs):
        return None
    stride = layout.strides[lanes[0]]
    return stride if lanes[0] != layout.blocked and 1 < stride <= 8 else None


def lane_range(layout: Layout, lane: Position) -> tuple[str, str] | None:
    """The lanes that may be touched, unless all may: padding is free to read and to write."""
    assert layout.minor is not None
    size = layout.shape[layout.minor]
    if (
        lane.first >= 0
        and lane.last + lane.valid <= size
        and lane.last + lane.lanes <= layout.extent
    ):
        return None
    minus = f" - {lane.variable}" if lane.variable else ""
    start = "0" if lane.first >= 0 else f"{-lane.offset}{minus}"
    return start, f"{size - lane.offset}{minus}"


def _atom(position: Position) -> str:
    return f"({position.text})" if position.variable and position.offset else position.text
