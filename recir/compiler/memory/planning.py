"""Places the temporaries in one scratch area. Those whose lifetimes do not overlap share memory."""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import Role
from recir.compiler.machine import LINE, whole_lines
from recir.compiler.plan import Plan, walk
from recir.errors import LimitError

MAX_SCRATCH = 2**30  # elements

# The first line is not given out: a step keeps its direction there, see `Order.ALTERNATING`.
_FIRST = LINE


def place_scratch(plan: Plan) -> Plan:
    lifetimes = _lifetimes(plan)
    own = {name: lifetimes.pop(name) for name in sorted(plan.private)}
    (common, size), (private, private_size) = _placed(plan, lifetimes), _placed(plan, own)
    return replace(plan, scratch=common | private, scratch_size=size, private_size=private_size)


def _placed(plan: Plan, lifetimes: dict[str, tuple[int, int]]) -> tuple[dict[str, int], int]:
    starts: dict[str, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last use
    total = _FIRST
    for name, (born, dies) in sorted(lifetimes.items(), key=lambda item: item[1][0]):
        live = sorted(span for span in live if span[2] >= born)
        start, size = _FIRST, whole_lines(plan.layouts[name].size)
        for taken, end, _ in live:
            if start + size <= taken:
                break
            start = end
        starts[name] = start
        live.append((start, start + size, dies))
        total = max(total, start + size)
    return starts, total


def within_limit(plan: Plan) -> Plan:
    if plan.scratch_size > MAX_SCRATCH:
        raise LimitError(
            f"the {plan.name} kernel needs {plan.scratch_size} elements for its lets and partial "
            f"sums; the limit is {MAX_SCRATCH}"
        )
    return plan


def _lifetimes(plan: Plan) -> dict[str, tuple[int, int]]:
    """The first and the last nest that use each temporary."""
    buffers, spans = plan.program.buffers, dict[str, tuple[int, int]]()
    for position, nest in enumerate(plan.nests):
        for name in (buffers[a.tensor].storage for s, _ in walk([nest]) for a in s.accesses):
            if buffers[name].role is Role.TEMP:
                spans[name] = (spans.get(name, (position,))[0], position)
            elif plan.spec.stream_lanes and buffers[name].role is not Role.WEIGHT:
                spans[name] = (0, len(plan.nests))
    return spans
