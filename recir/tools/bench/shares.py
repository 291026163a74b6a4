"""Where a step's time goes, in the names that the user knows."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from recir.api.internal import node_of
from recir.api.layer import Layer

_MOST_REPEATS, _FEWEST_REPEATS = 200, 5


class Share(TypedDict):
    part: str
    share: float


def step_shares(layer: Layer, token: Sequence[np.ndarray], seconds: float) -> list[Share]:
    """Shares of a step's time: by loop nest, or by label and largest first if there are labels.

    Time cannot be told apart inside a nest, so the labels that share one make one part.
    """
    from recir.api.explain import nest_title
    from recir.api.profile import nest_shares
    from recir.compiler.plan import walk

    state = layer.init()
    layer.step(state, *token)
    began = time.perf_counter()
    layer.step(state, *token)
    affordable = int(seconds / max(time.perf_counter() - began, 1e-9))
    repeats = min(_MOST_REPEATS, max(_FEWEST_REPEATS, affordable))
    nests = nest_shares(layer, layer.init(), *token, repeats=repeats)
    node = node_of(layer)
    labels = {each.where: each.label for each in node.assignments if each.label}
    if not labels:
        return [Share(part=nest_title(nest), share=float(share)) for nest, share in nests]
    # A let needs no label where the op's own name is an identifier.
    labels = {let.where: let.target.name for let in node.lets} | labels
    totals: defaultdict[str, float] = defaultdict(float)
    for nest, share in nests:
        named = dict.fromkeys(filter(None, (labels.get(each.origin) for each, _ in walk([nest]))))
        totals[" + ".join(named) or "states and outputs"] += float(share)
    return [
        Share(part=part, share=totals[part]) for part in sorted(totals, key=lambda p: -totals[p])
    ]
