"""Cuts a call's streams and tokens into kernel calls, and shares those among threads.

Tokens go in pieces. After each, every stream stands at the same token and Ctrl-C can stop the run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from recir.engine.base import Tokens, Workspace
from recir.engine.calls import SequenceCall
from recir.engine.interrupts import uninterrupted
from recir.engine.pool import in_parallel

# In the units of `Kernel.work`: at most a few tenths of a second, even without vectors.
_PIECE = 400_000_000
_WORTH_A_THREAD = 1_000_000
LEAST_GROUP = 3  # streams for which a batch kernel beats taking them one by one


@dataclass(frozen=True)
class Advance:
    """Moves `block` over `tokens`. `rows` are the arrays that `single` and `grouped` take."""

    single: SequenceCall
    grouped: SequenceCall | None
    arrays: dict[str, np.ndarray]
    block: np.ndarray
    tokens: Tokens
    workspace: Workspace

    def over(self, start: int, stop: int) -> None:
        lengths, work = self.tokens.lengths, self.single.kernel.work
        streams, stop = len(lengths), min(stop, max(lengths, default=0))
        threads = max(
            1, min(self.tokens.threads, work * streams * (stop - start) // _WORTH_A_THREAD)
        )
        piece = max(1, _PIECE * threads // (work * max(1, streams)))
        time = self.single.kernel.plan.time
        if time and piece > time.size:
            piece -= piece % time.size
        ragged = streams > 1 and min(lengths) < stop
        for first in range(start, stop, piece):
            with uninterrupted(threads > 1 or ragged):
                self._piece(slice(first, min(first + piece, stop)), threads)

    def _piece(self, tokens: slice, threads: int) -> None:
        streams, plan = len(self.block), self.single.kernel.plan
        uneven = streams % threads and streams < 4 * threads
        if uneven and min(threads, plan.parts) > 1 and not (self.grouped and streams >= threads):
            parts = min(threads, plan.parts)
            copies = [
                self.block.copy() if plan.private and part else self.block for part in range(parts)
            ]
            in_parallel(lambda part: self._part(tokens, part, parts, copies[part]), parts)
        else:
            count = min(threads, streams)
            ends = [streams * number // count for number in range(count + 1)]
            in_parallel(lambda n: self._streams(slice(ends[n], ends[n + 1]), tokens, n), count)

    def _part(self, tokens: slice, part: int, parts: int, copy: np.ndarray) -> None:
        call = self.single
        scratch = self.workspace.piece(part, call.kernel.plan.scratch_size)
        blocks = [copy if name in call.kernel.plan.private else self.block for name in call.states]
        for streams, span in self._runs(slice(0, len(self.block)), tokens):
            call(
                self._rows(call),
                [block[streams] for block in blocks],
                scratch,
                streams,
                span,
                part,
                parts,
            )

    def _streams(self, streams: slice, tokens: slice, thread: int) -> None:
        lengths = self.tokens.lengths
        if self.grouped is None or min(lengths[streams]) >= tokens.stop:
            self._call(self.grouped or self.single, streams, tokens, thread)
            return
        size = self.grouped.kernel.plan.streams
        assert size is not None
        for first in range(streams.start, streams.stop, size.size):
            group = slice(first, min(first + size.size, streams.stop))
            common = max(tokens.start, min(tokens.stop, *lengths[group]))
            self._call(self.grouped, group, slice(tokens.start, common), thread)
            self._call(self.single, group, slice(common, tokens.stop), thread)

    def _call(self, call: SequenceCall, streams: slice, tokens: slice, thread: int) -> None:
        scratch, rows = (
            self.workspace.piece(thread, call.kernel.plan.scratch_size),
            self._rows(call),
        )
        for some, span in self._runs(streams, tokens):
            call(rows, [self.block[some]] * len(call.states), scratch, some, span)

    def _rows(self, call: SequenceCall) -> Sequence[np.ndarray]:
        return [self.arrays[buffer.source or buffer.name] for buffer in call.rows]

    def _runs(self, streams: slice, tokens: slice) -> Iterator[tuple[slice, slice]]:
        """Neighbouring streams that stop at the same token, and the tokens that they have."""
        lengths, first = self.tokens.lengths[streams], streams.start
        if min(lengths) >= tokens.stop > tokens.start:
            yield streams, tokens
            return
        for stop, alike in itertools.groupby(min(length, tokens.stop) for length in lengths):
            count = sum(1 for _ in alike)
            if stop > tokens.start:
                yield slice(first, first + count), slice(tokens.start, stop)
            first += count
