"""The sample rate that a model was told, which its node keeps under a prose key."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

KEY = "_sample_rate"
RATIO_KEY = "_resamples"  # [up, down], of a node whose rows have another rate than its input

_NAME = re.compile(r"sr|fs|rate|sampl(e|ing)[_ -]?(rate|freq|frequency)(_hz)?", re.IGNORECASE)
_LOWEST = 1000  # Hz; a smaller number under such a name is something else


def of(prose: Mapping[str, Any]) -> int | None:
    """The rate that a node's input must have, if the node says."""
    rate = prose.get(KEY)
    return rate if type(rate) is int and rate > 0 else None


def ratio_of(prose: Mapping[str, Any]) -> Fraction:
    """The rate of a node's rows over that of its input."""
    with suppress(TypeError, ValueError, ZeroDivisionError):
        return abs(Fraction(*prose.get(RATIO_KEY, [1]))) or Fraction(1)
    return Fraction(1)


def stated_in(values: Mapping[str, Any]) -> int | None:
    """The first of the values that is a sample rate, by its name and its size."""
    for name, value in values.items():
        with suppress(ValueError, OverflowError):
            if is_sample_rate(name) and (rate := round(float(np.unique(value).item()))) >= _LOWEST:
                return rate
    return None


def is_sample_rate(name: str) -> bool:
    return _NAME.fullmatch(name) is not None
