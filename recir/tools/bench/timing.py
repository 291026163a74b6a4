"""The clocks. Each function warms its kernel up first, and returns seconds."""

from __future__ import annotations

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from recir.api.layer import Layer
from recir.api.state import State
from recir.errors import UsageError
from recir.tools.workload import Workload

_LEAST_SAMPLES = 3
_STEPS_IN_A_PASS = 512
_T = TypeVar("_T")


def step_samples(workload: Workload, seconds: float, threads: int = 1) -> np.ndarray:
    tokens = [workload.token(n) for n in range(min(workload.tokens, _STEPS_IN_A_PASS))]
    layer = workload.layer
    return samples_of(layer.step, layer, workload.new_state(), tokens, seconds, threads)


def samples_of(
    step: Callable[..., np.ndarray],
    layer: Layer,
    state: State,
    tokens: Sequence[Sequence[Any]],
    seconds: float,
    threads: int,
) -> np.ndarray:
    """The time of each call of `step` with `out=`, in passes that begin at the initial state."""
    layer.reset(state)
    out, clock = step(state, *tokens[0], threads=threads), time.perf_counter
    samples: list[float] = []
    deadline = clock() + seconds
    while True:
        layer.reset(state)
        for token in tokens:
            start = clock()
            step(state, *token, out=out, threads=threads)
            stop = clock()
            samples.append(stop - start)
            if stop >= deadline and len(samples) >= _LEAST_SAMPLES:
                return np.array(samples)


def prefill_time(workload: Workload, seconds: float, threads: int = 1) -> float:
    """The median time of a `run` over all of the tokens."""
    layer, state, out = workload.layer, workload.new_state(), workload.new_rows()
    layer.run(state, *workload.between(0, 2).inputs, threads=threads)
    return median_time(
        lambda: layer.run(state, *workload.inputs, out=out, threads=threads),
        seconds,
        before=lambda: layer.reset(state),
    )


def gradient_time(workload: Workload, seconds: float, threads: int = 1) -> float:
    """The median time of the forward and the backward pass over all of the tokens."""

    def forward_and_backward(part: Workload, dy: np.ndarray) -> None:
        part.layer.vjp(None, *part.inputs, threads=threads)[2](dy)

    start, dy = workload.between(0, 2), workload.new_rows() + 1
    forward_and_backward(start, dy[..., :2, :])
    return median_time(lambda: forward_and_backward(workload, dy), seconds)


class CompileTime(NamedTuple):
    seconds: float
    origin: str  # of the machine code: "cold", "partly cached", "cached" or "interpreted"
    loaded_numba: bool  # which a process does once, and which takes longer than most kernels


def compile_time(make: Callable[[], Layer], backend: str) -> CompileTime:
    """The time to make a layer and take its first step.

    Call it before anything else runs the node, since a process keeps its kernels.
    """

    def first_step() -> None:
        layer = make()
        zeros = [np.zeros(width, np.float32) for width in layer.recurrence.input_widths]
        with suppress(UsageError):  # a guard may refuse zeros, but the kernel is compiled by then
            layer.step(layer.init(), *zeros)

    return timed_compile(first_step, backend)[1]


def timed_compile(work: Callable[[], _T], backend: str) -> tuple[_T, CompileTime]:
    before, had_numba = _kernel_counts(backend), "numba" in sys.modules
    start = time.perf_counter()
    result = work()
    elapsed, new = time.perf_counter() - start, _kernel_counts(backend) - before
    origin = "cached" if backend == "numba" else "interpreted"
    if new["compiled"]:
        origin = "partly cached" if new["loaded"] else "cold"
    return result, CompileTime(elapsed, origin, "numba" in sys.modules and not had_numba)


def _kernel_counts(backend: str) -> Counter[str]:
    if backend != "numba":
        return Counter()
    from recir.runtime import jit

    return jit.counts.copy()


def median_time(
    work: Callable[[], object], seconds: float, before: Callable[[], object] = lambda: None
) -> float:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        before()
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
