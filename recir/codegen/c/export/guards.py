"""What makes an export's rows NaN: a failed guard, or an input that breaks a precondition."""

from __future__ import annotations

import math
from collections.abc import Iterator

from recir.codegen.c import spelling
from recir.codegen.c.text import comment
from recir.compiler.kernel.values import Constant
from recir.ir import Node
from recir.runtime.base import Ranges

_WORDS = {"lt": "at least", "gt": "at most"}


def messages(node: Node, ranges: Ranges) -> list[str]:
    """One for each number of a fault, from 1. The preconditions follow the node's own guards."""
    return [let.guard or "" for let in node.guards] + [
        f"the input {node.inputs[position].value!r} must be {_WORDS[relation]} {bound:g}"
        for position, relation, bound in _limits(ranges)
    ]


def listing(node: Node, ranges: Ranges) -> str:
    """The numbered messages, as lines of a comment."""
    return "".join(f"\n   {n}: {comment(text)}" for n, text in enumerate(messages(node, ranges), 1))


def broken_precondition(node: Node, ranges: Ranges, tokens: str) -> str:
    """A C expression for the number of the first precondition that `inputs` break, or 0."""
    choices = (
        f"rc_any_{relation}(inputs[{position}], {tokens} * {node.inputs[position].numel}, "
        f"{spelling.number(Constant.of(bound))}) ? {number} : "
        for number, (position, relation, bound) in enumerate(_limits(ranges), len(node.guards) + 1)
    )
    return "".join(choices) + "0"


def _limits(ranges: Ranges) -> Iterator[tuple[int, str, float]]:
    """An input's position, and a comparison that no element may meet. NaN meets none."""
    for position, low, high, *_ in ranges:
        if low > -math.inf:
            yield position, "lt", low
        if high < math.inf:
            yield position, "gt", high
