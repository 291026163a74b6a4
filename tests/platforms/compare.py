"""Checks that another Python gets this one's bits from a sample of every kind of kernel.

    python tests/platforms/compare.py tests/platforms/python-arm64 [--only NAME... | --cells]

With no Python given, it prints its own digests.
"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

sys.path.extend(
    str(Path(__file__).absolute().parents[2] / f) for f in ("tests/support", "tests", "")
)

import digests
import numpy as np
from digests import noise
from kernel_kinds import KINDS

import recir

MATH = ["exp", "log", "tanh", "erf", "sin", "cos", "log1p", "floor", "1.5 ^ "]


def cell(name, way, size="small", **options):
    layer, inputs = digests.layer_and_inputs(digests.CASES[f"{size}/{name}"], **options)
    return way(layer, inputs)


def math():
    """On floats of every size, subnormals too."""
    node = {
        "dialect": "recir-1",
        "in": ["x"],
        "index": {"i": 36},
        "inputs": ["v[i]"],
        "readout": [f"y{n}[i] = {function}(v[i])" for n, function in enumerate(MATH)],
    }
    layer = recir.compile(node).bind()
    anything = (np.arange(36 * 512, dtype=np.uint32) * np.uint32(2654435761)).view("f4")
    rows = np.concatenate([anything.reshape(-1, 36), noise("x", (512, 36), -40, 40)])
    return [layer.run(layer.init(), rows)]


def both_ways(layer, inputs):
    return digests.run(layer, inputs) + digests.step(layer, inputs)


def kind(name):
    return both_ways(*KINDS[name]())


def masked(layer, inputs):
    mask = noise("mask", (len(inputs[0]),)) > 0
    return [layer.run(layer.init(), *inputs, mask=mask, reverse=True)]


def threaded(layer, inputs):
    state = layer.init()
    rows = layer.run(state, *inputs, threads=2)
    return [rows, layer.step(state, *(x[0] for x in inputs), threads=2)]


def in_njit(layer, inputs):
    import numba

    import recir.njit

    recir.njit.register()
    state, step = layer.init(), numba.njit(lambda layer, state, x: layer.step(state, x))
    return [step(layer, state, x) for x in inputs[0]]


SAMPLE = {
    "step": lambda: cell("lstm", digests.step),
    "run": lambda: cell("mamba1", digests.run),
    "batch": lambda: cell("biquad", digests.batch),
    "vjp": lambda: cell("gla", digests.vjp),
    "flushing": lambda: cell("ema", digests.run, flush_subnormals=True),
    "mask": lambda: cell("mamba1", masked),
    "threads": lambda: cell("gru", threaded, "production"),
    "njit": lambda: cell("lstm", in_njit),
    "math": math,
    **{name: partial(kind, name) for name in KINDS},
}
CELLS = {name: partial(cell, name, both_ways) for name in recir.cells.names()}
CHECKS = SAMPLE | CELLS


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("python", nargs="?")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(SAMPLE), metavar="NAME")
    parser.add_argument(
        "--cells", dest="only", action="store_const", const=list(CELLS), help="every cell instead"
    )
    options = parser.parse_args()
    lines = (f"{name} {digests.digest(CHECKS[name]())}" for name in options.only)
    if options.python is None:
        for line in lines:
            print(line, flush=True)  # so that a crash loses only what comes after it
        return 0
    ours = list(lines)
    command = [options.python, __file__, "--only", *options.only]
    # Under Wine, Python starts only if its three standard streams are pipes or a terminal.
    done = subprocess.run(command, input="", capture_output=True, text=True)
    sys.stderr.write(done.stderr)
    theirs = done.stdout.splitlines()
    for name, line in zip(options.only, ours, strict=True):
        verdict = "the same bits" if line in theirs else "FAILED"
        print(f"{Path(options.python).name}  {name:26}{verdict}")
    return theirs != ours or done.returncode != 0


if __name__ == "__main__":
    sys.exit(main())
