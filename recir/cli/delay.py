"""Takes a layer's latency out of its rows, so that each stands where its token does."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recir.api.internal import node_of
from recir.api.layer import Layer
from recir.api.state import State
from recir.cli.output import counted
from recir.cli.states import is_fresh
from recir.errors import UsageError
from recir.formats import frames
from recir.ir import Node
from recir.tools.workload import Feed, Workload, token_count

Sink = Callable[[int, np.ndarray], None]  # takes a piece's first token and its rows, in order


@dataclass(frozen=True)
class Aligned:
    """A `Feed` with tokens of zeros after each stream's end, which bring out the last rows.

    A stream's first rows are dropped where it starts, and the zeros are added where it ends. So the
    files of runs that hand a state on join up to that of one run.
    """

    given: Feed
    ends: np.ndarray  # of the streams, in tokens
    held: frozenset[int]  # the inputs that keep their value
    dropped: int
    added: int
    shift: int  # values by which the rows are delayed further, to a whole number of tokens

    @classmethod
    def of(cls, feed: Feed, state: State, args: Namespace, held: frozenset[int]) -> Aligned:
        latency, ends = feed.layer.latency, _checked_lengths(feed, args.lengths)
        is_resumed = bool(latency) and not is_fresh(feed, state)
        dropped = 0 if is_resumed else latency
        added = latency if args.state_out is None and feed.tokens else 0
        token_count(feed.layer.recurrence, added, feed.batch)
        shift = _shift(node_of(feed.layer))
        if shift and (is_resumed or args.state_out is not None):
            raise UsageError(
                "the model's latency is no whole number of tokens, so the rows of runs that hand a "
                "state on would not join up; run the input whole"
            )
        if args.state_out is not None and ends.min(initial=dropped) < dropped:
            raise UsageError(
                f"the run ends within the model's latency of {latency} tokens, so one that resumes "
                "from --state-out would start with rows that belong to no token; give at "
                "least that many"
            )
        if is_resumed and args.keep:
            raise UsageError(
                f"the first {latency} rows of a resumed run belong to the run before it, so "
                "--keep has no columns for them"
            )
        return cls(feed, ends, held, dropped if feed.tokens else 0, added, shift)

    @property
    def layer(self) -> Layer:
        return self.given.layer

    @property
    def batch(self) -> int | None:
        return self.given.batch

    @property
    def tokens(self) -> int:
        return self.given.tokens + self.added

    @property
    def lengths(self) -> np.ndarray:
        return self.ends + self.added

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the rows that are kept."""
        streams = () if self.batch is None else (self.batch,)
        return (*streams, self.tokens - self.dropped, self.layer.recurrence.out_width)

    def between(self, start: int, stop: int) -> Workload:
        if not self.added or stop <= self.ends.min(initial=stop):
            return self.given.between(start, stop)
        last = self.given.tokens - 1
        tokens, first = np.arange(start, stop), min(start, last)
        piece = self.given.between(first, min(stop, last + 1))
        is_given = (tokens < self.ends[:, None]).reshape(*self.shape[:-2], -1, 1)
        inputs = [rows.take(tokens.clip(max=last) - first, -2) for rows in piece.inputs]
        padded = [x if k in self.held else np.where(is_given, x, 0) for k, x in enumerate(inputs)]
        return Workload(self.layer, padded)

    def into(self, sink: Sink) -> Sink:
        """A sink for all rows, which passes on those that are kept."""
        waiting = np.zeros((*self.shape[:-2], self.shift), np.float32)

        def kept(start: int, rows: np.ndarray) -> None:
            nonlocal waiting
            if self.shift:
                values = np.concatenate([waiting, rows.reshape(*rows.shape[:-2], -1)], -1)
                moved, waiting = np.split(values, [-self.shift], -1)
                is_run = np.arange(start, start + rows.shape[-2]) < self.lengths[:, None]
                rows = np.where(is_run.reshape(*rows.shape[:-1], 1), moved.reshape(rows.shape), 0)
            if start + rows.shape[-2] > self.dropped:
                sink(max(start - self.dropped, 0), rows[..., max(self.dropped - start, 0) :, :])

        return kept


def _shift(node: Node) -> int:
    """The values that round the latency up to whole tokens, with each channel of a sample."""
    width, stated = node.readout.target.numel, frames.stated_in(node.prose)
    samples = stated.given if stated and stated.given else width
    return round((node.latency - node.exact_latency) * samples) * (width // samples)


def _checked_lengths(feed: Feed, lengths: list[int] | None) -> np.ndarray:
    streams = 1 if feed.batch is None else feed.batch
    if lengths is None:
        return np.full(streams, feed.tokens, np.int64)
    if len(lengths) != streams:
        raise UsageError(
            f"--lengths needs {counted(streams, 'number')}, one for each stream, not {len(lengths)}"
        )
    if max(lengths) > feed.tokens:
        raise UsageError(f"each of --lengths must be between 0 and the {feed.tokens} tokens given")
    return np.array(lengths, np.int64)
