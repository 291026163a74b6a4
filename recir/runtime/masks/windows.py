"""Copies the tokens that some streams take into the arrays of a plain run, and rows back."""

from __future__ import annotations

import numpy as np

from recir.formats.arrays import aligned_empty
from recir.runtime.masks.course import Course, ranges

_WORTH_A_SLICE = 256  # elements, below which picking rows by number beats a call for each stream


class Queues:
    """Each stream's tokens in the order that it takes them."""

    def __init__(self, course: Course) -> None:
        self.course, pieces, streams = course, course.pieces, len(course.begins)
        counts = pieces.counts
        heads = np.flatnonzero(np.diff(pieces.streams, prepend=-1))
        # Where a stream has several pieces, `firsts` counts into `places`; else it is a place.
        gapless = len(heads) == len(counts)
        self.places = None if gapless else ranges(pieces.starts, counts)
        firsts = pieces.starts if gapless else (np.cumsum(counts) - counts)[heads]
        self.firsts, self.counts = np.zeros((2, streams), np.int64)
        self.firsts[pieces.streams[heads]] = firsts
        self.counts[pieces.streams[heads]] = np.add.reduceat(counts, heads)


class Window:
    """The tokens of some neighbouring streams, padded to the longest."""

    def __init__(self, queues: Queues, streams: slice) -> None:
        course, firsts, lengths = queues.course, queues.firsts[streams], queues.counts[streams]
        count = int(lengths.max(initial=0))
        self.streams, self.lengths = streams, lengths.tolist()
        self._shape, self._step = (len(lengths), count), -1 if course.reverse else 1
        self._firsts = self._index = self._slots = None
        if queues.places is None and count * course.rows[0].shape[1] >= _WORTH_A_SLICE:
            self._firsts = firsts.tolist()
            return
        ordinals = (firsts[:, None] + np.arange(count)).ravel()
        places = ordinals if queues.places is None else queues.places.take(ordinals, mode="clip")
        self._index = course.rows_at(places)
        if min(self.lengths, default=count) < count:
            self._slots = np.flatnonzero(np.arange(count) < lengths[:, None])

    def empty(self, like: np.ndarray) -> np.ndarray:
        size = self._shape[0] * self._shape[1] * like.shape[1]
        return aligned_empty(size, like.dtype).reshape(*self._shape, like.shape[1])

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """`[streams, count, width]` from the course's `[N, width]`. Padding holds anything."""
        staged = self.empty(rows)
        if self._index is not None:
            np.take(rows, self._index, 0, staged.reshape(-1, rows.shape[1]), mode="clip")
        for theirs, ours in self._slices(rows, staged):
            ours[...] = theirs
        return staged

    def scatter(self, staged: np.ndarray, rows: np.ndarray) -> None:
        if self._index is not None:
            index, items = self._index, _items(staged).ravel()
            if self._slots is not None:
                index, items = index[self._slots], items[self._slots]
            _items(rows).put(index, items)
        for theirs, ours in self._slices(rows, staged):
            theirs[...] = ours

    def _slices(self, rows: np.ndarray, staged: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        if self._firsts is None:
            return []
        by_place = _items(rows)[:: self._step]
        streams = zip(self._firsts, self.lengths, _items(staged), strict=True)
        return [(by_place[first : first + n], items[:n]) for first, n, items in streams]


class View:
    """A `Window` on one stream that runs forwards without gaps, and so needs no copies."""

    def __init__(self, queues: Queues, stream: int) -> None:
        first, count = int(queues.firsts[stream]), int(queues.counts[stream])
        self.streams, self.lengths = slice(stream, stream + 1), [count]
        self._rows = slice(first, first + count)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return rows[None, self._rows]

    empty = gather

    def scatter(self, staged: np.ndarray, rows: np.ndarray) -> None:
        if not np.may_share_memory(staged, rows):
            rows[self._rows] = staged[0]


def _items(rows: np.ndarray) -> np.ndarray:
    """Each row as one element, which NumPy moves without a loop of its own."""
    size = rows.shape[-1] * rows.itemsize
    return rows.view(f"u{size}" if size <= 8 else f"V{size}")[..., 0]
