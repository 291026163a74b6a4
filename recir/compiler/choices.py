"""A schedule with its open fields filled in for one CPU, and the vector blocks that follow."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recir.compiler.heuristics import Heuristics
from recir.compiler.machine import Machine
from recir.compiler.program import PARTIALS


class Blocks(NamedTuple):
    """How an index is cut into vectors: of `width` lanes, but for a remainder in `last` lanes."""

    width: int
    last: int
    number: int
    extent: int  # the lanes of them all, padding included


@dataclass(frozen=True)
class Choices:
    """The fields of `Schedule`. Those that stay None are decided for each node by their pass."""

    machine: Machine = field(default_factory=Machine)  # with the schedule's vector width
    moving: bool = True  # whether states may be partitioned and held in rings
    narrows: bool = True  # whether the step may take fewer `registers`
    registers: int = 4
    unroll: int = 4
    fuse: bool = True
    inline: bool = True
    in_place: bool = True
    alternate: bool = True
    lane: str | None = None
    jam: int | None = None
    time_block: int | None = None
    tile_time: bool | None = None
    batch_lanes: bool | None = None

    @property
    def vector_width(self) -> int:
        return self.machine.vector_width

    @property
    def heuristics(self) -> Heuristics:
        return self.machine.heuristics

    def plain(self) -> Choices:
        """Turns off each transformation that the layout of the states does not depend on."""
        unused = dict.fromkeys(["fuse", "in_place", "alternate", "tile_time"], False)
        return replace(self, unroll=1, jam=1, **unused)  # type: ignore[arg-type]

    def blocks(self, size: int) -> Blocks:
        """Even blocks of about `registers` registers, so that no short tail runs on its own."""
        # Whole groups of PARTIALS lanes keep a fold's order apart from the width.
        group = self.vector_width if self.machine.short_vectors else PARTIALS
        wanted = max(self.registers * self.vector_width, group)
        if self._padded(size) <= wanted * 3 // 2:
            width = self._padded(size)
        else:
            groups = -(-size // group)
            pieces = -(-groups // (wanted // group))
            width = -(-groups // pieces) * group
        full, rest = divmod(size, width)
        last = self._padded(rest) if rest else 0
        return Blocks(width, last, full + bool(rest), full * width + last)

    def _padded(self, size: int) -> int:
        if size < self.vector_width:
            return 1 << (size - 1).bit_length()
        return -(-size // self.vector_width) * self.vector_width
