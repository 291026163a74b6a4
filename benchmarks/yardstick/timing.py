"""Checks each peer's result, then times them all on one core."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from ..measuring import WrongResult, best_seconds, cpu_name, pin
from .cells import reference
from .peers import PEERS
from .runner import Absent, Runner
from .workloads import TOKENS, workloads

CHECKED_STEPS = 16
TOLERANCE = 2e-5  # of the largest error, relative to the largest output


class Case(NamedTuple):
    workload: str
    peer: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.peer} on {self.workload}, {self.tokens} tokens a call"


@dataclass
class Results:
    cpu: str
    microseconds: dict[Case, float] = field(default_factory=dict)  # per token
    versions: dict[str, str] = field(default_factory=dict)  # of each peer that is present
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each that is not
    largest_error: float = 0.0
    core: int | None = None
    load: float | None = None

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(case.workload for case in self.microseconds))

    def fastest(self, workload: str, tokens: int, peers: Iterable[str]) -> tuple[float, str] | None:
        """The time and name of the fastest of these peers that ran."""
        times = ((self.microseconds.get(Case(workload, peer, tokens)), peer) for peer in peers)
        return min(((spent, peer) for spent, peer in times if spent is not None), default=None)


def check_result(case: Case, runner: Runner) -> float:
    """Runs from the initial state, and returns the relative error."""
    workload, outputs = workloads()[case.workload], []
    floor = PEERS[case.peer].kind == "floor"
    for start in range(CHECKED_STEPS if case.tokens == 1 and not floor else 1):
        runner.load({k: rows[start : start + case.tokens] for k, rows in workload.inputs.items()})
        outputs.append(runner.output(runner.run()).reshape(case.tokens, -1))
    got = np.concatenate(outputs)
    want = -workload.flat_state if floor else reference(case.workload)[: len(got)]
    error = float(np.abs(got - want).max() / np.abs(want).max())
    if got.dtype != np.float32 or not error < TOLERANCE:
        raise WrongResult(f"{case}: the {got.dtype} result is off by {error:.1e}")
    return error


def check_state(case: Case, runner: Runner) -> None:
    for size in map(np.abs, runner.state()):
        subnormal = (size > 0) & (size < np.finfo(np.float32).tiny)
        if not size.max() < 1e4 or subnormal.any():
            raise WrongResult(f"{case}: the state blew up or went subnormal while it was timed")


def measure(names: list[str], peers: list[str], rounds: int, core: int | None) -> Results:
    results, runners = Results(cpu_name(), core=pin(core)), {}
    for peer in peers:
        try:
            results.versions[peer] = PEERS[peer].version()
        except Absent as reason:
            results.skipped[peer] = str(reason)
    for case in map(Case._make, product(names, results.versions, (1, TOKENS))):
        if runner := PEERS[case.peer].build(workloads()[case.workload], case.tokens):
            results.largest_error = max(results.largest_error, check_result(case, runner))
            runners[case] = runner
    for _ in range(rounds):  # interleaved, so that a noisy spell cannot spoil one case
        pin(results.core)  # a library may have moved its threads
        for case, runner in runners.items():
            spent = best_seconds(runner.run) / case.tokens / PEERS[case.peer].layers * 1e6
            results.microseconds[case] = min(spent, results.microseconds.get(case, spent))
            check_state(case, runner)
    results.load = os.getloadavg()[0] if hasattr(os, "getloadavg") else None
    return results
