"""recir's exported C, built for this CPU with ordinary flags and called through ctypes."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

import recir

from ..runner import Absent, Runner, loader
from ..workloads import Workload, aligned, workloads

FLAGS = ("-O2", "-march=native")


def version(compiler: str) -> str:
    if not shutil.which(compiler):
        raise Absent(f"{compiler} is not on the PATH")
    asked = [compiler, "-dumpfullversion" if compiler == "gcc" else "-dumpversion"]
    return f"{compiler} {subprocess.check_output(asked, text=True).strip()}"


@cache
def _library(name: str, compiler: str) -> ctypes.PyDLL:
    """Its calls keep the GIL, as the JIT's short ones do."""
    workload = workloads()[name]
    with tempfile.TemporaryDirectory() as folder:
        _, source = recir.compile(workload.node).bind(workload.weights).export(folder, "model")
        shared = Path(folder, "model.so")
        subprocess.run([compiler, *FLAGS, "-fPIC", "-shared", source, "-o", shared], check=True)
        return ctypes.PyDLL(str(shared))


def _address(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def build(workload: Workload, tokens: int, compiler: str) -> Runner:
    library = _library(workload.name, compiler)
    state = aligned(np.zeros(library.model_state_bytes()), np.uint8)
    library.model_init(_address(state))
    tensors = [aligned(workload.state[s.name]) for s in recir.compile(workload.node).state]

    def copied(copy: ctypes._CFuncPtr) -> list[np.ndarray]:
        for number, tensor in enumerate(tensors):
            copy(_address(state), ctypes.c_size_t(number), _address(tensor))
        return tensors

    copied(library.model_write_state)
    inputs, out = workload.input_buffers(tokens), workload.output_buffer(tokens)
    rows = (ctypes.c_void_p * len(inputs))(*map(_address, inputs.values()))
    function = library.model_step if tokens == 1 else library.model_run
    function.restype = None
    # ctypes passes what `byref` makes without converting it.
    arguments = [
        ctypes.byref(ctypes.c_char.from_buffer(memory)) for memory in (state, rows, out)
    ] + [ctypes.c_size_t(tokens)] * (tokens > 1)
    run = partial(function, *arguments)
    return Runner(
        run, loader(inputs), lambda _: out.copy(), lambda: copied(library.model_read_state)
    )
