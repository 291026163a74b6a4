"""Exports a layer or a recurrence, builds it with c/driver.c, and runs it."""

import ctypes
import math
import platform
import re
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
_BOARD_FLOATS = 2**18  # a board has 4 MiB, so a larger job goes to a Cortex-A7
_HARMLESS = re.compile("^qemu-[a-z0-9_-]+: warning: ")
_ISO = "-std=c11 -pedantic-errors"
# They link nothing else, not even the compiler's own library.
_BARE = f"{_ISO} -ffreestanding -nostdlib -static -fno-pic -Wl,--build-id=none"


class Toolchain(NamedTuple):
    compiler: tuple[str, ...]
    flags: str = "-O2"
    runner: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # further programs
    target: str = "native"  # of the exports that it builds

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
_CLANG_WASM = ("clang", "--target=wasm32")
_ARM_GCC = "aarch64-linux-gnu-gcc"
_M4 = "-mthumb -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard"
_M7 = "-mthumb -mcpu=cortex-m7 -mfpu=fpv5-d16 -mfloat-abi=hard"
_A7 = "-marm -mcpu=cortex-a7 -mfpu=neon-vfpv4 -mfloat-abi=hard"
_RV32 = "-march=rv32imafc -mabi=ilp32f -mno-relax"
_CLANG_ARM, _GCC_ARM = ("clang", "--target=arm-none-eabi"), ("arm-linux-gnueabihf-gcc",)
_CLANG_RISCV = ("clang", "--target=riscv32-none-elf")


def _bare(compiler, flags, *runner):
    linker = ("ld.lld",) * ("clang" in compiler)
    return Toolchain(compiler, f"{flags} {_BARE}", runner, linker, "scalar")


def _board(compiler, flags, board):
    options = f"-M {board} -display none -serial none -monitor none -nic none -semihosting -kernel"
    return _bare(compiler, flags, "qemu-system-arm", *options.split())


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
    "g++": Toolchain(("g++", "-x", "c++"), "-Os -std=c++11"),
    "clang++": Toolchain(("clang++", "-x", "c++"), f"-O1 {NATIVE} -std=c++17"),
    "aarch64-gcc": Toolchain((_ARM_GCC,), "-O2 -static", ("qemu-aarch64",)),
    "aarch64-clang": Toolchain(
        ("clang", "--target=aarch64-linux-gnu"), "-O2 -static", ("qemu-aarch64",), (_ARM_GCC,)
    ),
    "wasm": Toolchain(_CLANG_WASM, f"-O2 -msimd128 {_WASM}", _NODE, ("wasm-ld",)),
    "web": Toolchain(_CLANG_WASM, f"-O2 -msimd128 {_WASM}", _NODE, ("wasm-ld",), "wasm"),
    "wasm-scalar": Toolchain(_CLANG_WASM, f"-O1 {_WASM}", _NODE, ("wasm-ld",)),
    "gcc-iso": Toolchain(("gcc",), f"-O2 {_ISO} -fsanitize=undefined", target="scalar"),
    "clang-iso": Toolchain(("clang",), f"-O1 {_ISO} -DRECIR_SOFT_DOUBLE=1", target="scalar"),
    "tcc": Toolchain(("tcc",), "-std=c11", target="scalar"),
    "cortex-m4-clang": _board(_CLANG_ARM, f"-Os {_M4}", "mps2-an386"),
    "cortex-m4-gcc": _board(_GCC_ARM, f"-Os {_M4}", "mps2-an386"),
    "cortex-m7-gcc": _board(_GCC_ARM, f"-O2 {_M7}", "mps2-an500"),
    "arm-clang": _bare(_CLANG_ARM, f"-O2 {_A7}", "qemu-arm"),
    "arm-gcc": _bare(_GCC_ARM, f"-O3 {_A7}", "qemu-arm"),
    "riscv-clang": _bare(_CLANG_RISCV, f"-Oz {_RV32}", "qemu-riscv32"),
}


if IS_X86:
    for _name in ("gcc", "clang"):
        _oldest = "qemu-x86_64", "-cpu", "Opteron_G1"
        TOOLCHAINS[f"{_name}-sse2"] = Toolchain((_name,), "-O2 -static", _oldest)
PLAIN = TOOLCHAINS["gcc-baseline"].with_flags("-O0")


def needed(toolchain):
    """The toolchain, or else the test is skipped."""
    if toolchain.lacks:
        pytest.skip(f"needs {toolchain.lacks}")
    return toolchain


def loaded(source, toolchain=PLAIN):
    needed(toolchain).build("-shared", "-fPIC", source, "-o", source.with_suffix(".so"))
    return ctypes.CDLL(str(source.with_suffix(".so")))


def pointers(*arrays):
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


def output_of(folder, program, *sources, toolchain=PLAIN):
    (folder / "main.c").write_text(program)
    needed(toolchain).build(folder / "main.c", *sources, "-o", folder / "main")
    return subprocess.run(folder / "main", capture_output=True, check=True).stdout


class Result(NamedTuple):
    selftest: int
    passes: list  # rows `[T, w]` and the final state by tensor, for each way of running
    stack: int  # the most bytes that a call took; 0 for a build that is not optimised


def run_layer(layer, inputs, toolchain=TOOLCHAINS["gcc"], weights="embedded"):
    """The passes are by `step` and by `run`, from the initial state."""
    with tempfile.TemporaryDirectory() as folder:
        source = layer.export(folder, "model", weights=weights, target=toolchain.target)[1]
        return drive(source, toolchain, layer.recurrence, inputs, tensors_of(layer))


def run_recurrence(rec, weights, inputs, toolchain=TOOLCHAINS["gcc"]):
    """One pass. `weights` is a list in the order of `rec.weights`."""
    with tempfile.TemporaryDirectory() as folder:
        return drive(owned_source(rec, folder, toolchain.target), toolchain, rec, inputs, weights)


def owned_source(rec, folder, target):
    return rec.export(folder, "op", target="native" if target == "wasm" else target)[1]


def tensors_of(layer):
    """Its weights, in the order of `rec.weights`."""
    names = (w.tensor.replace("{i}", str(layer.application)) for w in layer.recurrence.weights)
    return [np.ascontiguousarray(layer.weights[name]) for name in names]


def drive(source, toolchain, rec, inputs, tensors):
    """Asks with the number of tokens, the inputs and any weights; the answer is a `Result`.

    It has one pass for the export `op`. External weights go both as their file and as `tensors`.
    """
    folder, tokens, is_owned = source.parent, len(inputs[0]), source.stem == "op"
    given, options = [[tokens], *inputs], ["-DOWNED"] * is_owned
    if (block := source.with_suffix(".weights")).exists():
        given += [np.fromfile(block, np.float32), *tensors]
        options += ["-DPACKS"] * ("model_pack(" in source.with_suffix(".h").read_text())
    elif is_owned:
        given += tensors
    request = np.concatenate([np.asarray(array, np.float32).ravel() for array in given])
    records = core_of(rec).node.states
    shapes = [(tokens, rec.out_width), *(record.shape for record in records)]
    words = [1, *((3 if is_owned else 2) if record.is_integer else 1 for record in records)]
    sizes = [math.prod(shape) * each for shape, each in zip(shapes, words, strict=True)]
    count = 1 if is_owned else 2
    if "-kernel" in toolchain.runner and len(request) + count * sum(sizes) > _BOARD_FLOATS:
        toolchain = _bare(toolchain.compiler, f"-Os {_A7}", "qemu-arm")
    floats, is_bare = len(request) + 2 + count * sum(sizes), "-ffreestanding" in toolchain.flags
    if is_bare:
        options += [f"-DFLOATS={floats}", DRIVER.with_name("bare.c")]
        options += ["-T", DRIVER.with_name("cortex-m.ld")] * ("-kernel" in toolchain.runner)
        request.tofile(folder / "request")
    elif toolchain.runner != _NODE:
        options.append("-lm")
    program = source.with_suffix(".out")
    toolchain.build(f"-I{folder}", source, DRIVER, "-o", program, *options)

    command = [*toolchain.runner, str(program), *[str(floats)] * (not is_bare)]
    done = subprocess.run(
        command, input=request.tobytes(), capture_output=True, cwd=folder, timeout=300
    )
    complaints = [line for line in done.stderr.decode().splitlines() if not _HARMLESS.search(line)]
    assert not (done.returncode or complaints), f"{done.returncode}: {complaints[:30]}"

    output = (folder / "answer").read_bytes() if is_bare else done.stdout
    answer, passes = np.frombuffer(output, np.float32), []
    for numbers in answer[1:-1].reshape(count, -1):
        parts = np.split(numbers, np.cumsum(sizes[:-1], dtype=int))
        rows, *states = map(_decoded, parts, words, shapes)
        passes.append((rows, {r.name: s for r, s in zip(rec.state, states, strict=True)}))
    allowed = int(re.search(r"STACK_BYTES (\d+)", source.with_suffix(".h").read_text())[1])
    assert answer[-1] <= allowed, f"a call took {answer[-1]:.0f} bytes of stack, of {allowed}"
    return Result(int(answer[0]), passes, int(answer[-1]))


def _decoded(floats, words, shape):
    """An element of two words is a long long, and one of three has a limb in each."""
    if words == 3:
        return (2 ** np.int64([0, 21, 42]) @ floats.astype("i8").reshape(3, -1)).reshape(shape)
    return floats.copy().view("i8" if words == 2 else "f4").reshape(shape)
