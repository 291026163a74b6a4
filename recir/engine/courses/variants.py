"""A rewritten node on a layer's weights and states, by way of an engine of its own."""

from __future__ import annotations

import numpy as np

from recir.engine.base import Arrays, Bound, Engine, Pullback, Tokens, Workspace


def variant(bound: Bound, engine: Engine) -> Bound:
    twin = engine.bind_stored({w.name: bound.stored(w.name) for w in engine.node.weights})
    return twin if engine.state_format == bound.engine.state_format else _Converting(bound, twin)


class _Converting(Bound):
    def __init__(self, outer: Bound, inner: Bound) -> None:
        self.engine, self._outer, self._inner = inner.engine, outer.engine, inner

    def groups(self, streams: int) -> bool:
        return self._inner.groups(streams)

    def run(self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace) -> None:
        held = self._inwards(block)
        self._inner.run(held, tokens, out, workspace)
        _move(self.engine, held, self._outer, block)

    def trace(self, block: np.ndarray, tokens: Tokens, outs: Arrays, workspace: Workspace) -> None:
        held = self._inwards(block)
        self._inner.trace(held, tokens, outs, workspace)
        _move(self.engine, held, self._outer, block)

    def vjp(
        self,
        block: np.ndarray,
        tokens: Tokens,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> Pullback:
        held = self._inwards(block)
        pullback = self._inner.vjp(held, tokens, out, wanted, through_init)
        _move(self.engine, held, self._outer, block)
        return pullback

    def _inwards(self, block: np.ndarray) -> np.ndarray:
        held = self.engine.new_block(len(block))
        _move(self._outer, block, self.engine, held)
        return held


def _move(source: Engine, block: np.ndarray, target: Engine, into: np.ndarray) -> None:
    for tensor in source.node.states:
        target.write_state(into, tensor, source.read_state(block, tensor))
