"""Which tokens each stream takes, in which order, and where its state restarts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recir.lazy import lazy
from recir.runtime.base import Tokens

_ELEMENTS_A_CALL = 2000  # that NumPy could fill in the time of one more call
_NARROW = 16  # elements in a row that is quicker to clear with all others than to pick


class Pieces(NamedTuple):
    """Stretches of one stream's tokens with no gap, as rising places."""

    streams: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return self.stops - self.starts


class Restarts(NamedTuple):
    places: np.ndarray  # of tokens that are taken
    trailing: np.ndarray  # streams with a reset after the last token that they take


@dataclass(eq=False)
class Course:
    """All streams' rows lie one after another, `[N, width]`, and `mask` and `reset` are `[N]`.

    A token's place is its row, or in reverse its row counted from the end, so that every stream
    walks through rising places.
    """

    rows: Sequence[np.ndarray]
    begins: np.ndarray  # each stream's first row
    lengths: np.ndarray
    packed: bool  # or else all streams have as many rows, padding included
    padded: bool  # whether a stream may stop before its last row
    mask: np.ndarray | None = None
    reset: np.ndarray | None = None
    reverse: bool = False
    threads: int = 1

    @property
    def size(self) -> int:
        return len(self.rows[0])

    @property
    def reset_count(self) -> int:
        return 0 if self.reset is None else int(np.count_nonzero(self.reset))

    @property
    def gap_count(self) -> int:
        """How often the mask falls."""
        return 0 if self.mask is None else int(np.count_nonzero(self.mask[:-1] > self.mask[1:]))

    @property
    def is_rectangle(self) -> bool:
        """Whether, but for its resets, it is a plain run."""
        return self.mask is None and not self.packed and not self.reverse

    def tokens(self, rows: Sequence[np.ndarray]) -> Tokens:
        """A rectangle's plain run."""
        return Tokens(list(map(self.by_stream, rows)), self.lengths.tolist(), self.threads)

    def by_stream(self, rows: np.ndarray) -> np.ndarray:
        """`[streams, tokens, width]`, for a course that is not packed."""
        return rows.reshape(len(self.begins), -1, rows.shape[1])

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        return self.size - 1 - places if self.reverse else places

    @lazy
    def pieces(self) -> Pieces:
        streams, starts, stops = self._spans
        if self.mask is None:
            return self._spans
        padded = np.zeros(self.size + 2, bool)
        padded[1:-1] = self.mask
        edges = np.flatnonzero(padded[1:] != padded[:-1])
        edges = self.size - edges[::-1] if self.reverse else edges
        rises, falls = edges[::2], edges[1::2]
        first = np.searchsorted(falls, starts, "right")
        counts = np.searchsorted(rises, stops) - first
        owner, number = np.repeat(np.arange(len(counts)), counts), ranges(first, counts)
        return Pieces(
            streams[owner],
            np.maximum(rises[number], starts[owner]),
            np.minimum(falls[number], stops[owner]),
        )

    @lazy
    def restarts(self) -> Restarts:
        """A reset at a masked token holds for the next token that its stream takes."""
        spans, pieces = self._spans, self.pieces
        rows = np.flatnonzero(() if self.reset is None else self.reset)
        places = self.rows_at(rows[::-1]) if self.reverse else rows
        span = np.searchsorted(spans.stops, places, "right")
        inside = np.append(spans.starts, self.size)[span] <= places
        places, streams = places[inside], spans.streams[span[inside]]
        piece = np.searchsorted(pieces.stops, places, "right")
        taken = np.append(pieces.streams, -1)[piece] == streams
        moved = np.maximum(places[taken], pieces.starts[piece[taken]])
        return Restarts(_distinct(moved), _distinct(streams[~taken]))

    def restart_rows(self) -> np.ndarray:
        """The input that tells a gated node of `restarts.places`."""
        if self.mask is None and self.reset is not None:
            return self.reset.astype(self.rows[0].dtype)[:, None]
        flags = np.zeros((self.size, 1), self.rows[0].dtype)
        flags[self.rows_at(self.restarts.places)] = 1
        return flags

    def clear_padding(self, out: np.ndarray) -> None:
        """Zeroes the rows past each stream's length."""
        if self.padded:
            starts = self.begins + self.lengths
            _clear(out, starts, np.append(self.begins[1:], self.size))

    def clear_gaps(self, out: np.ndarray) -> None:
        """Zeroes the rows of tokens that no stream takes. It may zero others too."""
        starts, stops = np.append(0, self.pieces.stops), np.append(self.pieces.starts, self.size)
        if self.reverse:
            starts, stops = self.size - stops, self.size - starts
        if out.shape[1] <= _NARROW and len(starts) * _ELEMENTS_A_CALL > out.size:
            out[...] = 0
        else:
            _clear(out, starts, stops)

    @lazy
    def _spans(self) -> Pieces:
        streams = np.flatnonzero(self.lengths)
        streams = streams[::-1] if self.reverse else streams
        begins, lengths = self.begins[streams], self.lengths[streams]
        starts = self.size - begins - lengths if self.reverse else begins
        return Pieces(streams, starts, starts + lengths)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    shifts = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return shifts + np.arange(len(shifts))


def _clear(out: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    gaps = np.flatnonzero(starts < stops)
    starts, stops = starts[gaps], stops[gaps]
    if len(gaps) * _ELEMENTS_A_CALL > out.size:
        out[ranges(starts, stops - starts)] = 0
        return
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        out[start:stop] = 0


def _distinct(ordered: np.ndarray) -> np.ndarray:
    return ordered[np.diff(ordered, prepend=-1) != 0]
