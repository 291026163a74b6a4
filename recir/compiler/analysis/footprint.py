"""Counts the states and weights that a loop touches, to judge what stays in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from recir.compiler.buffers import Role
from recir.compiler.plan import Plan
from recir.compiler.program import Program, Statement, own
from recir.ir import Index, Read


def resident(
    program: Program, statements: Iterable[Statement], taken: Mapping[Index, int]
) -> dict[Read, int]:
    """The elements behind each read of a state or weight, when indices take only `taken` values."""
    sizes = {}
    for statement in statements:
        for read in statement.reads:
            buffer = program.buffers[program.buffers[read.tensor].storage]
            if buffer.role in (Role.STATE, Role.WEIGHT):
                size = math.prod(min(taken.get(i, i.size), i.size) for i in own(read.free))
                sizes[Read(buffer.name, read.subscripts)] = size
    return sizes


def weight_floats(program: Program) -> int:
    """The room that the weights take, in floats. One that is packed is read only in that form."""
    read = (program.buffers[name] for name, readers in program.readers.items() if readers)
    weights = (buffer for buffer in read if buffer.role is Role.WEIGHT)
    return sum(buffer.numel * buffer.element.bytes for buffer in weights) // 4


def has_large_weights(plan: Plan) -> bool:
    return weight_floats(plan.program) > plan.choices.machine.second_level
