"""Picks the next token from a row of logits, and gives a token's log-probability.

The exponentials come from recir's own kernels, and the rest is exact or added in a fixed order,
so both have the same bits on every machine.
"""

from __future__ import annotations

import math
import numbers
from functools import lru_cache
from typing import Any

import numpy as np

from recir.api.arguments import whole_number
from recir.api.entry import compile
from recir.api.internal import core_of
from recir.api.layer import Layer
from recir.api.state import State
from recir.errors import UsageError, worded
from recir.lazy import lazy

_COLDEST, _HOTTEST = 2.0**-126, 2.0**127  # float32 holds every temperature between these
_PART = 256  # terms that are added apart, since one long sum is slow and loses the small ones


class Softmax:
    """The kernels over a vocabulary, for one thread. Each is compiled when it is first needed."""

    def __init__(self, model: Layer) -> None:
        options = core_of(model).options
        self._kind = model.recurrence.out_width, options.backend, options.cache, options.dtype

    def counts(self, logits: np.ndarray, top: float, temperature: float) -> np.ndarray:
        """Whole numbers in proportion to the probabilities. `top` is the largest logit.

        Their sum is below 2^53, so in float64 it is exact in any order.
        """
        layer, state = self._counts
        given = np.array([[top], [max(temperature, _COLDEST)]], logits.dtype)
        return layer.step(state, logits, *given)

    def scores(self, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The log-probability of one id in each row of logits."""
        layer, chosen = _layer(True, *self._kind), np.take_along_axis(rows, ids[:, None], 1)
        return layer.run(layer.init(), rows, rows.max(axis=1, keepdims=True), chosen)[:, 0]

    @lazy
    def _counts(self) -> tuple[Layer, State]:
        layer = _layer(False, *self._kind)
        return layer, layer.init()


@lru_cache(maxsize=16)
def _layer(scores: bool, vocab: int, backend: str, cache: bool, dtype: str) -> Layer:
    """The layer that scores a token, or that turns logits into counts to draw from.

    `given` is the chosen logit for a score, and otherwise the temperature.
    """
    most = 2 ** (53 - vocab.bit_length())
    node = {
        "dialect": "recir-1",
        "in": ["logits", "top", "given"],
        "index": {"v": vocab, "a": -(-vocab // _PART), "b": _PART},
        "inputs": ["x[v]", "top[]", "given[]"],
        "readout": f"y[v] = floor({most} * exp((x[v] - top[]) / given[]))",
    }
    if scores:
        node["let"] = ["e[v] = exp(x[v] - top[])", f"part[b] = sum(a, e[{_PART} * a + b])"]
        node["readout"] = "y[] = (given[] - top[]) - log(sum(b, part[b]))"
    return compile(node, backend, cache=cache, dtype=dtype).bind()


class Sampler:
    """Picks tokens. A draw follows from the seed, the stream's number and its position alone."""

    def __init__(
        self, softmax: Softmax, temperature: Any, top_k: Any, top_p: Any, seed: Any, stream: int = 0
    ) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            option = worded("temperature", "--temperature")
            raise UsageError(f"{option} must be a number from 0 up, not {temperature!r}")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            option = worded("top_p", "--top-p")
            raise UsageError(f"{option} must be above 0 and at most 1, not {top_p!r}")
        self._softmax, self._stream = softmax, stream
        self._temperature, self._top_p = float(min(temperature, _HOTTEST)), float(top_p)
        self._top_k = None if top_k is None else whole_number(top_k, "top_k", 1)
        self._seed = None if seed is None else whole_number(seed, "seed", 0)

    def pick(self, logits: np.ndarray, position: int) -> int:
        best = int(logits.argmax())
        if not np.isfinite(top := logits[best]):
            raise UsageError(f"no token can be picked: logit {best} is {top}")
        if self._temperature == 0:
            return best
        counts = self._softmax.counts(logits, top, self._temperature)
        if self._top_k is not None and self._top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            ids = ids[np.argsort(-logits[ids], kind="stable")[: self._top_k]]
            return int(ids[self._drawn(counts[ids], position)])
        if self._top_p == 1:
            return self._drawn(counts, position)
        # Sorting the counts alone is many times quicker than sorting their ids.
        ascending = np.sort(counts)
        rank = self._drawn(ascending[::-1], position)
        count = ascending[-1 - rank]
        larger = len(counts) - np.searchsorted(ascending, count, side="right")
        return int(np.flatnonzero(counts == count)[rank - larger])

    def _drawn(self, counts: np.ndarray, position: int) -> int:
        """Draws an index from the shortest prefix of `counts` that has `top_p` of their sum."""
        starts = np.arange(0, len(counts), _PART)
        ends = np.cumsum(np.add.reduceat(counts, starts, dtype=np.float64))

        def first_to_reach(amount: float) -> tuple[int, float]:
            part = int(np.searchsorted(ends, amount))
            totals = np.cumsum(counts[part * _PART :][:_PART], dtype=np.float64)
            totals += ends[part] - totals[-1]
            place = int(np.searchsorted(totals, amount))
            return part * _PART + place, totals[place]

        kept = first_to_reach(self._top_p * ends[-1])[1]
        seeds = np.random.SeedSequence(self._seed, spawn_key=(self._stream, position))
        drawn = int(np.random.PCG64(seeds).random_raw()) * int(kept) >> 64
        return first_to_reach(drawn + 1)[0]


def samplers(softmax: Softmax, batch: int | None, **settings: Any) -> list[Sampler]:
    """One for each stream. In a batch, a setting may be a list with an entry for each.

    A stream with a seed of its own draws what it would draw alone.
    """
    streams = 1 if batch is None else batch
    listed = {
        name: value
        for name, value in settings.items()
        if batch is not None and (isinstance(value, list | tuple) or np.ndim(value) == 1)
    }
    for name, values in listed.items():
        if len(values) != streams:
            raise UsageError(f"{name} lists {len(values)} values for {streams} streams")
    return [
        Sampler(
            softmax,
            **settings | {name: values[stream] for name, values in listed.items()},
            stream=0 if "seed" in listed else stream,
        )
        for stream in range(streams)
    ]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
