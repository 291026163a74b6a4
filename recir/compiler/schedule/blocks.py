"""How many tokens a kernel takes at once."""

from __future__ import annotations

from recir.compiler.analysis import dependence
from recir.compiler.analysis.footprint import weight_floats
from recir.compiler.plan import Plan
from recir.compiler.program import Program

_USUAL = 32
_WITH_LARGE_WEIGHTS = 96  # each pass over weights that no cache holds has to serve many
_SHORTEST_DELAY = 16  # for which a block that short is better than a loop that waits for itself


def has_large_weights(plan: Plan) -> bool:
    return weight_floats(plan.program) > plan.choices.machine.second_level


def usual_block(plan: Plan) -> int:
    return plan.choices.time_block or (_WITH_LARGE_WEIGHTS if has_large_weights(plan) else _USUAL)


def longest_block(plan: Plan) -> int:
    """No more than every history has room for. Feedback that is slower than a block is free."""
    program = plan.program
    rings = {n: b.ring for n, b in program.buffers.items() if b.ring and b.ring.axis is not None}
    if plan.choices.time_block or not rings:
        return usual_block(plan)
    delays = _feedback(program)
    slow = [
        n - n % _SHORTEST_DELAY for s, n in delays.items() if s in rings and n >= _SHORTEST_DELAY
    ]
    return min([*slow, *(ring.ahead for ring in rings.values())])


def has_quick_feedback(program: Program) -> bool:
    """Whether some state needs what it was only a few tokens ago."""
    return any(delay < _SHORTEST_DELAY for delay in _feedback(program).values())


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
