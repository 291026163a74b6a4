"""The loop nests of loops.c, compiled by gcc for this CPU and called through ctypes."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

from ..runner import Absent, Runner, loader
from ..workloads import Workload


def version() -> str:
    if not shutil.which("gcc"):
        raise Absent("gcc is not on the PATH")
    return "gcc " + subprocess.check_output(["gcc", "-dumpfullversion"], text=True).strip()


@cache
def library(file_name: str, flags: str) -> ctypes.CDLL:
    source = Path(__file__).with_name(file_name)
    with tempfile.TemporaryDirectory() as folder:
        compiled, shared = Path(folder, "kernels.o"), Path(folder, "kernels.so")
        options = [*flags.split(), "-march=native", "-fPIC"]
        subprocess.run(["gcc", *options, "-c", source, "-o", compiled], check=True)
        # Linked without -Ofast, which would turn on flush-to-zero for the whole process.
        subprocess.run(["gcc", "-shared", compiled, "-o", shared, "-lm"], check=True)
        return ctypes.CDLL(str(shared))


def build(workload: Workload, tokens: int, flags: str) -> Runner:
    inputs, out = workload.input_buffers(tokens), workload.output_buffer(tokens)
    state = workload.state_buffers()
    arrays = [*inputs.values(), *workload.weights.values(), *state, out]
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    function = getattr(library("loops.c", flags), workload.name)
    function.restype = None
    run = partial(function, ctypes.byref(pointers), tokens)
    return Runner(run, loader(inputs), lambda _: out.copy(), lambda: state)
