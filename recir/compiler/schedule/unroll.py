"""Writes out tiny loops, so that range checks and index tests fold and values stay in registers."""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.plan import Item, Loop, Nests
from recir.compiler.program import Program, Statement

_BUDGET = 16  # operations and reads for each iteration that the schedule allows


def unroll(program: Program, nests: Nests, most: int) -> Nests:
    return tuple(_unrolled(program, item, most)[0] for item in nests)


def _unrolled(program: Program, item: Item, most: int) -> tuple[Item, float]:
    """The item and the length of its code, which is infinite if it still holds a loop."""
    if isinstance(item, Statement):
        return item, len(item.exprs)
    parts = [_unrolled(program, inner, most) for inner in item.body]
    length = item.trips * sum(size for _, size in parts)
    fixed = item.is_dynamic or bool(item.merged)
    allowed = 2 * most - 1 if _moves_masks(program, item) else most
    is_short = not item.blocks and item.trips <= allowed and length <= _BUDGET * allowed
    unrolled = (item.trips == 1 or is_short) and not fixed
    loop = replace(item, body=tuple(inner for inner, _ in parts), unrolled=unrolled)
    return loop, length if unrolled else float("inf")


def _moves_masks(program: Program, loop: Loop) -> bool:
    """Whether its trips differ in which elements of a read are in range, as a filter's taps do."""
    reads = (r for s in loop.body if isinstance(s, Statement) for r in s.reads)
    return any(loop.along in r.free and len(r.free) > 1 and not program.in_range(r) for r in reads)
