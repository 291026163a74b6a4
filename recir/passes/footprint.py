"""How much of the states and weights a loop touches, to judge what stays in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from recir.ir import Index, Read
from recir.passes.nests import Plan, taken_by, walk
from recir.passes.program import STREAM, TIME, Program, Role, Statement

FIRST_LEVEL = 8192  # elements that the first-level cache holds


def resident(
    program: Program, statements: Iterable[Statement], taken: Mapping[Index, int]
) -> dict[Read, int]:
    """The elements behind each read of a state or weight, when indices take only `taken` values."""
    sizes = {}
    for statement in statements:
        for read in statement.reads:
            buffer = program.buffers[program.buffers[read.tensor].storage]
            if buffer.role in (Role.STATE, Role.WEIGHT):
                own = (index for index in read.free if index.name not in (TIME, STREAM))
                size = math.prod(min(taken.get(index, index.size), index.size) for index in own)
                sizes[Read(buffer.name, read.subscripts)] = size
    return sizes


def overflows_by_weights(plan: Plan) -> bool:
    """Whether the main tile is mostly weights, and would fit the cache with half as many lanes."""
    _, path = max(walk(plan.nests), key=lambda placed: placed[0].work)
    depth = next(depth for depth, loop in enumerate(path) if loop.along == plan.time)
    if path[depth].jam > 1 or not any(loop.blocks for loop in path[:depth]):
        return False
    sizes = resident(plan.program, path[depth].statements, taken_by(path[:depth]))
    weights = sum(
        n for read, n in sizes.items() if plan.program.buffers[read.tensor].role is Role.WEIGHT
    )
    total = sum(sizes.values())
    return FIRST_LEVEL < total * 7 // 8 <= 2 * FIRST_LEVEL and 3 * weights > 2 * total
