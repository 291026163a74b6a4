"""Which tokens each stream takes, in which order, and where its state is reset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from recir.lazy import lazy
from recir.runtime.base import Tokens

_ELEMENTS_A_CALL = 2000  # that NumPy could fill in the time of one more call


@dataclass(eq=False)
class Ragged:
    """All streams' rows lie one after another, `[N, width]`, and `mask` and `reset` are `[N]`.

    Stream `b` owns the rows `offsets[b]:offsets[b + 1]`. Those after its length are padding.
    """

    rows: Sequence[np.ndarray]
    offsets: np.ndarray
    lengths: np.ndarray
    packed: bool  # or else all streams own as many rows
    padded: bool  # whether a stream may stop before its last row
    mask: np.ndarray | None
    reset: np.ndarray | None
    reverse: bool
    threads: int

    @property
    def size(self) -> int:
        return len(self.rows[0])

    @property
    def count(self) -> int:
        """The rows of a stream, on average."""
        return self.size // max(1, len(self.lengths))

    @property
    def is_dense(self) -> bool:
        """Whether, but for their resets, the streams are laid out as in a plain call."""
        return self.mask is None and not (self.packed or self.reverse)

    @property
    def is_plain(self) -> bool:
        """Whether a plain call with `lengths` does the same."""
        return self.is_dense and self.reset is None

    @property
    def is_scattered(self) -> bool:
        """Whether the rows are reversed, or have more gaps than padding at both ends leaves."""
        if self.reverse or self.mask is None:
            return self.reverse
        return int(np.count_nonzero(self.mask[:-1] > self.mask[1:])) > 2 * len(self.lengths)

    def tokens(self) -> Tokens:
        """The inputs as a plain call takes them."""
        return Tokens(list(map(self.by_stream, self.rows)), self.lengths.tolist(), self.threads)

    def by_stream(self, rows: np.ndarray) -> np.ndarray:
        """Reshapes `[N, width]` rows that are not packed to `[streams, tokens, width]`."""
        return rows.reshape(len(self.lengths), self.count, rows.shape[1])

    @lazy
    def is_taken(self) -> np.ndarray:
        """For each row, whether it is neither masked nor padding."""
        flags = np.ones(self.size, bool) if self.mask is None else self.mask.copy()
        self.clear_padding(flags)
        return flags

    @lazy
    def taken(self) -> np.ndarray:
        """The numbers of the rows that are neither masked nor padding, in rising order."""
        return np.flatnonzero(self.is_taken)

    @lazy
    def taken_offsets(self) -> np.ndarray:
        """Stream `b` takes the rows `taken[taken_offsets[b]:taken_offsets[b + 1]]`."""
        return self.taken.searchsorted(self.offsets)

    def clear_padding(self, out: np.ndarray) -> None:
        if not self.padded:
            return
        starts, stops = self.offsets[:-1] + self.lengths, self.offsets[1:]
        if len(starts) * _ELEMENTS_A_CALL > out.size:
            counts = stops - starts
            out[np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())] = 0
        else:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                out[start:stop] = 0

    def for_gated_node(self) -> tuple[Ragged, np.ndarray]:
        """These sequences with the resets as one more input, and the streams that end on a reset.

        A reset at a masked token moves to the next token that its stream takes, if there is one.
        """
        assert self.reset is not None
        flags, ending = self.reset.astype(self.rows[0].dtype), np.empty(0, np.intp)
        if self.mask is not None:
            masked = self.reset > self.mask
            self.clear_padding(masked)
            rows = np.flatnonzero(masked)
            streams = self.offsets.searchsorted(rows, "right") - 1
            after, bounds = self.taken.searchsorted(rows) - self.reverse, self.taken_offsets
            is_own = (bounds[streams] <= after) & (after < bounds[streams + 1])
            flags[self.taken[after[is_own]]] = 1
            # This order decides the bits of the `init` bodies' gradient.
            ending = np.unique(streams[~is_own])[:: -1 if self.reverse else 1]
        return replace(self, rows=[*self.rows, flags[:, None]], reset=None), ending
