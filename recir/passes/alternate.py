"""Walks large tensors backwards on every other token.

A cache that is a little too small keeps nothing of a tensor that is always walked the same way.
Turning round starts with what was touched last. Only loops with independent iterations turn.
"""

from __future__ import annotations

from dataclasses import replace

from recir.ir import Index
from recir.passes.nests import Loop, Nests
from recir.passes.program import STREAM, TIME, Program, Role, Statement, count

_PIECE = 2048  # elements that an iteration must walk forwards, for the prefetcher's sake


def alternate(program: Program, nests: Nests, timed: bool) -> Nests:
    """In a kernel that is `timed`, only loops inside the one over tokens can turn."""

    def visit(item: Loop | Statement, bound: frozenset[Index], per_token: bool) -> Loop | Statement:
        if isinstance(item, Statement):
            return item
        bound |= {item.along, *item.merged}
        inside = per_token or item.along.name == TIME
        body = tuple(visit(inner, bound, inside) for inner in item.body)
        independent = all(statement.over != item.along for statement in item.statements)
        plain = not (item.is_dynamic or item.shared or item.merged or item.unrolled)
        turns = per_token and independent and plain and _walked(program, item, bound) >= _PIECE
        return replace(item, body=body, alternates=turns)

    return tuple(visit(item, frozenset(), not timed) for item in nests)


def _walked(program: Program, loop: Loop, bound: frozenset[Index]) -> int:
    """The elements of states and weights that one iteration touches."""
    sizes: dict[str, int] = {}
    for statement in loop.statements:
        for read in statement.reads:
            buffer = program.buffers[program.buffers[read.tensor].storage]
            if buffer.role in (Role.STATE, Role.WEIGHT) and loop.along in read.free:
                inner = count(i for i in read.free - bound if i.name not in (TIME, STREAM))
                lanes = (
                    min(statement.lane.size, 64)
                    if statement.lane in bound & read.free and statement.lane
                    else 1
                )
                sizes[buffer.name] = inner * lanes
    return sum(sizes.values())
