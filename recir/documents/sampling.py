"""Picks the next token from a row of logits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from recir.api.arguments import whole_number
from recir.errors import UsageError


class Sampler:
    """A draw follows from the seed, the stream's number and its position alone."""

    def __init__(self, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise UsageError(f"temperature must be a number from 0 up, not {temperature!r}")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._top_k = None if top_k is None else whole_number(top_k, "top_k", 1)
        self._seed = None if seed is None else whole_number(seed, "seed", 0)

    def pick(self, logits: np.ndarray, stream: int, position: int) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise UsageError(f"no token can be picked: logit {best} is {logits[best]}")
        if self._temperature == 0:
            return best
        ids = np.arange(len(logits))
        if self._top_k is not None or self._top_p < 1:
            ids = np.argsort(-logits, kind="stable")[: self._top_k]
        with np.errstate(all="ignore"):
            scaled = (logits[ids].astype(np.float64) - logits[best]) / self._temperature
            totals = np.cumsum(np.exp(scaled))
        totals = totals[: np.searchsorted(totals, self._top_p * totals[-1]) + 1]
        seeds = np.random.SeedSequence(self._seed, spawn_key=(stream, position))
        drawn = np.random.default_rng(seeds).random() * totals[-1]
        return int(ids[np.searchsorted(totals[:-1], drawn, side="right")])


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
