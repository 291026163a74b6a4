"""What the benchmarks share: clocks, aligned memory, and C called through ctypes."""

import ctypes
import json
import os
import platform
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Call = Callable[[], object]
Clock = Callable[[], float]

STRICT = "-O3 -ffp-contract=off"  # C that rounds as it is written
EXPORT_FLAGS = ("-O2", "-march=native")


class WrongResult(Exception):
    """One side did not compute the workload, so its time would mean nothing."""


def aligned(values: ArrayLike, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A C-contiguous copy that starts on a cache line."""
    source = np.asarray(values, dtype)
    raw = np.empty(source.nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    copy = raw[start : start + source.nbytes].view(dtype).reshape(source.shape)
    copy[...] = source
    return copy


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    flags = facts.get("flags", "").split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    model = f"family {facts.get('cpu family')}, model {facts.get('model')}"
    return f"{facts['model name']} ({model}, {vectors})"


def pin(core: int | None = None) -> int | None:
    """On Linux, puts every thread of this process, and so all later ones, on one core."""
    if not hasattr(os, "sched_setaffinity"):
        return None
    core = max(os.sched_getaffinity(0)) if core is None else core
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})
    return core


def best_seconds(call: Call, budget: float = 0.06, clock: Clock = time.perf_counter) -> float:
    """Seconds per call: the best of the batches, about 1 ms each, that fit in the budget."""
    timer, end, calls = timeit.Timer(call, timer=clock), clock() + budget, 1
    while (fastest := timer.timeit(calls)) < 1e-3:
        calls *= 2
    while clock() < end:
        fastest = min(fastest, timer.timeit(calls))
    return fastest / calls


def timed(*calls: Call, rounds: int = 5, clock: Clock = time.thread_time) -> list[float]:
    """Microseconds for each call. They take turns, so that a noisy spell hits them alike.

    The default clock leaves out the time of other processes, and of other threads too.
    """
    times = [[best_seconds(call, 0.03, clock) * 1e6 for call in calls] for _ in range(rounds)]
    return np.min(times, axis=0).tolist()


def least_times(*calls: Call, rounds: int, seconds: float = 0) -> np.ndarray:
    """The least processor seconds of each long call, which alternates with the others.

    There are at least `rounds` turns, and more until `seconds` have passed.
    """
    least, end = np.full(len(calls), np.inf), time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < end:
        for number, call in enumerate(calls):
            began = time.thread_time()
            call()
            least[number] = min(least[number], time.thread_time() - began)
        rounds -= 1
    return least


def in_turn(calls: Sequence[Call]) -> Call:
    """One call that makes all of these, and returns the last one's result."""

    def each() -> object:
        for call in calls:
            result = call()
        return result

    return each


def pointer(array: np.ndarray | ctypes.Array) -> object:
    """An argument that ctypes passes without converting it, and that keeps the array alive."""
    return ctypes.byref((ctypes.c_char * 0).from_buffer(array))


def pointers(arrays: Sequence[np.ndarray]) -> object:
    """A table of arrays as such an argument."""
    table = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    table.arrays = arrays
    return pointer(table)


@cache
def c_library(source: Path, flags: str) -> ctypes.PyDLL:
    """Built by gcc for this CPU. Its calls keep the GIL, as the JIT's short ones do."""
    with tempfile.TemporaryDirectory() as folder:
        compiled, shared = Path(folder, "kernels.o"), Path(folder, "kernels.so")
        options = [*flags.split(), "-march=native", "-fPIC"]
        subprocess.run(["gcc", *options, "-c", source, "-o", compiled], check=True)
        # Linked without -Ofast, which would turn on flush-to-zero for the whole process.
        subprocess.run(["gcc", "-shared", compiled, "-o", shared, "-lm"], check=True)
        return ctypes.PyDLL(str(shared))


def bounds() -> ctypes.PyDLL:
    return c_library(Path(__file__).with_name("bounds.c"), STRICT)


class Exported:
    """A layer's exported C, built for this CPU with ordinary flags."""

    def __init__(self, layer, compiler: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            _, source = layer.export(folder, "model")
            shared = Path(folder, "model.so")
            command = [compiler, *EXPORT_FLAGS, "-fPIC", "-shared", source, "-o", shared]
            subprocess.run(command, check=True)
            self.library = ctypes.PyDLL(str(shared))
        self.library.model_step.restype = self.library.model_run.restype = None

    def init(self) -> np.ndarray:
        state = aligned(np.zeros(self.library.model_state_bytes(), np.uint8), np.uint8)
        self.library.model_init(pointer(state))
        return state

    def call(self, state: np.ndarray, inputs: Sequence[np.ndarray], out: np.ndarray) -> Call:
        """A step if `out` is one row, and otherwise a run."""
        arguments = pointer(state), pointers(inputs), pointer(out)
        if out.ndim == 1:
            return partial(self.library.model_step, *arguments)
        return partial(self.library.model_run, *arguments, ctypes.c_size_t(len(out)))


def summarise(rows: dict[str, dict], path: Path | None) -> int:
    """Prints the mean speed-up and saves the rows. The exit code is 1 unless every row has one."""
    gains = [row["speed-up"] for row in rows.values() if "speed-up" in row]
    if gains:
        print(f"geometric mean {statistics.geometric_mean(gains):.2f}, on {cpu_name()}")
    if path:
        path.write_text(json.dumps(rows, indent=1))
    return int(not gains or len(gains) < len(rows))
