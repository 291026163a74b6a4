"""A workload under each schedule that the search asks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from numbers import Real

import numpy as np

from recir.api import arguments
from recir.api.layer import Layer
from recir.errors import UsageError
from recir.schedule import Schedule
from recir.tools.bench import timing
from recir.tools.conformance.compare import differing_bits
from recir.tools.workload import Workload

Evaluator = str | Callable[[Layer], float]

EVALUATORS = ("step", "prefill")
_SECONDS_A_MEASUREMENT = 0.05


def check_evaluator(evaluator: Evaluator) -> None:
    if not callable(evaluator) and not (isinstance(evaluator, str) and evaluator in EVALUATORS):
        raise arguments.unknown_name(evaluator, "an evaluator or a function", EVALUATORS)


class Candidates:
    """What all candidates share: the data, the evaluator and the bits to keep."""

    def __init__(self, workload: Workload, evaluator: Evaluator, threads: int) -> None:
        self.workload, self.evaluator, self.threads = workload, evaluator, threads

    def candidate(self, schedule: Schedule) -> Compiled:
        flush = self.workload.layer.recurrence.flush_subnormals
        # Losers would crowd the kernels in use out of the disk cache.
        data = self.workload.recompiled(schedule=schedule, cache=False, flush_subnormals=flush)
        return Compiled(self, data)

    @cached_property
    def expected(self) -> list[np.ndarray]:
        return _results(self.workload, self.threads)


class Compiled:
    def __init__(self, shared: Candidates, workload: Workload) -> None:
        self._shared, self._workload = shared, workload

    def code(self) -> Hashable:
        # A choice that changes only a kernel which is not timed could win by noise alone.
        evaluator = self._shared.evaluator
        kernels = [None if callable(evaluator) else "step" if evaluator == "step" else "run"]
        kernels += [] if self._workload.batch is None else ["batch"]
        return tuple(map(self._workload.layer.recurrence.source, kernels))

    def cost(self) -> float:
        evaluator, workload = self._shared.evaluator, self._workload
        effort = _SECONDS_A_MEASUREMENT, self._shared.threads
        if callable(evaluator):
            cost = evaluator(workload.layer)
            if not isinstance(cost, Real):
                raise UsageError(f"an evaluator must return a number, not {type(cost).__name__}")
            return math.inf if math.isnan(cost) else float(cost)
        if evaluator == "step":
            return float(np.median(timing.step_samples(workload, *effort)))
        return timing.prefill_time(workload, *effort) / workload.tokens

    def keeps_bits(self) -> bool:
        results = _results(self._workload, self._shared.threads)
        pairs = zip(results, self._shared.expected, strict=True)
        return not any(differing_bits(got, expected).any() for got, expected in pairs)


def _results(workload: Workload, threads: int) -> list[np.ndarray]:
    """The rows and the final state of `run`, then of `step`."""
    layer, ran, stepped = workload.layer, workload.new_state(), workload.new_state()
    rows = layer.run(ran, *workload.inputs, threads=threads)
    steps = [
        layer.step(stepped, *workload.token(number), threads=threads)
        for number in range(workload.tokens)
    ]
    return [rows, *ran.to_dict().values(), np.array(steps), *stepped.to_dict().values()]
