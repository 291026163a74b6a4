"""How many positions of its signals a model's token holds, which its node keeps as prose."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

KEY = "_frames"


class Frames(NamedTuple):
    """Positions a token. Each is a sample of every channel, if the signal is audio."""

    taken: int
    given: int  # 0 if the outputs differ in that


def stated_in(prose: Mapping[str, Any]) -> Frames | None:
    match prose.get(KEY):
        case [int(taken), int(given)] if taken > 0 and given >= 0:
            return Frames(taken, given)
    return None
