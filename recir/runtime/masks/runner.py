"""Hands a layer's ragged sequences to the native driver or to NumPy, with a gate if one serves."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

from recir.ir import FAULT, Node
from recir.lazy import lazy
from recir.runtime.base import Adjoints, Arrays, Bound, Engine, Pullback, Tokens, Workspace
from recir.runtime.masks import gathering
from recir.runtime.masks.gating import gated
from recir.runtime.masks.ragged import Ragged

if TYPE_CHECKING:
    from recir.runtime.compiled import CompiledBound
    from recir.runtime.masks.native import Driver


class RaggedRunner:
    """Runs one layer's ragged sequences. `engine_for` puts another node on the same backend."""

    def __init__(self, bound: Bound, engine_for: Callable[[Node], Engine], native: bool) -> None:
        self._bound, self._engine_for, self._is_native = bound, engine_for, native
        self.engine: Engine = bound.engine

    def run(self, block: np.ndarray, ragged: Ragged, outs: Arrays, workspace: Workspace) -> None:
        """Advances `block` and fills `outs`, which are `[N, width]` and 0 in rows not taken."""
        bound = self._bound
        if ragged.reset is not None and (not self._is_native or self._driver.prefers_gate(ragged)):
            flagged, ending = ragged.for_gated_node()
            with self._gated.engine.holding(self.engine, block) as held:
                self._gated.run(held, flagged, outs, workspace)
            self._restart(block, ending)
            return
        if ragged.is_plain:
            made = {name: ragged.by_stream(out) for name, out in outs.items()}
            bound.compute(block, ragged.tokens(), made, workspace)
        elif self._is_native:
            self._driver.run(block, ragged, outs, workspace)
        else:
            gathering.run(bound, block, ragged, outs, workspace)
        for out in outs.values():
            ragged.clear_padding(out)

    def _restart(self, block: np.ndarray, streams: np.ndarray) -> None:
        """A stream whose guard has failed stays as it is, so that the caller sees the fault."""
        if self.engine.node.guards:
            streams = streams[block[streams, self.engine.column_of(FAULT)] == 0]
        self._bound.restart(block, streams)

    def vjp(
        self,
        block: np.ndarray,
        ragged: Ragged,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> Pullback:
        """Advances `block` and returns a pullback. Rows and their gradients are `[N, width]`."""
        bound = self._bound
        if ragged.reset is None:
            return gathering.vjp(bound, block, ragged, out, wanted, through_init)
        flagged, ending = ragged.for_gated_node()
        with self._gated.engine.holding(self.engine, block) as held:
            earlier = self._gated.vjp(held, flagged, out, wanted, through_init)
        if not len(ending):
            return earlier

        # The final state of these streams is that of a run of no tokens from the `init` bodies.
        self._restart(block, ending)
        count = len(ending)
        *rows, no_rows = (np.empty((count, 0, x.shape[1]), x.dtype) for x in (*ragged.rows, out))
        last = bound.vjp(block[ending], Tokens(rows, [0] * count), no_rows, wanted, True)

        def pullback(dy: np.ndarray, dstate: Arrays) -> Adjoints:
            cut_off = {name: value.copy() for name, value in dstate.items()}
            for value in cut_off.values():
                value[ending] = 0
            found = earlier(dy, cut_off)
            found.add_weights(last(no_rows, {name: x[ending] for name, x in dstate.items()}))
            return found

        return pullback

    def warm(self, streams: int, threads: int) -> None:
        """Compiles all that `run` can need for up to so many streams and threads, but a trace."""
        if self._is_native:
            self._driver.warm(streams, threads)
            if self._driver.may_gate:
                self._gated._driver.warm(streams, threads)

    @lazy
    def _driver(self) -> Driver:
        from recir.runtime.masks.native import Driver  # the reference backend needs no compiler

        return Driver(cast("CompiledBound", self._bound))

    @lazy
    def _gated(self) -> RaggedRunner:
        """The runner of the gated node, which has its own packed weights and state layout."""
        engine = self._engine_for(gated(self.engine.node))
        return RaggedRunner(self._bound.rebound(engine), self._engine_for, self._is_native)
