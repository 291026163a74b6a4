"""recir's exported C, built for this CPU with ordinary flags and called through ctypes."""

import ctypes
import shutil
import subprocess
from functools import cache

import numpy as np

import recir

from ...measuring import Exported, aligned, pointer
from ..runner import Absent, Runner, loader
from ..workloads import Workload, workloads


def version(compiler: str) -> str:
    if not shutil.which(compiler):
        raise Absent(f"{compiler} is not on the PATH")
    asked = [compiler, "-dumpfullversion" if compiler == "gcc" else "-dumpversion"]
    return f"{compiler} {subprocess.check_output(asked, text=True).strip()}"


@cache
def _exported(name: str, compiler: str) -> Exported:
    workload = workloads()[name]
    return Exported(recir.compile(workload.node).bind(workload.weights), compiler)


def build(workload: Workload, tokens: int, compiler: str) -> Runner:
    exported = _exported(workload.name, compiler)
    library, state = exported.library, exported.init()
    tensors = [aligned(workload.state[s.name]) for s in recir.compile(workload.node).state]

    def copied(copy: ctypes._CFuncPtr) -> list[np.ndarray]:
        for number, tensor in enumerate(tensors):
            copy(pointer(state), ctypes.c_size_t(number), pointer(tensor))
        return tensors

    copied(library.model_write_state)
    inputs, out = workload.input_buffers(tokens), workload.output_buffer(tokens)
    run = exported.call(state, list(inputs.values()), out if tokens > 1 else out[0])
    return Runner(
        run, loader(inputs), lambda _: out.copy(), lambda: copied(library.model_read_state)
    )
