"""Checks a plan after each pass, and names the pass that left it wrong."""

from __future__ import annotations

import itertools

from recir.compiler.plan import Plan
from recir.compiler.verify import loops, memory, statements
from recir.errors import CompilerError


def verify(plan: Plan, after: str, before: Plan | None = None) -> None:
    """Raises if a pass left the plan wrong. What is as it was `before` is not checked again."""

    def changed(*fields: str) -> bool:
        return before is None or any(getattr(plan, f) != getattr(before, f) for f in fields)

    checks = [statements.faults(plan.program)] if changed("program") else []
    if plan.nests and changed("program", "nests"):
        checks += loops.nesting(plan), loops.coverage(plan), loops.order(plan)
    if plan.layouts and changed("layouts"):
        checks += memory.layouts(plan), memory.contraction(plan), memory.rings(plan)
        checks.append(memory.spills(plan))
    checks += [memory.overlaps(plan)] if plan.scratch else []
    checks += [loops.races(plan)] if plan.parts > 1 else []
    for fault in itertools.chain(*checks):
        raise CompilerError(f"after the pass '{after}': {fault}")
