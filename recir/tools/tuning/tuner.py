"""`recir.tune`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from recir.api import arguments
from recir.api.internal import core_of, node_of
from recir.api.recurrence import Recurrence
from recir.errors import UsageError
from recir.progress import progress_bar
from recir.schedule import Schedule
from recir.tools.tuning.candidates import Candidates, Evaluator, check_evaluator
from recir.tools.tuning.search import Outcome, Search, Trial
from recir.tools.workload import Workload, generated

DEFAULT_BUDGET = 30.0

Progress = bool | Callable[[Trial], object] | None


def tune(
    rec: Recurrence,
    evaluator: Evaluator = "step",
    *,
    budget: float = DEFAULT_BUDGET,
    weights: Any = None,
    inputs: Sequence[Any] | None = None,
    batch: int | None = None,
    threads: int = 1,
    progress: Progress = None,
) -> Schedule:
    """The best schedule found in about `budget` seconds, for `recir.compile(schedule=...)`.

    `evaluator` is "step", "prefill", or a function from a `Layer` to a cost, lower being better.
    `weights` (as for `bind`) and `inputs` (as for `run`) are generated where they are not given.
    `progress` forces the bar on or off, or is a function that gets each trial.
    """
    check_request(rec, evaluator, budget)
    if not isinstance(inputs, list | tuple | None):
        raise UsageError("inputs must be a list with one array for each of the node's inputs")
    threads = arguments.thread_count(threads)
    if progress is not None and not callable(progress):
        progress = arguments.flag(progress, "progress")
    batch = None if batch is None else arguments.whole_number(batch, "batch", 1)
    workload = generated(rec, None if weights is None else rec.bind(weights), inputs, batch=batch)
    if batch not in (None, workload.batch):
        raise UsageError(f"batch is {batch}, but the inputs are not [{batch}, T, w]")
    return search_schedules(workload, evaluator, budget, threads, progress).schedule


def check_request(rec: Recurrence, evaluator: Evaluator, budget: float) -> None:
    if not isinstance(rec, Recurrence):
        raise UsageError(f"tune takes what `recir.compile` returns, not {type(rec).__name__}")
    if rec.backend != "numba":
        raise UsageError("the reference backend has no schedule to tune")
    check_evaluator(evaluator)
    if not isinstance(budget, Real) or not budget >= 0:
        raise UsageError(f"budget must be a number of seconds from 0 up, not {budget!r}")


def search_schedules(
    workload: Workload, evaluator: Evaluator, budget: float, threads: int, progress: Progress
) -> Outcome:
    from recir.runtime.kernels import schedule_choices

    if not workload.inputs[0].size:
        raise UsageError("tuning needs at least one token")
    rec = workload.layer.recurrence
    shown = False if callable(progress) or math.isinf(budget) else progress
    with progress_bar("tuning", budget, shown) as advance:
        search = Search(
            Candidates(workload, evaluator, threads).candidate,
            schedule_choices(node_of(rec)),
            budget,
            progress if callable(progress) else lambda trial: advance(trial.elapsed),
        )
        outcome = search.run(dataclasses.replace(rec.schedule, node=None))
    pinned = dataclasses.replace(outcome.schedule, node=core_of(rec).fingerprint)
    return dataclasses.replace(outcome, schedule=pinned)
