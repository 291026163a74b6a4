"""Advances a state along a course."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from recir.engine.base import Arrays, Bound, Tokens, Workspace
from recir.engine.courses import costs
from recir.engine.courses.course import Course, Pieces, ranges
from recir.engine.courses.gating import gated
from recir.engine.courses.windows import Queues, Window
from recir.engine.pool import in_parallel
from recir.formats.arrays import aligned_empty

_STAGED = 2**17  # elements in a window, so that its copies stay in the cache
_LEAST_TOKENS = 64  # in a window all the same, or the kernel could not block them
_GROUP = 16  # streams
_WORTH_A_THREAD = 200_000  # nanoseconds


class Follower:
    """A layer's way along courses."""

    def __init__(self, bound: Bound, variant: Callable[..., Bound]) -> None:
        self.bound, self._variant = bound, variant
        self._initial: np.ndarray | None = None
        self._gated = {(False, False): bound}

    def initial(self) -> np.ndarray | float:
        """What a stream starts and restarts from."""
        if not self.bound.engine.node.init:
            return 0.0
        if self._initial is None:
            self._initial = self.bound.initial()
        return self._initial

    def gated(self, masked: bool, resets: bool) -> Bound:
        if (masked, resets) not in self._gated:
            node = gated(self.bound.engine.node, masked, resets)
            self._gated.setdefault((masked, resets), self._variant(node))
        return self._gated[masked, resets]

    def run(
        self, block: np.ndarray, course: Course, outs: Arrays, traced: bool, workspace: Workspace
    ) -> None:
        """Fills `outs`, `[N, width]` each: the readout's rows, or if `traced` any that it names."""
        width = sum(out.shape[1] for out in outs.values())
        way, resets = costs.choose(self.bound, course, width, traced)
        masked = way is costs.Way.GATED and course.mask is not None
        walk = _Walk(self.gated(masked, resets), course, outs, traced, workspace)
        if way is costs.Way.GATED:
            walk.whole(block, [course.mask] * masked + [course.reset] * resets)
            return
        for out in outs.values():
            course.clear_gaps(out)
        rows = [*course.rows, *([course.restart_rows()] if resets else [])]
        if way is costs.Way.WINDOWS:
            walk.windows(block, rows)
        else:
            walk.pieces(block, rows, None if resets or course.reset is None else self.initial())
        if course.mask is not None and course.reset is not None:
            block[course.restarts.trailing] = self.initial()


class _Walk:
    def __init__(
        self, bound: Bound, course: Course, outs: Arrays, traced: bool, workspace: Workspace
    ) -> None:
        self._bound, self._course, self._outs = bound, course, outs
        self._traced, self._workspace = traced, workspace

    def whole(self, block: np.ndarray, flags: list[np.ndarray | None]) -> None:
        course = self._course
        rows = [*course.rows, *(np.asarray(f, block.dtype).reshape(-1, 1) for f in flags)]
        outs = {name: course.by_stream(out) for name, out in self._outs.items()}
        tokens = Tokens(list(map(course.by_stream, rows)), course.lengths.tolist(), course.threads)
        self._plain(block, tokens, outs, self._workspace)
        for out in outs.values():
            clear_padding(out, tokens)

    def windows(self, block: np.ndarray, rows: list[np.ndarray]) -> None:
        queues = Queues(self._course)
        width = sum(flat.shape[1] for flat in (*rows, *self._outs.values()))
        room = _STAGED * self._course.threads // width  # tokens
        grouped = not self._traced and self._bound.groups(len(block))
        for streams in self._alike(queues.counts, room, _GROUP if grouped else 1):
            first, counts = streams[0], queues.counts[streams]
            in_order = bool((np.diff(streams) == 1).all())
            held = block[first : first + len(streams)] if in_order else _rows_of(block, streams)
            for live, start, count in self._cuts(counts, room, grouped):
                window = Window(queues, streams[:live], start, count)
                tokens = Tokens(
                    list(map(window.gather, rows)), window.lengths, self._course.threads
                )
                outs = {name: window.empty(out) for name, out in self._outs.items()}
                self._plain(held[:live], tokens, outs, self._workspace)
                for name, staged in outs.items():
                    window.scatter(staged, self._outs[name])
            if not in_order:
                block[streams] = held

    def pieces(
        self, block: np.ndarray, rows: list[np.ndarray], initial: np.ndarray | float | None
    ) -> None:
        """With `initial`, the pieces are cut at each reset."""
        course = self._course
        pieces, restarting = (course.pieces, ()) if initial is None else course.split_pieces()
        counts, fresh = pieces.counts, np.zeros(len(pieces.streams), bool)
        fresh[list(restarting)] = True
        if course.reverse:  # a kernel only walks upwards, so it gets the tokens one by one
            places = ranges(pieces.starts, counts)
            pieces = Pieces(np.repeat(pieces.streams, counts), places, places + 1)
            fresh = np.repeat(fresh, counts) & (
                places == np.repeat(places[np.cumsum(counts) - counts], counts)
            )
            counts = pieces.counts
        table = np.stack([pieces.streams, course.rows_at(pieces.starts), counts], axis=1)
        shares = self._shares(pieces.streams, counts)
        threads = course.threads if len(shares) == 1 else 1

        def share(number: int) -> None:
            workspace = self._workspace if number == 0 else Workspace()
            start, stop = shares[number]
            cuts = [start, *(start + np.flatnonzero(fresh[start:stop])).tolist(), stop]
            for position, (first, last) in enumerate(itertools.pairwise(cuts)):
                if position:
                    block[table[first, 0]] = initial
                self._pieces(block, rows, table[first:last], threads, workspace)

        in_parallel(share, len(shares))

    def _shares(self, streams: np.ndarray, counts: np.ndarray) -> list[tuple[int, int]]:
        """The pieces of each thread: whole streams, with about as many tokens as the others'."""
        if self._course.threads == 1 or not len(streams):
            return [(0, len(streams))]
        before = np.cumsum(counts) - counts
        total = int(before[-1] + counts[-1])
        worthwhile = total * costs.token_time(self._bound.engine.node) // _WORTH_A_THREAD
        threads = max(1, min(self._course.threads, int(worthwhile)))
        heads = np.append(np.flatnonzero(np.diff(streams, prepend=-1)), len(streams))
        wanted = (np.arange(1, threads) - 0.25) * total / threads
        cuts = {0, *heads[np.searchsorted(before[heads[:-1]], wanted)].tolist(), len(streams)}
        return list(itertools.pairwise(sorted(cuts)))

    def _pieces(
        self,
        block: np.ndarray,
        rows: list[np.ndarray],
        table: np.ndarray,
        threads: int,
        workspace: Workspace,
    ) -> None:
        for stream, first, count in table.tolist():
            some = slice(first, first + count)
            tokens = Tokens([flat[None, some] for flat in rows], [count], threads)
            outs = {name: out[None, some] for name, out in self._outs.items()}
            self._plain(block[stream : stream + 1], tokens, outs, workspace)

    def _alike(self, counts: np.ndarray, room: int, group: int) -> Iterator[np.ndarray]:
        """Streams of about one length, longest first, as many as fit a window together."""
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        unit = group * self._course.threads
        while len(order):
            size = max(1, room // int(counts[order[0]]) // unit) * unit
            size = len(order) if len(order) - size < group else size  # no small last group
            yield order[:size]
            order = order[size:]

    def _cuts(self, counts: np.ndarray, room: int, grouped: bool) -> Iterator[tuple[int, int, int]]:
        """Each window's number of streams, first token and tokens. `counts` fall."""
        worthwhile = int(costs.WINDOW / costs.token_time(self._bound.engine.node))
        start, longest = 0, int(counts[0])
        while start < longest:
            live = int(np.count_nonzero(counts > start))
            count = min(longest - start, max(_LEAST_TOKENS, room // live))
            if grouped:  # a group falls apart where its first stream ends
                count = min(count, max(int(counts[live - 1]) - start, worthwhile // live))
            yield live, start, count
            start += count

    def _plain(self, block: np.ndarray, tokens: Tokens, outs: Arrays, workspace: Workspace) -> None:
        if self._traced:
            self._bound.trace(block, tokens, outs, workspace)
        else:
            (out,) = outs.values()
            self._bound.run(block, tokens, out, workspace)


def clear_padding(rows: np.ndarray, tokens: Tokens) -> None:
    count = tokens.count
    for stream, length in enumerate(tokens.lengths):
        if length < count:
            rows[stream, length:] = 0


def _rows_of(block: np.ndarray, streams: np.ndarray) -> np.ndarray:
    shape = len(streams), block.shape[1]
    aligned = aligned_empty(shape[0] * shape[1], block.dtype).reshape(shape)
    return np.take(block, streams, 0, aligned, mode="clip")
