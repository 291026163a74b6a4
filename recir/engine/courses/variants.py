"""A rewritten node on a layer's weights and states."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from recir.engine.base import Bound, Engine
from recir.formats.stored import as_stored


class Variant:
    """Its engine packs the weights anew, and may lay the state out in another way."""

    def __init__(self, original: Bound, engine: Engine) -> None:
        self._original, self._engine = original.engine, engine
        self.bound = rebound(original, engine)

    @contextmanager
    def holding(self, block: np.ndarray) -> Iterator[np.ndarray]:
        """The original's `block` as the variant's kernels want it."""
        if self._engine.state_format == self._original.state_format:
            yield block
            return
        held = self._engine.new_block(len(block))
        _move(self._original, block, self._engine, held)
        try:
            yield held
        finally:
            _move(self._engine, held, self._original, block)


def rebound(bound: Bound, engine: Engine) -> Bound:
    """The same weights on another engine."""
    stored = {weight.name: bound.stored(weight.name) for weight in engine.node.weights}
    if engine.dtype == np.float32:
        stored = {name: as_stored(tensor, name) for name, tensor in stored.items()}
    return engine.bind_stored(stored)


def _move(source: Engine, block: np.ndarray, target: Engine, into: np.ndarray) -> None:
    for tensor in source.node.states:
        target.write_state(into, tensor, source.read_state(block, tensor))
