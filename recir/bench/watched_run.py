"""A run in pieces, between which it shows progress and looks for NaN and infinity."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from recir.api import arguments
from recir.api.state import State
from recir.bench.non_finite import NonFinite, locate, spoiled_streams
from recir.bench.progress import progress_bar
from recir.bench.workload import Workload
from recir.errors import LimitError

MAX_TRACE_ELEMENTS = 2**30
_ELEMENTS_A_PIECE = 2**27  # touched by its tokens; some tens of milliseconds
_FEWEST_TOKENS = 64  # so that looking at the state stays a small part of the work
_MOST_TOKENS = {"numba": 2**16, "reference": _FEWEST_TOKENS}


class WatchedRun:
    def __init__(
        self,
        workload: Workload,
        state: State,
        lengths: Sequence[int] | None,
        threads: int,
        traced: Sequence[str],
    ) -> None:
        self._workload, self._state, self._threads = workload, state, threads
        streams = [rows if rows.ndim == 3 else rows[None] for rows in workload.inputs]
        self._lengths = np.array(arguments.tokens_of(streams, lengths, threads).lengths, np.int64)
        self._node = workload.layer.recurrence._ir
        leading = workload.inputs[0].shape[:-1]
        shapes = {name: (*leading, *self._node.tensors[name].shape) for name in traced}
        if (size := sum(map(math.prod, shapes.values()))) > MAX_TRACE_ELEMENTS:
            raise LimitError(
                f"the trace has {size} values, and the limit is {MAX_TRACE_ELEMENTS}; "
                "pick tensors with --trace-names, or fewer tokens with --tokens"
            )
        self.rows = workload.new_rows()
        self.trace = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        self.non_finite: NonFinite | None = None

    def finish(self, show_progress: bool | None) -> None:
        total, size = self._workload.tokens, self._piece_size()
        with progress_bar("running", total, show_progress if total > size else False) as advance:
            for start in range(0, total, size):
                stop = min(start + size, total)
                before = self._state.copy() if self.non_finite is None else None
                rows = self._piece(start, stop)
                if before is not None and spoiled_streams(before, self._state, rows).any():
                    self.non_finite = locate(self._workload, before, self._lengths, start, stop)
                advance(stop)

    def _piece_size(self) -> int:
        touched = sum(tensor.numel for tensor in self._node.tensors.values())
        tokens = _ELEMENTS_A_PIECE // (touched * (self._workload.batch or 1))
        most = _MOST_TOKENS[self._workload.layer.recurrence.backend]
        return max(_FEWEST_TOKENS, min(tokens, most))

    def _piece(self, start: int, stop: int) -> np.ndarray:
        layer, inputs = self._workload.layer, self._workload.between(start, stop).inputs
        lengths = np.clip(self._lengths - start, 0, stop - start)
        span = (*[slice(None)] * (self.rows.ndim - 2), slice(start, stop))
        rows = self.rows[span]
        if not self.trace:
            return layer.run(self._state, *inputs, out=rows, lengths=lengths, threads=self._threads)
        readout = self._node.readout.target.name
        names = dict.fromkeys([*self.trace, readout])
        values = layer.trace(self._state, *inputs, names=names, lengths=lengths)
        for name, whole in self.trace.items():
            whole[span] = values[name]
        rows[...] = values[readout].reshape(rows.shape)
        return rows
