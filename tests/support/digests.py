"""Digests of the cells' rows and gradients, which no change to the compiler may move.

`data/digests.json` holds the nodes themselves, so a change to a cell does not move them either.
`python tests/support/digests.py` checks them all; see `--help`.
"""

import argparse
import hashlib
import json
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np

import recir

FILE = Path(__file__).parents[1] / "data" / "digests.json"
CASES = json.loads(FILE.read_text())  # by "size/cell"
TOKENS = 37  # two blocks of the backward kernel and a rest; one block of `run` and a rest
STREAMS = 18  # a whole group of the batch kernel and a rest


def noise(name, shape, low=-1.0, high=1.0):
    """Uniform numbers from integer arithmetic, so the same on every platform and NumPy version."""
    bits = np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    fraction = (bits >> np.uint64(40)).astype(np.float64) / 2**24
    return (low + (high - low) * fraction).astype(np.float32).reshape(shape)


def digest(arrays):
    found = hashlib.sha256()
    for array in arrays:
        bits = array.reshape(-1).view(np.uint32)
        if array.dtype.kind != "i":
            bits = np.where(np.isnan(array), np.uint32(0x7FC00000), array.view(np.uint32))
        found.update(bits.astype("<u4").tobytes())
    return found.hexdigest()[:16]


def layer_and_inputs(case, **options):
    rec, ranges = recir.compile(case["node"], **options), case["ranges"]
    weights = {w.tensor: noise(w.tensor, w.shape, *ranges[w.tensor]) for w in rec.weights}
    inputs = [noise(x.value, (TOKENS, x.numel), *ranges[x.value]) for x in rec.inputs]
    return rec.bind(weights), inputs


def _by_name(tensors):
    return [tensors[name] for name in sorted(tensors)]


def run(layer, inputs):
    state = layer.init()
    return [layer.run(state, *inputs), *_by_name(state.to_dict())]


def step(layer, inputs):
    state = layer.init()
    rows = [layer.step(state, *row) for row in zip(*inputs, strict=True)]
    return [np.array(rows), *_by_name(state.to_dict())]


def batch(layer, inputs):
    state = layer.init(batch=STREAMS)
    rows = layer.run(state, *(np.stack([x] * STREAMS) for x in inputs))
    return [array[-3] for array in (rows, *_by_name(state.to_dict()))]


def vjp(layer, inputs):
    rows, _, pullback = layer.vjp(None, *inputs)
    final = {s.name: noise(f"d.{s.name}", s.shape) for s in layer.recurrence.state}
    found = pullback(noise("dy", rows.shape), final)
    return [*found.inputs, *_by_name(found.weights), *_by_name(found.state)]


# Each way of calling a layer, and the digest that it must give.
WAYS = {
    "run": (run, "rows"),
    "step": (step, "rows"),
    "batch": (batch, "rows"),
    "vjp": (vjp, "gradients"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cells", nargs="*", help="all by default")
    parser.add_argument("--size", choices=["small", "production"], help="both by default")
    parser.add_argument("--ways", default="run,step,vjp", help=f"of {','.join(WAYS)}")
    parser.add_argument("--store", action="store_true", help="fill in the digests that are missing")
    options = parser.parse_args()
    warnings.simplefilter("ignore", recir.RecirWarning)
    checked = moved = 0
    for name, case in CASES.items():
        size, cell = name.split("/")
        if options.size in (None, size) and cell in (options.cells or [cell]):
            layer, inputs = layer_and_inputs(case)
            for way in options.ways.split(","):
                call, kind = WAYS[way]
                found = digest(call(layer, inputs))
                checked += 1
                if found != case.setdefault(kind, found):
                    moved += 1
                    print(f"{name}: {way} gives other {kind}", flush=True)
    if options.store:
        lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in CASES.items())
        FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{moved} of {checked} digests moved")
    return bool(moved) or not checked


if __name__ == "__main__":
    sys.exit(main())
