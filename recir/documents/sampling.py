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
from recir.errors import UsageError

_COLDEST, _HOTTEST = 2.0**-126, 2.0**127  # float32 holds every temperature between these
_PARTS = 256  # one long float32 sum would lose the many small terms
_FORMULAS: dict[str, dict[str, Any]] = {
    "shares": {"readout": "y[v] = exp((x[v] - top[]) / given[])"},
    "score": {
        "let": ["e[v] = exp(x[v] - top[])", f"part[b] = sum(a, e[{_PARTS} * a + b])"],
        "readout": "y[] = (given[] - top[]) - log(sum(b, part[b]))",
    },
}


class Softmax:
    """The kernels over a vocabulary, for one thread. Each is compiled when it is first needed."""

    def __init__(self, model: Layer) -> None:
        options = core_of(model).options
        self._kind = model.recurrence.out_width, options.backend, options.cache, options.dtype

    def shares(self, logits: np.ndarray, top: float, temperature: float) -> np.ndarray:
        """Probabilities, but for a common factor. `top` is the largest logit."""
        layer = _layer("shares", *self._kind)
        return layer.step(layer.init(), logits, top, min(max(temperature, _COLDEST), _HOTTEST))

    def scores(self, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The log-probability of one id in each row of logits."""
        layer, chosen = _layer("score", *self._kind), np.take_along_axis(rows, ids[:, None], 1)
        return layer.run(layer.init(), rows, rows.max(axis=1, keepdims=True), chosen)[:, 0]


@lru_cache(maxsize=16)
def _layer(formulas: str, vocab: int, backend: str, cache: bool, dtype: str) -> Layer:
    node = {
        "dialect": "recir-1",
        "in": ["logits", "top", "given"],
        "index": {"v": vocab, "a": -(-vocab // _PARTS), "b": _PARTS},
        "inputs": ["x[v]", "top[]", "given[]"],
        **_FORMULAS[formulas],
    }
    return compile(node, backend, cache=cache, dtype=dtype).bind()


class Sampler:
    """A draw follows from the seed, the stream's number and its position alone."""

    def __init__(
        self, softmax: Softmax, temperature: Any, top_k: Any, top_p: Any, seed: Any, stream: int = 0
    ) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise UsageError(f"temperature must be a number from 0 up, not {temperature!r}")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {top_p!r}")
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
        if self._top_k is None and self._top_p == 1:
            return self._drawn(self._softmax.shares(logits, top, self._temperature), position)
        # Sorting the values alone is many times quicker than sorting their ids.
        ranked = -np.sort(-logits)
        shares = self._softmax.shares(ranked, top, self._temperature)
        rank = self._drawn(shares[: self._top_k], position)
        earlier_equals = np.count_nonzero(ranked[:rank] == ranked[rank])
        return int(np.flatnonzero(logits == ranked[rank])[earlier_equals])

    def _drawn(self, shares: np.ndarray, position: int) -> int:
        totals = np.cumsum(shares, dtype=np.float64)
        totals = totals[: np.searchsorted(totals, self._top_p * totals[-1]) + 1]
        seeds = np.random.SeedSequence(self._seed, spawn_key=(self._stream, position))
        fraction = (int(np.random.PCG64(seeds).random_raw()) >> 11) / 2**53
        return int(np.searchsorted(totals[:-1], fraction * totals[-1], side="right"))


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
