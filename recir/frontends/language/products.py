"""Solves equations of the form `i * j * j = 512` for positive integers.

They are linear in the logarithms, so Gaussian elimination finds all that they determine.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_TOLERANCE = 1e-10  # the logarithms of two counts up to 2^28 differ by 3.7e-9 or more
_LARGEST_LOG = 700.0


class Equation(NamedTuple):
    """The sum of `power * log(size)` is `log`. `sources` word the facts that it follows from."""

    powers: dict[str, float]
    log: float
    sources: tuple[str, ...]

    @classmethod
    def product(cls, names: Iterable[str], value: int, source: str) -> Equation:
        return cls(dict(Counter(names)), math.log(value), (source,))

    def without(self, name: str, pivot: Equation) -> Equation:
        """This equation with `name` eliminated; its power in `pivot` is 1."""
        factor = self.powers.get(name)
        if factor is None:
            return self
        powers = dict(self.powers)
        for other, power in pivot.powers.items():
            powers[other] = powers.get(other, 0.0) - factor * power
        return Equation(
            {other: power for other, power in powers.items() if abs(power) > _TOLERANCE},
            self.log - factor * pivot.log,
            tuple(dict.fromkeys(self.sources + pivot.sources)),
        )


class Conflict(Exception):
    """Facts that no positive integers satisfy together."""

    def __init__(self, sources: tuple[str, ...]) -> None:
        super().__init__(sources)
        self.sources = sources


@dataclass(frozen=True)
class System:
    """Equations in reduced row echelon form, by their pivots."""

    rows: dict[str, Equation] = field(default_factory=dict)

    @property
    def solved(self) -> dict[str, int]:
        alone = (name for name, row in self.rows.items() if len(row.powers) == 1)
        return {name: round(math.exp(self.rows[name].log)) for name in alone}

    def extended(self, equations: Iterable[Equation]) -> System:
        """This system with more equations. Raises Conflict."""
        rows = dict(self.rows)
        pending = list(equations)
        while pending:
            new = pending.pop()
            for name in [name for name in new.powers if name in rows]:
                new = new.without(name, rows[name])
            if not new.powers:
                if not abs(new.log) <= _TOLERANCE:
                    raise Conflict(new.sources)
                continue
            pivot = min(new.powers, key=lambda name: abs(new.powers[name]))
            scale = new.powers[pivot]
            powers = {name: power / scale for name, power in new.powers.items()}
            new = Equation(powers, new.log / scale, new.sources)
            changed = {n: row.without(pivot, new) for n, row in rows.items() if pivot in row.powers}
            changed[pivot] = new
            rows |= changed
            pending.extend(one for row in changed.values() for one in _by_integers(row))
        return System(rows)


def _by_integers(row: Equation) -> list[Equation]:
    """What follows from sizes being whole: a product is whole too, and 1 only if all are 1."""
    if not all(power > 0 and power % 1 == 0 for power in row.powers.values()):
        return []
    if not -_TOLERANCE <= row.log < _LARGEST_LOG:
        raise Conflict(row.sources)
    value = round(math.exp(row.log))
    if abs(math.log(value) - row.log) > _TOLERANCE:
        raise Conflict(row.sources)
    if value > 1 or len(row.powers) == 1:
        return []
    return [Equation({name: 1}, 0.0, row.sources) for name in row.powers]
