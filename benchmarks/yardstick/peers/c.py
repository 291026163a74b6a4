"""The loop nests of loops.c, compiled by gcc for this CPU and called through ctypes."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

from ...measuring import c_library, pointers
from ..runner import Absent, Runner, loader
from ..workloads import Workload


def version() -> str:
    if not shutil.which("gcc"):
        raise Absent("gcc is not on the PATH")
    return "gcc " + subprocess.check_output(["gcc", "-dumpfullversion"], text=True).strip()


def build(workload: Workload, tokens: int, flags: str) -> Runner:
    inputs, out = workload.input_buffers(tokens), workload.output_buffer(tokens)
    state = workload.state_buffers()
    arrays = [*inputs.values(), *workload.weights.values(), *state, out]
    function = getattr(c_library(Path(__file__).with_name("loops.c"), flags), workload.name)
    function.restype = None
    run = partial(function, pointers(arrays), tokens)
    return Runner(run, loader(inputs), lambda _: out.copy(), lambda: state)
