"""Checks that another Python gets this one's bits from a sample of every kind of kernel.

    python tests/platforms/compare.py tests/platforms/python-arm64 [--only NAME...]

With no Python given, it prints its own digests.
"""

import argparse
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import digests
import numpy as np
from digests import noise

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


def dialect():
    """A ring, a gather, strides, an extreme, and weights that stay float16."""
    node = {
        "dialect": "recir-1",
        "in": ["x"],
        "index": {"c": 40, "h": 20, "k": 70},
        "inputs": ["x[c]"],
        "weights": {"W[h,c]": "W", "taps[k]": "taps"},
        "let": ["z[h] = sum(c, W[h,c] * x[39 - c]) + x[2*h] + x[at(20 * x[h] + 20)]"],
        "update": ["past[k] = where(k, past[k - 1], maxof(h, z[h]))"],
        "readout": "y[h] = z[h] + sum(k, taps[k] * past[k])",
    }
    weights = {"W": noise("W", (20, 40)).astype("f2"), "taps": noise("taps", (70,))}
    layer, inputs = recir.compile(node).bind(weights), [noise("x", (90, 40))]
    return digests.run(layer, inputs) + digests.step(layer, inputs)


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
    "dialect": dialect,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("python", nargs="?")
    parser.add_argument("--only", nargs="+", choices=SAMPLE, default=list(SAMPLE), metavar="NAME")
    options = parser.parse_args()
    ours = [f"{name} {digests.digest(SAMPLE[name]())}" for name in options.only]
    if options.python is None:
        print(*ours, sep="\n")
        return 0
    command = [options.python, __file__, "--only", *options.only]
    theirs = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    for name, line in zip(options.only, ours, strict=True):
        print(f"{name:10}{'the same bits' if line in theirs else 'FAILED'}")
    return theirs != ours


if __name__ == "__main__":
    sys.exit(main())
