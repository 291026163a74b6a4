"""A rewritten node on a layer's weights and states."""

from __future__ import annotations

from contextlib import AbstractContextManager

import numpy as np

from recir.runtime.base import Bound, Engine


class Variant:
    """Its engine packs the weights anew, and may lay the state out in another way."""

    def __init__(self, original: Bound, engine: Engine) -> None:
        self._original, self._engine = original.engine, engine
        self.bound = rebound(original, engine)

    def holding(self, block: np.ndarray) -> AbstractContextManager[np.ndarray]:
        """The original's `block` as the variant's kernels want it."""
        return self._engine.holding(self._original, block)


def rebound(bound: Bound, engine: Engine) -> Bound:
    """The same weights on another engine."""
    stored = {weight.name: bound.stored(weight.name) for weight in engine.node.weights}
    return engine.bind(stored)
