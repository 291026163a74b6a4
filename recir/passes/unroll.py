"""Writes out tiny loops, so that range checks and index tests fold and values stay in registers."""

from __future__ import annotations

from dataclasses import replace

from recir.ir import postorder
from recir.passes.nests import Loop, Nests
from recir.passes.program import Statement

_BUDGET = 16  # operations and reads for each iteration that the schedule allows


def unroll(nests: Nests, most: int) -> Nests:
    return tuple(_unrolled(item, most)[0] for item in nests)


def _unrolled(item: Loop | Statement, most: int) -> tuple[Loop | Statement, float]:
    """The item and the length of its code, which is infinite if it still holds a loop."""
    if isinstance(item, Statement):
        return item, sum(1 for _ in postorder(item.body))
    parts = [_unrolled(inner, most) for inner in item.body]
    length = item.trips * sum(size for _, size in parts)
    fixed = item.is_dynamic or item.shared or item.merged
    small = item.trips == 1 or (not item.blocks and item.trips <= most and length <= _BUDGET * most)
    unrolled = small and not fixed
    loop = replace(item, body=tuple(inner for inner, _ in parts), unrolled=unrolled)
    return loop, length if unrolled else float("inf")
