"""Finds the stretches of applications that one loop can run."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from recir.documents.steps import Step

_LONGEST_PERIOD = 16

# The steps of each iteration. All iterations have the same structure.
Run = list[list[Step]]


def runs_of(applications: Sequence[list[Step]]) -> Iterator[Run]:
    """An iteration holds several applications where their structure alternates."""
    numbers: dict[Hashable, int] = {}
    kinds = [
        numbers.setdefault(tuple(step.structure for step in steps), len(numbers))
        for steps in applications
    ]
    start = 0
    while start < len(kinds):
        period, iterations = _longest(kinds, start)
        yield [
            [step for steps in applications[first : first + period] for step in steps]
            for first in range(start, start + period * iterations, period)
        ]
        start += period * iterations


def _longest(kinds: list[int], start: int) -> tuple[int, int]:
    """The shortest period among those that cover the most, and how often it repeats."""
    best = 1, 1
    for period in range(1, _LONGEST_PERIOD + 1):
        end = start + period
        while end < len(kinds) and kinds[end] == kinds[end - period]:
            end += 1
        iterations = (end - start) // period
        if iterations > 1 and period * iterations > best[0] * best[1]:
            best = period, iterations
    return best
