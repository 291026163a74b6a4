"""Shuffles of whole vectors, as shuffles of two registers of a known width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Lane(NamedTuple):
    register: str
    size: int  # the register's lanes; 1 for a scalar
    number: int

    def __str__(self) -> str:
        return f"{self.register}[{self.number}]" if self.size > 1 else self.register


def gathered(lanes: Sequence[Lane], kind: str, integers: str) -> str:
    """A register of the type `kind` that holds these lanes."""
    size = len(lanes)
    if size == 1:
        return str(lanes[0])
    if any(lane.size != size for lane in lanes):
        return f"__extension__({kind}){{{', '.join(map(str, lanes))}}}"
    sources = list(dict.fromkeys(lane.register for lane in lanes))

    def merged(sources: list[str]) -> str:
        """A register in which the lanes that come from these sources are in their final places."""
        if len(sources) <= 2:
            sides = sources[0], sources[-1]
            picks = [
                lane.number + size * sources.index(lane.register)
                if lane.register in sources
                else place
                for place, lane in enumerate(lanes)
            ]
        else:
            low, high = sources[: len(sources) // 2], sources[len(sources) // 2 :]
            sides = merged(low), merged(high)
            picks = [place + size * (lane.register in high) for place, lane in enumerate(lanes)]
        if picks == list(range(size)):
            return sides[0]
        return f"RC_SHUFFLE({integers}, {', '.join([*sides, *map(str, picks)])})"

    return merged(sources)
