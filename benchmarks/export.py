"""Times exported C with external weights against embedded ones, and a plain build against one for
x86-64-v3. With external weights it is a second set of them that runs, packed by the C code.

With --wasm, it times the plans of the targets wasm and native as WebAssembly, under Node.js.

python -m benchmarks.export [AMP_FILE ...] [--compilers gcc clang] [--rounds 20] [--wasm]
"""

import argparse
import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import recir

from .measuring import Call, WrongResult, aligned, cpu_name, pointer, pointers, timed
from .targets import wavenet

BLOCK = 64  # samples in a call
MODELS = ("WaveNet", "LSTM of 40")
LSTM = {
    "version": "0.7.0",
    "architecture": "LSTM",
    "config": {"input_size": 1, "hidden_size": 40, "num_layers": 1},
}
TUNED = "-march=x86-64-v3"
BUILDS = {
    "embedded": ("embedded", TUNED),
    "external": ("external", TUNED),
    "plain": ("embedded", ""),
    "SSE2": ("embedded", "-DRECIR_LANES=4"),
}


def captures(model: str, flushes: bool) -> list[recir.Layer]:
    """Two layers of one architecture."""
    rng = np.random.default_rng(0)
    if model == "WaveNet":
        rec = recir.compile(wavenet.node(), flush_subnormals=flushes)
        first = rec.bind({w.tensor: rng.uniform(-0.2, 0.2, w.shape) for w in rec.weights})
    else:
        weights = rng.uniform(-0.2, 0.2, 160 * 42 + 3 * 40 + 1).tolist()
        file = LSTM | {"weights": weights} if model in MODELS else model
        first = recir.amp.load(file, flush_subnormals=flushes)
    return [first, first.recurrence.bind({name: 0.9 * w for name, w in first.weights.items()})]


def built(layers: list[recir.Layer], compiler: str, weights: str, flags: str) -> Call:
    """A call for one block, whose first rows have been held to Python's."""
    with tempfile.TemporaryDirectory() as folder:
        source, shared = layers[0].export(folder, weights=weights)[1], Path(folder, "model.so")
        command = [compiler, "-O2", *flags.split(), "-fPIC", "-shared", source, "-o", shared]
        subprocess.run(command, check=True)
        library = ctypes.PyDLL(str(shared))
    memory = [aligned(np.zeros(library.model_state_bytes()), np.uint8)]
    layer = layers[weights == "external"]
    if weights == "external":
        memory.insert(0, aligned(np.zeros(library.model_weights_bytes()), np.uint8))
        tensors = [aligned(layer.weights[w.tensor]) for w in layer.recurrence.weights]
        library.model_pack(pointer(memory[0]), pointers(tensors))
    library.model_init(*map(pointer, memory))
    x, out = aligned(np.sin(np.arange(BLOCK) / 9)[:, None]), aligned(np.zeros((BLOCK, 1)))
    arguments = *map(pointer, memory), pointers([x]), pointer(out), ctypes.c_size_t(BLOCK)
    call = partial(library.model_run, *arguments)
    call()
    if not np.array_equal(out, layer.run(layer.init(), x)):
        raise WrongResult(f"{compiler} {flags}, with {weights} weights")
    return call


def as_webassembly(name: str) -> None:
    layer = captures(name, flushes=False)[0]
    flags = "--target=wasm32 -O2 -msimd128 -nostdlib -Wl,--no-entry,--export-all"
    with tempfile.TemporaryDirectory() as folder:
        modules = [Path(folder, f"{target}.wasm") for target in ("wasm", "native")]
        for module in modules:
            source = layer.export(folder, target=module.stem)[1]
            subprocess.run(["clang", *flags.split(), source, "-o", module], check=True)
        command = ["node", "--no-liftoff", Path(__file__).with_name("export_wasm.js"), str(BLOCK)]
        ours, native = map(float, subprocess.check_output([*command, *modules]).split())
    print(f"{name}: {1000 * ours / BLOCK:.0f} ns a sample, {native / ours:.2f}x the native plan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="AMP_FILE")
    parser.add_argument("--compilers", nargs="+", default=["gcc", "clang"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--wasm", action="store_true")
    options = parser.parse_args()
    if options.wasm:
        for name in options.models:
            as_webassembly(name)
        return
    print(f"{cpu_name()}, in blocks of {BLOCK}. Speeds are against the first build.\n")
    print("| Model | Compiler | Embedded, ns a sample | External | Plain | SSE2 alone |")
    print("|---|---|---:|---:|---:|---:|")
    for name in options.models:
        layers = captures(name, flushes=True)
        for compiler in options.compilers:
            calls = [built(layers, compiler, *build) for build in BUILDS.values()]
            first, *others = timed(*calls, rounds=options.rounds)
            ratios = " | ".join(f"{first / other:.2f}x" for other in others)
            print(f"| {Path(name).name} | {compiler} | {1000 * first / BLOCK:.0f} | {ratios} |")


if __name__ == "__main__":
    main()
