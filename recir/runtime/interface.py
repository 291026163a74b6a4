"""Holds all that a caller needs to know of a kernel's plan."""

from __future__ import annotations

from typing import NamedTuple

from recir.compiler.buffers import Buffer, Role
from recir.compiler.kernel.signature import Signature
from recir.compiler.layout import Layout
from recir.compiler.memory.states import StateLayout
from recir.compiler.plan import Plan


class Interface(NamedTuple):
    signature: Signature
    weights: tuple[tuple[Buffer, Layout], ...]
    tokens: int  # in a block
    work: int  # roughly the scalar instructions for one token of one stream
    parts: int  # the most threads that it can use
    carried: StateLayout  # the states that it takes from the last token to the first

    @classmethod
    def of(cls, plan: Plan, signature: Signature) -> Interface:
        buffers, tokens = plan.program.buffers, plan.tokens.size if plan.tokens else 1
        held = ((buffers[name], layout) for name, layout in plan.layouts.items())
        work = sum(statement.work for statement in plan.program.statements)
        return cls(
            signature,
            tuple((buffer, layout) for buffer, layout in held if buffer.role is Role.WEIGHT),
            tokens,
            max(1, work // (tokens * signature.group)),
            plan.parts,
            StateLayout.of(plan, (name for name in plan.program.updates if buffers[name].reverse)),
        )
