"""The figures of one benchmark."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recir.api.internal import node_of
from recir.tools.bench import timing
from recir.tools.bench.shares import Share, step_shares
from recir.tools.workload import Workload

_MICROSECONDS = 1e6


@dataclass(kw_only=True)
class Measurement:
    """A time for a token covers all streams of a batch."""

    name: str
    sizes: dict[str, Any]  # as `--set` names them
    index: dict[str, int]
    backend: str
    batch: int | None
    threads: int
    tokens: int
    data: str
    compile_s: float
    compile_from: str
    compile_loaded_numba: bool
    step_median_us: float
    step_p99_us: float
    step_samples: int
    prefill_us_per_token: float
    reference_step_us: float | None = None
    reference_ratio: float | None = None
    grad_us_per_token: float | None = None
    grad_ratio: float | None = None
    hazards: list[str] = field(default_factory=list)
    profile: list[Share] | None = None
    step_change: float | None = None  # from an earlier run: 0.1 is 10% slower
    prefill_change: float | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    seconds: float  # for each figure
    threads: int = 1
    reference: bool = True
    grad: bool = False
    profile: bool = False


def measure(
    workload: Workload,
    settings: Settings,
    *,
    name: str,
    sizes: dict[str, Any],
    data: str,
    compiled: timing.CompileTime,
) -> Measurement:
    rec = workload.layer.recurrence
    per_token = _MICROSECONDS / workload.tokens
    steps = timing.step_samples(workload, settings.seconds, settings.threads) * _MICROSECONDS
    found = Measurement(
        name=name,
        sizes=sizes,
        index={index.name: index.size for index in node_of(rec).indices},
        backend=rec.backend,
        batch=workload.batch,
        threads=settings.threads,
        tokens=workload.tokens,
        data=data,
        compile_s=compiled.seconds,
        compile_from=compiled.origin,
        compile_loaded_numba=compiled.loaded_numba,
        step_median_us=float(np.median(steps)),
        step_p99_us=float(np.percentile(steps, 99)),
        step_samples=len(steps),
        prefill_us_per_token=timing.prefill_time(workload, settings.seconds, settings.threads)
        * per_token,
        hazards=list(dict.fromkeys(workload.hazards())),
    )
    if settings.reference and rec.backend != "reference":
        slow = timing.step_samples(workload.recompiled(backend="reference"), settings.seconds / 2)
        found.reference_step_us = float(np.median(slow)) * _MICROSECONDS
        found.reference_ratio = found.reference_step_us / found.step_median_us
    if settings.grad:
        both = timing.gradient_time(workload, settings.seconds, settings.threads) * per_token
        found.grad_us_per_token, found.grad_ratio = both, both / found.prefill_us_per_token
    if settings.profile:
        token = [row if workload.batch is None else row[0] for row in workload.token(0)]
        found.profile = step_shares(workload.layer, token, settings.seconds)
    return found
