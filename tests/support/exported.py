"""Exports a layer or a recurrence, builds it with c/driver.c, and runs it."""

import math
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from recir.api.internal import core_of

DRIVER = Path(__file__).with_name("c") / "driver.c"
STRICT = "-Wall -Wextra -Wpedantic -Wshadow -Werror"
_WASM = "-nostdlib -Wl,--no-entry"


class Toolchain(NamedTuple):
    compiler: tuple[str, ...]
    flags: str = "-O2"
    runner: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # further programs

    @property
    def lacks(self):
        """The name of something that it needs and this machine does not have, or None."""
        if sys.platform == "win32":
            return "a POSIX system"
        if "ziglang" in self.compiler and not find_spec("ziglang"):
            return "ziglang"
        programs = (self.compiler[0], *self.runner[:1], *self.needs)
        return next((name for name in programs if not shutil.which(name)), None)

    def with_flags(self, flags):
        return self._replace(flags=f"{self.flags} {flags}")

    def build(self, *arguments):
        command = [*self.compiler, *STRICT.split(), *self.flags.split(), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode or done.stderr:
            raise BuildError(f"{' '.join(command)}\n{done.stderr[:3000]}")


class BuildError(AssertionError):
    pass


IS_X86 = platform.machine() in ("x86_64", "AMD64")
NATIVE = "-march=native" if IS_X86 else "-mcpu=native"
_NODE = ("node", str(DRIVER.with_suffix(".js")))
_ARM_GCC = "aarch64-linux-gnu-gcc"
TOOLCHAINS = {
    "gcc": Toolchain(("gcc",), f"-O2 {NATIVE}"),
    "clang": Toolchain(("clang",), f"-O2 {NATIVE}"),
    "gcc-baseline": Toolchain(("gcc",), "-O2 -std=c11"),
    "clang-baseline": Toolchain(("clang",), "-O2 -std=c11"),
    "gcc-O0": Toolchain(("gcc",), f"-O0 {NATIVE}"),
    "clang-O0": Toolchain(("clang",), "-O0"),
    "gcc-O3": Toolchain(("gcc",), f"-O3 {NATIVE} -std=gnu11"),
    "clang-O3": Toolchain(("clang",), f"-O3 {NATIVE} -std=gnu11"),
    "gcc-16-lanes": Toolchain(("gcc",), "-O1 -DRECIR_LANES=16 -Wno-psabi"),
    "gcc-sanitized": Toolchain(("gcc",), "-O1 -fsanitize=address,undefined"),
    "g++": Toolchain(("g++", "-x", "c++"), f"-Os {NATIVE} -std=c++11"),
    "clang++": Toolchain(("clang++", "-x", "c++"), f"-O1 {NATIVE} -std=c++17"),
    "aarch64-gcc": Toolchain((_ARM_GCC,), "-O2 -static", ("qemu-aarch64",)),
    "aarch64-clang": Toolchain(
        ("clang", "--target=aarch64-linux-gnu"), "-O2 -static", ("qemu-aarch64",), (_ARM_GCC,)
    ),
    "wasm": Toolchain(("clang", "--target=wasm32"), f"-O2 -msimd128 {_WASM}", _NODE, ("wasm-ld",)),
    "wasm-scalar": Toolchain(("clang", "--target=wasm32"), f"-O1 {_WASM}", _NODE, ("wasm-ld",)),
}


def needed(toolchain):
    """The toolchain, or else the test is skipped."""
    if toolchain.lacks:
        pytest.skip(f"needs {toolchain.lacks}")
    return toolchain


class Result(NamedTuple):
    selftest: int
    passes: list  # rows `[T, w]` and the final state by tensor, for each way of running


def run_layer(layer, inputs, toolchain=TOOLCHAINS["gcc"]):
    """The passes are by `step` and by `run`, from the initial state."""
    with tempfile.TemporaryDirectory() as folder:
        source = layer.export(folder, "model")[1]
        return drive(source, toolchain, layer.recurrence, inputs)


def run_recurrence(rec, weights, inputs, toolchain=TOOLCHAINS["gcc"]):
    """One pass. `weights` is a list in the order of `rec.weights`."""
    with tempfile.TemporaryDirectory() as folder:
        return drive(rec.export(folder, "op")[1], toolchain, rec, inputs, weights)


def drive(source, toolchain, rec, inputs, weights=None):
    """Asks with the number of tokens, the inputs and any weights; the answer is a `Result`."""
    program, tokens = source.with_suffix(".out"), len(inputs[0])
    options = ["-DOWNED"] * (weights is not None) + ["-lm"] * (toolchain.runner != _NODE)
    toolchain.build(f"-I{source.parent}", source, DRIVER, "-o", program, *options)

    given = ([tokens], *inputs, *(weights or ()))
    request = np.concatenate([np.asarray(array, np.float32).ravel() for array in given])
    shapes = [(tokens, rec.out_width), *(record.shape for record in rec.state)]
    types = [
        np.dtype("f4"),
        *(np.dtype("i8" if s.is_integer else "f4") for s in core_of(rec).node.states),
    ]
    sizes = [math.prod(shape) * t.itemsize // 4 for shape, t in zip(shapes, types, strict=True)]
    count = 2 if weights is None else 1
    command = [*toolchain.runner, str(program), str(len(request) + 1 + count * sum(sizes))]
    done = subprocess.run(command, input=request.tobytes(), capture_output=True)
    assert not (done.returncode or done.stderr), f"{done.returncode}: {done.stderr.decode()[:3000]}"

    answer, passes = np.frombuffer(done.stdout, np.float32), []
    for numbers in answer[1:].reshape(count, -1):
        parts = np.split(numbers, np.cumsum(sizes[:-1], dtype=int))
        rows, *states = map(np.reshape, map(np.ndarray.view, map(np.copy, parts), types), shapes)
        passes.append((rows, {r.name: s for r, s in zip(rec.state, states, strict=True)}))
    return Result(int(answer[0]), passes)
