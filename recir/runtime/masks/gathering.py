"""Runs ragged sequences in NumPy: gathers the rows that are taken, and makes plain calls on them.

It serves the reference backend, and gradients on either backend. Resets need a gated node.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from recir.formats.arrays import aligned_empty
from recir.ir import Node
from recir.runtime.base import Adjoints, Arrays, Bound, Pullback, Tokens, Workspace
from recir.runtime.masks.ragged import Ragged

# The cut into buckets decides the order of a weight gradient's sum, so this one decides bits.
_MOST_PADDING = 4  # times all the rows, in one bucket
_WORTH_A_CALL = 2**15  # elements in a stream's rows


def run(
    bound: Bound, block: np.ndarray, ragged: Ragged, outs: Arrays, workspace: Workspace
) -> None:
    """Advances `block`, and fills `outs`, which are `[N, width]`."""
    for bucket in (_Bucket(ragged, streams) for streams in _neighbours(ragged)):
        made = {name: bucket.empty(out) for name, out in outs.items()}
        bound.compute(block[bucket.streams], bucket.tokens(), made, workspace)
        for name, out in outs.items():
            bucket.scatter(made[name], out)


def vjp(
    bound: Bound,
    block: np.ndarray,
    ragged: Ragged,
    out: np.ndarray,
    wanted: frozenset[str],
    through_init: bool,
) -> Pullback:
    """Advances `block` and returns a pullback. Rows and their gradients are `[N, width]`."""
    if ragged.is_plain:
        ragged.clear_padding(out)
        whole = bound.vjp(block, ragged.tokens(), ragged.by_stream(out), wanted, through_init)
        return lambda dy, dstate: whole(ragged.by_stream(dy), dstate)

    node, cuts, parts = bound.engine.node, list(_neighbours(ragged)), []
    # One bucket adds up its streams' gradients in their order, just as `pullback` does.
    if len(cuts) == 1 and not (through_init and node.init) and _is_faster_alone(node, ragged):
        cuts = [slice(stream, stream + 1) for stream in range(len(block))]
    for bucket in (_Bucket(ragged, streams) for streams in cuts):
        made = bucket.empty(out)
        part = bound.vjp(block[bucket.streams], bucket.tokens(), made, wanted, through_init)
        parts.append((bucket, part))
        bucket.scatter(made, out)

    def pullback(dy: np.ndarray, dstate: Arrays) -> Adjoints:
        inputs = (tensor for tensor in node.inputs if tensor.name in wanted)
        found = Adjoints({t.name: _empty((ragged.size, t.numel), dy.dtype) for t in inputs})
        states = []
        for bucket, part in parts:
            result = part(bucket.gather(dy), {n: x[bucket.streams] for n, x in dstate.items()})
            for name, gradient in found.inputs.items():
                bucket.scatter(result.inputs.pop(name), gradient)
            found.add_weights(result)
            states.append(result.state)
        found.state = {name: np.concatenate([one[name] for one in states]) for name in states[0]}
        return found

    return pullback


class _Bucket:
    """Neighbouring streams, whose taken rows are padded to the longest for one plain call."""

    def __init__(self, ragged: Ragged, streams: slice) -> None:
        self._ragged, self.streams = ragged, streams
        self._owned = slice(ragged.offsets[streams.start], ragged.offsets[streams.stop])
        bounds = ragged.taken_offsets[streams.start : streams.stop + 1]
        self._lengths = np.diff(bounds)
        token = np.arange(self._lengths.max(initial=0))
        places = bounds[1:, None] - 1 - token if ragged.reverse else bounds[:-1, None] + token
        self._rows = rows = ragged.taken.take(places, mode="clip")
        self._is_live = token < self._lengths[:, None]
        # One stream's consecutive rows are used where they lie.
        is_view = len(rows) == 1 and rows.size and rows[0, -1] - rows[0, 0] == rows.size - 1
        self._view = slice(rows[0, 0], rows[0, -1] + 1) if is_view else None

    def tokens(self) -> Tokens:
        rows = list(map(self.gather, self._ragged.rows))
        return Tokens(rows, self._lengths.tolist(), self._ragged.threads)

    def empty(self, like: np.ndarray) -> np.ndarray:
        """Room for the bucket's share of the `[N, width]` array, as `[streams, tokens, width]`."""
        if self._view:
            return like[None, self._view]
        return _empty((*self._rows.shape, like.shape[1]), like.dtype)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        padded = self.empty(rows)
        return padded if self._view else rows.take(self._rows, 0, padded, mode="clip")

    def scatter(self, padded: np.ndarray, rows: np.ndarray) -> None:
        """Fills all of the streams' rows, with 0 where they are not taken."""
        owned = rows[self._owned]
        if padded.size and not np.may_share_memory(padded, rows):
            sources = np.zeros(len(owned), np.intp)
            sources[self._rows[self._is_live] - self._owned.start] = np.flatnonzero(self._is_live)
            padded.reshape(-1, rows.shape[1]).take(sources, 0, owned, mode="clip")
        owned[~self._ragged.is_taken[self._owned]] = 0


def _neighbours(ragged: Ragged) -> Iterator[slice]:
    """All streams at once, unless a few long ones would make the others' padding huge."""
    counts, room = np.diff(ragged.taken_offsets), _MOST_PADDING * ragged.size
    start, longest = 0, 0
    if len(counts) * counts.max(initial=0) > room:
        for stream, count in enumerate(counts.tolist()):
            longest = max(longest, count)
            if (stream + 1 - start) * longest > room:
                yield slice(start, stream)
                start, longest = stream, count
    yield slice(start, len(counts))


def _is_faster_alone(node: Node, ragged: Ragged) -> bool:
    """Whether a call for each stream, on its rows where they lie, costs less than copying them."""
    streams = len(ragged.lengths)
    if ragged.is_scattered or min(ragged.threads, streams) != 1:
        return False
    width = sum(tensor.numel for tensor in (*node.inputs, node.readout.target))
    call = _WORTH_A_CALL + 4 * sum(tensor.numel for tensor in node.weights)
    return len(ragged.taken) * width >= streams * call


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return aligned_empty(math.prod(shape), dtype).reshape(shape)
