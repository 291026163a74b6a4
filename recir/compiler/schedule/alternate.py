"""Walks large tensors backwards on every other token.

A cache that is a little too small keeps nothing of a tensor that is always walked the same way.
Turning round starts with what was touched last. Only loops with independent iterations turn.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.analysis.footprint import resident
from recir.compiler.plan import Loop, Nests, Order, Path, Plan, map_loops, taken_by
from recir.compiler.program import Tokens


def alternate(plan: Plan) -> Nests:
    """Marks the loops that turn. In a kernel for a sequence, they are inside that over tokens."""
    program, machine = plan.program, plan.choices.machine
    sizes = resident(program, program.statements, {})
    floats = sum(n * program.buffers[read.tensor].element.bytes for read, n in sizes.items()) // 4
    most = machine.heuristics.alternate_caches * machine.third_level
    if sum(sizes.values()) <= machine.first_level or floats > most:
        return plan.nests

    def change(loop: Loop, path: Path) -> Loop:
        per_token = program.tokens is None or any(isinstance(o.along, Tokens) for o in path)
        if not (per_token and loop.is_independent) or loop.is_dynamic or loop.merged:
            return loop
        walked = resident(program, loop.statements, taken_by((*path, loop)))
        moving = sum(size for access, size in walked.items() if loop.along in access.free)
        turns = moving >= machine.heuristics.alternate_trip and not loop.is_unrolled
        return replace(loop, order=Order.ALTERNATING) if turns else loop

    return map_loops(plan.nests, change)
