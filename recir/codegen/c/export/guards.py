"""What makes an export's rows NaN: a failed guard, or an input that breaks a precondition."""

from __future__ import annotations

import math

from recir.codegen.c import spelling
from recir.codegen.c.text import remark
from recir.compiler.kernel.values import Constant
from recir.ir import Node
from recir.runtime.base import Ranges


def messages(node: Node, ranges: Ranges) -> list[str]:
    """One for each number of a fault, from 1. The preconditions follow the node's own guards."""
    found = [let.guard or "" for let in node.guards]
    for position, low, high, *_ in ranges:
        bounds = [f"at least {low:g}"] * (low > -math.inf)
        bounds += [f"at most {high:g}"] * (high < math.inf)
        found.append(f"the input {node.inputs[position].value!r} must be {' and '.join(bounds)}")
    return found


def listing(node: Node, ranges: Ranges) -> str:
    """The numbered messages, as lines of a comment."""
    return "".join(f"\n   {n}: {remark(text)}" for n, text in enumerate(messages(node, ranges), 1))


def broken_precondition(node: Node, ranges: Ranges, tokens: str) -> str:
    """A C expression for the number of the first precondition that `inputs` break, or 0."""
    choices = []
    for number, (position, low, high, *_) in enumerate(ranges, len(node.guards) + 1):
        bounds = ", ".join(spelling.number(Constant.of(bound)) for bound in (low, high))
        count = f"{tokens} * {node.inputs[position].numel}"
        choices.append(f"rc_any_outside(inputs[{position}], {count}, {bounds}) ? {number} : ")
    return "".join(choices) + "0"
