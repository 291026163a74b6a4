"""How long a token is, and at which lengths of the sequence the graph is tried.

A walk over the graph starts with a token of one position. An op that finds the timing wrong for it
raises `Retry` with a better one, and the walk starts again.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

LONGEST_PERIOD = 2**20  # positions
_SHORTER, _GAP = 100_003, 20_011  # positions, which float32 still counts exactly
_FEWEST_TOKENS, _LEAST_GAP = 101, 11
_LONGEST = 2**30  # positions


@dataclass(frozen=True)
class Timing:
    length: int | None  # of the input, in positions; None if it is open, and 0 in a step graph
    period: int = 1  # input positions a token
    is_stated: bool = False  # whether the file itself declares the length
    # A graph without padding may take only lengths that are this much short of whole tokens.
    trims: tuple[int, ...] = ()
    # An export of one position is tried as an open length, since other axes have the size 1 too.
    is_one_position: bool = False

    @property
    def lengths(self) -> tuple[int, ...]:
        """The two that are tried: what differs between them follows the length.

        They are a prime number of tokens apart, so that no remainder passes for a constant.
        """
        if self.length is not None:
            return (self.length - sum(self.trims),) * 2 if self.length else ()
        first = max(_SHORTER // self.period, _FEWEST_TOKENS)
        gap = next(filter(_is_prime, itertools.count(max(_GAP // self.period, _LEAST_GAP))))
        return tuple(tokens * self.period - sum(self.trims) for tokens in (first, first + gap))

    @property
    def extremes(self) -> tuple[int, int]:
        """Numbers of tokens at which arithmetic on the length is also done, to meet any threshold.

        One token is left out, since the first token is as well the start of a longer sequence.
        """
        return 2, _LONGEST // self.period


class Retry(Exception):
    """The graph has to be walked again, with another timing."""

    def __init__(self, timing: Timing) -> None:
        self.timing = timing


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))
