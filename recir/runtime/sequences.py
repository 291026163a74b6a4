"""Cuts a call's streams and tokens into kernel calls, and shares those among threads.

Tokens go in pieces. After each, Ctrl-C can stop the run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from recir.runtime.base import Arrays, Tokens, Workspace
from recir.runtime.calls import SequenceCall
from recir.runtime.interrupts import uninterrupted
from recir.runtime.kernels import Kernel
from recir.runtime.workers import in_parallel

# In the units of `Interface.work`.
_PIECE = 400_000_000  # a few tenths of a second at most, even without vectors
_WORTH_A_THREAD = 2_000_000


def piece_tokens(kernel: Kernel, streams: int, threads: int = 1) -> int:
    """The tokens for one call: whole blocks, since each call is a pass over the weights."""
    tokens = _PIECE * threads // (kernel.interface.work * max(1, streams))
    block = kernel.interface.tokens
    return max(block, tokens - tokens % block)


def is_worth_threads(kernel: Kernel, tokens: Tokens) -> bool:
    return kernel.interface.work * sum(tokens.lengths) >= 2 * _WORTH_A_THREAD


def threads_for(kernel: Kernel, streams: int, tokens: int, threads: int) -> int:
    """How many threads are worth a share of the streams, which have `tokens` tokens in all."""
    return max(1, min(threads, streams, kernel.interface.work * tokens // _WORTH_A_THREAD))


def best_for(kernel: Kernel, tokens: Tokens) -> Kernel:
    """The kernel, or its threaded form if the streams are too few to keep the threads busy."""
    streams, threads = len(tokens.lengths), tokens.threads
    is_uneven = streams % threads and streams < 4 * threads
    if not is_uneven or not is_worth_threads(kernel, tokens):
        return kernel
    threaded = kernel.threaded
    return (
        threaded if threaded and threaded.interface.parts >= min(threads, 2 * streams) else kernel
    )


class Advance:
    """Moves `block` over `tokens`. `arrays` has the rows, in and out, by name.

    Streams go to `grouped`, if there is one, for as long as a whole group of them has tokens.
    """

    def __init__(
        self,
        single: SequenceCall,
        grouped: SequenceCall | None,
        arrays: Arrays,
        block: np.ndarray,
        tokens: Tokens,
        workspace: Workspace,
    ) -> None:
        self._single, self._grouped, self._block = single, grouped, block
        self._lengths, self._threads, self._workspace = tokens.lengths, tokens.threads, workspace
        self._shortest, self._longest = (
            min(tokens.lengths, default=0),
            max(tokens.lengths, default=0),
        )
        self._rows = {
            call: [arrays[parameter.tensor] for parameter in call.rows]
            for call in (single, grouped)
            if call is not None
        }

    def over(self, start: int, stop: int) -> None:
        kernel, streams, stop = self._single.kernel, len(self._block), min(stop, self._longest)
        threads = threads_for(kernel, streams, streams * (stop - start), self._threads)
        if kernel.interface.parts > 1:
            threads = 1  # its pool does the sharing
        piece = piece_tokens(kernel, streams, threads)
        for first in range(start, stop, piece):
            tokens = slice(first, min(first + piece, stop))
            if threads == 1 and self._shortest >= tokens.stop:
                self._call(self._grouped or self._single, slice(0, streams), tokens, 0)
            else:
                with uninterrupted(threads > 1):
                    in_parallel(partial(self._share, tokens, threads), threads)

    def _share(self, tokens: slice, threads: int, thread: int) -> None:
        """One thread's share of the streams."""
        start, stop = (len(self._block) * number // threads for number in (thread, thread + 1))
        if self._grouped is None or self._shortest >= tokens.stop:
            self._ragged(self._grouped or self._single, slice(start, stop), tokens, thread)
            return
        size = self._grouped.kernel.signature.group
        for first in range(start, stop, size):
            group = slice(first, min(first + size, stop))
            common = max(tokens.start, min(tokens.stop, *self._lengths[group]))
            self._ragged(self._grouped, group, slice(tokens.start, common), thread)
            self._ragged(self._single, group, slice(common, tokens.stop), thread)

    def _ragged(self, call: SequenceCall, streams: slice, tokens: slice, thread: int) -> None:
        for some, span in self._runs(streams, tokens):
            self._call(call, some, span, thread)

    def _call(self, call: SequenceCall, streams: slice, tokens: slice, thread: int) -> None:
        scratch = self._workspace.piece(thread, call.kernel.signature.scratch_size)
        blocks = [self._block[streams]] * len(call.states)
        call(self._rows[call], blocks, scratch, streams, tokens, self._threads)

    def _runs(self, streams: slice, tokens: slice) -> Iterator[tuple[slice, slice]]:
        """Neighbouring streams that stop at the same token, and the tokens that they have."""
        if self._shortest >= tokens.stop > tokens.start:
            yield streams, tokens
            return
        first, stops = streams.start, (min(n, tokens.stop) for n in self._lengths[streams])
        for stop, alike in itertools.groupby(stops):
            count = sum(1 for _ in alike)
            if stop > tokens.start:
                yield slice(first, first + count), slice(tokens.start, stop)
            first += count
