"""Cuts a call's streams and tokens into kernel calls, and shares those among threads.

Tokens go in pieces. After each, Ctrl-C can stop the run.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from recir.compiler.grouping import Grouping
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


class Grouped(NamedTuple):
    """The call for a group of streams, and when it beats taking them one by one."""

    call: SequenceCall
    grouping: Grouping


class Advance:
    """Moves `block` over `tokens`. `arrays` has the rows, in and out, by name.

    Streams go to `grouped`, if there is one, for as long as enough neighbours have tokens.
    """

    def __init__(
        self,
        single: SequenceCall,
        arrays: Arrays,
        block: np.ndarray,
        tokens: Tokens,
        workspace: Workspace,
        grouped: Grouped | None = None,
    ) -> None:
        self._single, self._grouped, self._block = single, grouped, block
        self._even = grouped.call if grouped else single  # for streams that all have the tokens
        self._lengths, self._threads, self._workspace = tokens.lengths, tokens.threads, workspace
        self._shortest = min(tokens.lengths, default=0)
        self._longest = max(tokens.lengths, default=0)
        self._rows = {
            call: [arrays[parameter.tensor] for parameter in call.rows]
            for call in (single, self._even)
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
                self._call(self._even, slice(0, streams), tokens, 0)
            else:
                with uninterrupted(threads > 1):
                    in_parallel(partial(self._share, tokens, threads), threads)

    def _share(self, tokens: slice, threads: int, thread: int) -> None:
        """One thread's share of the streams."""
        start, stop = (len(self._block) * number // threads for number in (thread, thread + 1))
        if self._shortest >= tokens.stop:
            self._call(self._even, slice(start, stop), tokens, thread)
        elif self._grouped is None:
            self._one_by_one(range(start, stop), tokens, thread)
        else:
            size = self._even.kernel.signature.group
            for first in range(start, stop, size):
                self._together(self._grouped, range(first, min(first + size, stop)), tokens, thread)

    def _together(self, grouped: Grouped, streams: range, tokens: slice, thread: int) -> None:
        """Takes neighbours that have tokens as a group, which splits where a stream ends."""
        for is_live, run in _runs(streams, lambda stream: self._lengths[stream] > tokens.start):
            if not is_live:
                continue
            lengths = self._lengths[run.start : run.stop]
            if not grouped.grouping.pays(len(run), max(lengths) - tokens.start):
                self._one_by_one(run, tokens, thread)
                continue
            common = min(tokens.stop, *lengths)
            self._call(
                grouped.call, slice(run.start, run.stop), slice(tokens.start, common), thread
            )
            if common < tokens.stop:
                self._together(grouped, run, slice(common, tokens.stop), thread)

    def _one_by_one(self, streams: range, tokens: slice, thread: int) -> None:
        """Neighbours that stop at the same token share a launch."""
        for stop, run in _runs(streams, lambda stream: min(self._lengths[stream], tokens.stop)):
            if stop > tokens.start:
                some = slice(run.start, run.stop)
                self._call(self._single, some, slice(tokens.start, stop), thread)

    def _call(self, call: SequenceCall, streams: slice, tokens: slice, thread: int) -> None:
        scratch = self._workspace.piece(thread, call.kernel.signature.scratch_size)
        blocks = [self._block[streams]] * len(call.states)
        call(self._rows[call], blocks, scratch, streams, tokens, self._threads)


def _runs(streams: range, key: Callable[[int], int]) -> Iterator[tuple[int, range]]:
    """Each run of neighbouring streams that have the same key, with that key."""
    first = streams.start
    for value, alike in itertools.groupby(streams, key):
        stop = first + sum(1 for _ in alike)
        yield value, range(first, stop)
        first = stop
