"""How some of a node's weights follow from a run on silence, which the node keeps as prose."""

from __future__ import annotations

from typing import NamedTuple

from recir.ir import Node

KEY = "_warm_up"  # [tokens, {state: tensor}]
PREFIX = "warm."  # before a tensor's name, it names the state that a run from that tensor reaches


class Start(NamedTuple):
    """The positions of a state, of the weight that the run starts from, and of its result."""

    state: int
    cold: int
    warm: int


class WarmUp(NamedTuple):
    tokens: int
    starts: list[Start]


def stated_in(node: Node) -> WarmUp | None:
    """The node's warm-up, if it states one. Like any prose, a key that does not fit is ignored."""
    match node.prose.get(KEY):
        case [int(tokens), dict(tensors)] if 0 < tokens < 2**31:
            starts = [
                Start(number, cold, warm)
                for number, state in enumerate(node.states)
                for cold, first in enumerate(node.weights)
                if first.tensor == tensors.get(state.name) and not state.is_integer
                for warm, last in enumerate(node.weights)
                if last.tensor == PREFIX + first.tensor and state.numel == first.numel == last.numel
            ]
            return WarmUp(tokens, starts) if starts else None
    return None
