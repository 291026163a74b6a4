"""A small layer for each way in which kernels store or compute, with the same data everywhere.

The exported C, `@njit` and the other platforms are each tried on these.
"""

import tempfile
from functools import partial
from pathlib import Path

import gguf
from digests import noise
from gguf_files import write_gguf
from nodes import node_of

import recir
from benchmarks.lm import write_mamba

TOKENS = 333  # each history wraps round, and no block of tokens divides it
_DIALECT = {"dialect": "recir-1"}


def _bound(node, stored="F32", tokens=TOKENS, **options):
    rec, kind = recir.compile(node, **options), gguf.GGMLQuantizationType[stored]
    tensors = {
        w.tensor: (gguf.quantize(noise(w.tensor, w.shape, -0.2, 0.2), kind), kind)
        for w in rec.weights
    }
    with tempfile.TemporaryDirectory() as folder:
        layer = rec.bind(write_gguf(Path(folder, "w.gguf"), tensors) if tensors else None)
    return layer, [noise(x.value, (tokens, x.numel)) for x in rec.inputs]


def _model(**options):
    with tempfile.TemporaryDirectory() as folder:
        write_mamba.write(path := Path(folder, "m.gguf"), "q8_0", vocab=40, d=32, layers=3)
        layer = recir.load_model(path, **options).layer
    return layer, [noise("ids", (21, 1), 0, 40) // 1]


# Only the input feeds its history, so a run's tokens are independent.
_FIR = node_of(
    {"k": 70, "o": 1},
    ["x[o]"],
    ["past[k] = where(k, past[k - 1], x[0])"],
    "y[o] = sum(k, b[k] * past[k])",
    weights={"b[k]": "b"},
)
# Feedback, through a line that does not start empty.
_COMB = node_of(
    {"k": 100, "o": 1},
    ["x[o]"],
    ["line[k] = where(k, line[k - 1], x[0] + 0.7 * line[99])"],
    "y[o] = line[99] - line[40]",
    init=["line[k] = k / 100"],
)
# Several channels, and the oldest first.
_WINDOW = node_of(
    {"k": 50, "c": 21},
    ["x[c]"],
    [
        "total[c] = total[c] + x[c] - past[0,c]",
        "past[k,c] = where(49 - k, past[k + 1,c], x[c])",
    ],
    "y[c] = total[c] + past[17,c]",
)
# A stencil whose two states change places.
_MEMBRANE = node_of(
    {"i": 9, "j": 37},
    ["x[j]"],
    [
        "u[i,j] = (u[i - 1,j] + u[i + 1,j] + u[i,j - 1] + u[i,j + 1]) / 5 - old[i,j] / 2 + x[j]",
        "old[i,j] = u[i,j]",
    ],
    "y[j] = u[4,j]",
)
_PRODUCT = node_of(
    {"i": 200, "j": 256},
    ["x[j]"],
    ["h[i] = 0.5 * h[i] + sum(j, W[i,j] * x[j])"],
    "y[i] = h[i]",
    weights={"W[i,j]": "W"},
)
# A gather, strides, extremes, an inner recurrence and two outputs.
_FORMS = _DIALECT | node_of(
    {"c": 40, "h": 20},
    ["x[c]"],
    ["m[h] = v[h]"],
    ["y[h] = z[h] + m[h / 2]", "best[] = argmax(h, z[h])"],
    let=[
        "z[h] = sum(c, W[h,c] * x[39 - c]) + x[2*h] + x[at(20 * x[h] + 20)] - maxof(c, x[c])",
        {"over": "h", "init": ["v[] = x[0]"], "update": ["v[] = 0.5 * v[] + z[h] + 0.1 * m[h]"]},
    ],
    weights={"W[h,c]": "W"},
)

# Each takes the options of `recir.compile`, and gives a layer and its inputs.
KINDS = {
    "fir": partial(_bound, _FIR),
    "comb": partial(_bound, _COMB),
    "window": partial(_bound, _WINDOW),
    "membrane": partial(_bound, _MEMBRANE),
    **{name: partial(_bound, _PRODUCT, name, 21) for name in ("F16", "BF16", "Q8_0")},
    "dialect": partial(_bound, _FORMS, tokens=21),
    "model": _model,
}
