"""Chooses how many tokens a kernel takes at once."""

from __future__ import annotations

from recir.compiler.analysis import dependence
from recir.compiler.analysis.footprint import has_large_weights
from recir.compiler.heuristics import Heuristics
from recir.compiler.plan import Plan
from recir.compiler.program import Program


def usual_block(plan: Plan) -> int:
    usual = plan.heuristics.large_block if has_large_weights(plan) else plan.heuristics.block
    return plan.choices.time_block or usual


def longest_block(plan: Plan) -> int:
    """The tokens that every history has room for, or fewer if a feedback then spans the block."""
    program = plan.program
    rings = {n: b.ring for n, b in program.buffers.items() if b.ring and b.ring.axis is not None}
    if plan.choices.time_block or not rings:
        return usual_block(plan)
    delays, least = _feedback(program), plan.heuristics.shortest_block
    slow = [n - n % least for state, n in delays.items() if state in rings and n >= least]
    return min([*slow, *(ring.ahead for ring in rings.values())])


def has_quick_feedback(program: Program, heuristics: Heuristics) -> bool:
    """Whether some state needs what it was only a few tokens ago."""
    return any(delay < heuristics.shortest_block for delay in _feedback(program).values())


def _feedback(program: Program) -> dict[str, int]:
    """For each state that feeds itself, the shortest delay with which it does."""
    delays: dict[str, int] = {}
    for reader in program.statements:
        for read in reader.reads:
            state = program.state_of.get(read.tensor)
            if state and program.feeds(reader.name, state):
                delay = dependence.delay(program, read) if program.buffers[state].ring else 1
                delays[state] = min(delay, delays.get(state, delay))
    return delays
