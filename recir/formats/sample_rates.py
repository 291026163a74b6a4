"""The sample rate that a model was told, which its node keeps under a prose key."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

KEY = "_sample_rate"

_NAME = re.compile(r"sr|fs|rate|sampl(e|ing)[_ -]?(rate|freq|frequency)(_hz)?", re.IGNORECASE)
_LOWEST = 1000  # Hz; a smaller number under such a name is something else


def stated_in(values: Mapping[str, Any]) -> int | None:
    """The first of the values that is a sample rate, by its name and its size."""
    for name, value in values.items():
        with suppress(ValueError, OverflowError):
            if is_sample_rate(name) and (rate := round(float(np.unique(value).item()))) >= _LOWEST:
                return rate
    return None


def is_sample_rate(name: str) -> bool:
    return _NAME.fullmatch(name) is not None
