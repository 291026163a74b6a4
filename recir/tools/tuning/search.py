"""A coordinate search over schedules. It knows nothing of kernels, only of costs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, Protocol

from recir.errors import LimitError
from recir.schedule import Schedule

MARGIN = 0.03  # a smaller gain is taken for noise
_REMATCHES = 2

Verdict = Literal["start", "better", "no better", "changes bits", "too large"]


class Candidate(Protocol):
    """The node under one schedule."""

    def code(self) -> Hashable:
        """Equal for candidates that run the same code. Compiles nothing."""

    def cost(self) -> float:
        """A fresh measurement; lower is better."""

    def keeps_bits(self) -> bool: ...


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    cost: float | None
    verdict: Verdict
    elapsed: float  # seconds since the search began


@dataclass(frozen=True)
class Outcome:
    schedule: Schedule
    cost: float
    start_cost: float
    trials: list[Trial]
    complete: bool  # false if the budget ended the search


class Search:
    def __init__(
        self,
        build: Callable[[Schedule], Candidate],
        choices: Mapping[str, Sequence[Any]],
        budget: float,
        report: Callable[[Trial], object],
    ) -> None:
        self._build, self._choices, self._budget, self._report = build, choices, budget, report
        self._began = monotonic()
        self._trials: list[Trial] = []
        self._codes: set[Hashable] = set()

    def run(self, start: Schedule) -> Outcome:
        first = self._build(start)
        self._codes.add(first.code())
        self._schedule, self._best, self._cost = start, first, first.cost()
        start_cost, complete = self._cost, True
        self._record(start, start_cost, "start")
        for schedule in self._neighbours():
            if self._out_of_time():
                complete = False
                break
            try:
                self._try(schedule)
            except LimitError:
                self._record(schedule, None, "too large")
        if self._best is not first:
            # A chain of narrow wins may still add up to nothing.
            start_cost, cost = first.cost(), self._best.cost()
            if _beats(cost, start_cost):
                return Outcome(self._schedule, cost, start_cost, self._trials, complete)
        return Outcome(start, start_cost, start_cost, self._trials, complete)

    def _neighbours(self) -> Iterator[Schedule]:
        """The best schedule so far with one field changed, until all of those have been seen."""
        seen = {self._schedule}
        while True:
            known = len(seen)
            for field, values in self._choices.items():
                for value in values:
                    schedule = dataclasses.replace(self._schedule, **{field: value})
                    if schedule not in seen:
                        seen.add(schedule)
                        yield schedule
            if len(seen) == known:
                return

    def _try(self, schedule: Schedule) -> None:
        candidate = self._build(schedule)
        code = candidate.code()
        if code in self._codes:
            return
        self._codes.add(code)
        cost = candidate.cost()
        for _ in range(_REMATCHES):
            if _beats(cost, self._cost):
                self._cost, cost = self._best.cost(), candidate.cost()
        if not _beats(cost, self._cost):
            self._record(schedule, cost, "no better")
        elif not candidate.keeps_bits():
            self._record(schedule, cost, "changes bits")
        else:
            self._schedule, self._best, self._cost = schedule, candidate, cost
            self._record(schedule, cost, "better")

    def _out_of_time(self) -> bool:
        """Whether one more trial of the average length would overrun the budget."""
        elapsed = monotonic() - self._began
        return elapsed + elapsed / len(self._trials) >= self._budget

    def _record(self, schedule: Schedule, cost: float | None, verdict: Verdict) -> None:
        self._trials.append(Trial(schedule, cost, verdict, monotonic() - self._began))
        self._report(self._trials[-1])


def _beats(cost: float, other: float) -> bool:
    return cost + MARGIN * abs(cost) < other
