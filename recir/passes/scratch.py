"""Places the temporaries in one scratch area. Those whose lifetimes do not overlap share memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from recir.passes.layout import Layout
from recir.passes.nests import Nests, walk
from recir.passes.program import Program, Role

LINE = 16  # floats in a cache line
# The first line is not given out: a step keeps its direction there, see `Loop.alternates`.
_FIRST = LINE


def whole_lines(size: int) -> int:
    return -(-size // LINE) * LINE


def place_scratch(
    program: Program, nests: Nests, layouts: Mapping[str, Layout], always: Collection[str] = ()
) -> tuple[dict[str, int], int]:
    """Each temporary's start, and the size of the area. Buffers in `always` live throughout."""
    lifetimes = dict.fromkeys(always, (0, len(nests)))
    for position, nest in enumerate(nests):
        for statement, _ in walk([nest]):
            for access in (statement.target, *statement.reads):
                buffer = program.buffers[access.tensor]
                if buffer.role is Role.TEMP and buffer.home is None:
                    lifetimes[buffer.name] = (lifetimes.get(buffer.name, (position,))[0], position)
    starts: dict[str, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last use
    total = _FIRST
    for name, (born, dies) in lifetimes.items():
        live = sorted(span for span in live if span[2] >= born)
        start, size = _FIRST, whole_lines(layouts[name].size)
        for taken, end, _ in live:
            if start + size <= taken:
                break
            start = end
        starts[name] = start
        live.append((start, start + size, dies))
        total = max(total, start + size)
    return starts, total
