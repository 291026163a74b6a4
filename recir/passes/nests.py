"""Loop nests, and the plan of a kernel: all that the code generator is told."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from recir.ir import Index, Read
from recir.lazy import lazy
from recir.passes.choices import Blocks
from recir.passes.layout import Layout
from recir.passes.program import STREAM, TIME, Program, Statement


@dataclass(frozen=True, eq=False)
class Loop:
    along: Index
    body: tuple[Loop | Statement, ...]
    blocks: Blocks | None = None  # it steps by vectors
    merged: tuple[Index, ...] = ()  # further indices that it runs through, to bound the depth
    jam: int = 1  # iterations that run side by side
    reverse: bool = False
    unrolled: bool = False
    alternates: bool = False  # it runs backwards on every other token
    shared: bool = False  # each thread takes a part of it
    prefetches: tuple[tuple[Read, int], ...] = ()  # stretches of rows; see `prefetch`
    spreads: tuple[Read, ...] = ()  # scalars that each register loads; see `spread`

    @lazy
    def statements(self) -> list[Statement]:
        return [statement for statement, _ in walk(self.body)]

    @property
    def trips(self) -> int:
        return self.blocks.count if self.blocks else self.along.size

    @property
    def is_independent(self) -> bool:
        """Whether its iterations may run in any order."""
        ways = (statement.descends(self.along) for statement in self.statements)
        return self.along.name != TIME and all(way is None for way in ways)

    @property
    def is_dynamic(self) -> bool:
        """Whether a call decides how far it runs."""
        return self.along.name in (TIME, STREAM) and self.blocks is None


Nests = tuple[Loop | Statement, ...]


def walk(
    nests: Sequence[Loop | Statement], path: tuple[Loop, ...] = ()
) -> Iterator[tuple[Statement, tuple[Loop, ...]]]:
    """Each statement in order, with the loops around it."""
    for item in nests:
        if isinstance(item, Loop):
            yield from walk(item.body, (*path, item))
        else:
            yield item, path


def taken_by(path: Sequence[Loop]) -> dict[Index, int]:
    """How many values of its index each of these loops takes at a time."""
    widths = {loop.along: loop.blocks.width if loop.blocks else 1 for loop in path}
    return widths | {index: 1 for loop in path for index in loop.merged}


@dataclass(frozen=True)
class Plan:
    name: str
    program: Program
    nests: Nests
    layouts: Mapping[str, Layout]  # by storage
    scratch: Mapping[str, int]  # where each temporary starts
    scratch_size: int
    prepare: Program | None = None  # computes the weights that are not the node's own
    time: Index | None = None  # a block of tokens
    streams: Index | None = None  # a group of streams
    state_size: int = 0  # from one stream's state to the next
    mirrored: bool = False  # rows and states are transposed into scratch, streams along the lanes
    parts: int = 1  # the most threads that one stream can use
    private: frozenset[str] = frozenset()  # states that each of those threads updates a copy of
