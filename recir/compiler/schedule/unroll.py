"""Unrolls tiny loops, so that range checks and index tests fold and values stay in registers."""

from __future__ import annotations

from recir.compiler.choices import Choices
from recir.compiler.plan import Loop, Nests, Path, code_length, map_loops
from recir.compiler.program import Program, Statement
from recir.compiler.schedule.transformations import unrolled


def unroll(program: Program, nests: Nests, choices: Choices) -> Nests:
    def change(loop: Loop, _: Path) -> Loop:
        if loop.is_vector or loop.is_dynamic or loop.merged or not all(map(_is_flat, loop.body)):
            return loop
        allowed = 2 * choices.unroll - 1 if _moves_masks(program, loop) else choices.unroll
        is_short = loop.size * code_length(loop) <= choices.heuristics.unroll_length * allowed
        return unrolled(loop) if is_short and loop.size <= allowed else loop

    return map_loops(nests, change)


def _is_flat(item: Loop | Statement) -> bool:
    if isinstance(item, Statement):
        return True
    return item.is_unrolled and all(map(_is_flat, item.body))


def _moves_masks(program: Program, loop: Loop) -> bool:
    """Whether its trips differ in which elements of a read are in range, as a filter's taps do."""
    reads = (r for s in loop.body if isinstance(s, Statement) for r in s.reads)
    return any(loop.along in r.free and len(r.free) > 1 and not program.in_range(r) for r in reads)
