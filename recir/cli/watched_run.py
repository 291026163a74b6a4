"""A run in pieces, between which it shows progress and looks for NaN and infinity."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from recir.api.internal import node_of
from recir.api.state import State
from recir.cli.non_finite import NonFinite, locate, non_finite_streams
from recir.errors import LimitError
from recir.progress import progress_bar, status
from recir.tools.workload import Feed, Workload, rows_shape

MAX_TRACE_ELEMENTS = 2**30
_ELEMENTS_A_PIECE = 2**27  # touched by its tokens; some tens of milliseconds
_FEWEST_TOKENS = 64  # so that looking at the state stays a small part of the work
_MOST_TOKENS = {"numba": 2**16, "reference": _FEWEST_TOKENS}


class WatchedRun:
    def __init__(
        self,
        feed: Feed,
        state: State,
        lengths: np.ndarray,
        threads: int,
        traced: Sequence[str],
    ) -> None:
        self._feed, self._state, self._threads = feed, state, threads
        self._lengths = lengths
        self._node = node_of(feed.layer)
        leading = rows_shape(feed)[:-1]
        declared = {each.target.name: each.target.shape for each in self._node.assignments}
        shapes = {name: (*leading, *declared[name]) for name in traced}
        if (size := sum(map(math.prod, shapes.values()))) > MAX_TRACE_ELEMENTS:
            raise LimitError(
                f"the trace has {size} values, and the limit is {MAX_TRACE_ELEMENTS}; "
                "pick tensors with --trace-names, or fewer tokens with --tokens"
            )
        self.trace = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        self.non_finite: NonFinite | None = None

    def finish(self, sink: Callable[[int, np.ndarray], None]) -> None:
        """`sink` gets the first token and the rows of each piece."""
        total, size = self._feed.tokens, self._piece_size()
        if total:
            with status("Compiling the model"):  # the first piece waits for the kernel
                sink(0, self._watched(0, min(size, total)))
        with progress_bar("running", total, None if total > size else False) as advance:
            for start in range(size, total, size):
                stop = min(start + size, total)
                sink(start, self._watched(start, stop))
                advance(stop)

    def _watched(self, start: int, stop: int) -> np.ndarray:
        """The rows of these tokens. The first value that is not finite goes in `non_finite`."""
        before = self._state.copy() if self.non_finite is None else None
        piece = self._feed.between(start, stop)
        rows = self._piece(piece, start, stop)
        if before is not None and non_finite_streams(before, self._state, rows).any():
            self.non_finite = locate(piece, before, self._lengths - start, start)
        return rows

    def _piece_size(self) -> int:
        touched = sum(tensor.numel for tensor in self._node.tensors.values())
        tokens = _ELEMENTS_A_PIECE // (touched * (self._feed.batch or 1))
        most = _MOST_TOKENS[self._feed.layer.recurrence.backend]
        return max(_FEWEST_TOKENS, min(tokens, most))

    def _piece(self, piece: Workload, start: int, stop: int) -> np.ndarray:
        layer, inputs = piece.layer, piece.inputs
        lengths = np.clip(self._lengths - start, 0, stop - start)
        if not self.trace:
            return layer.run(self._state, *inputs, lengths=lengths, threads=self._threads)
        parts = [part.target for part in self._node.parts or (self._node.readout,)]
        names = dict.fromkeys([*self.trace, *(part.name for part in parts)])
        values = layer.trace(self._state, *inputs, names=names, lengths=lengths)
        leading = rows_shape(piece)[:-1]
        for name, whole in self.trace.items():
            whole[(*[slice(None)] * (len(leading) - 1), slice(start, stop))] = values[name]
        return np.concatenate([values[p.name].reshape(*leading, p.numel) for p in parts], axis=-1)
