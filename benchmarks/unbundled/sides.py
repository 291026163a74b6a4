"""A node's data, and the ways to run it: the JIT, C written for it, and its exported C.

Each entry of nodes.json has a `node`, the `ranges` from which its weights and inputs are drawn
uniformly, by name, and the `tokens` of a run.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

import recir

from ..measuring import Call, Exported, aligned, c_library, pointer, pointers

_HERE = Path(__file__).parent
_C_STATE_FLOATS = 1 << 23  # as STATE_BYTES in loops.h

# Owns one stream. From inputs and `out` it makes a step if `out` is one row, and otherwise a run.
Side = Callable[[Sequence[np.ndarray], np.ndarray], Call]


@cache
def entries() -> dict[str, dict]:
    return json.loads((_HERE / "nodes.json").read_text())


def drawn(
    name: str, options: dict | None = None, **sizes: int
) -> tuple[recir.Layer, list[np.ndarray]]:
    """The node's layer and the inputs of a run. `sizes` replace those of its indices.

    `options` are those of `recir.compile`.
    """
    entry, rng = entries()[name], np.random.default_rng(0)
    rec = recir.compile(entry["node"] | {"index": entry["node"]["index"] | sizes}, **options or {})
    ranges = entry["ranges"]
    weights = {w.tensor: rng.uniform(*ranges[w.decl], w.shape) for w in rec.weights}
    inputs = [rng.uniform(*ranges[x.decl], (entry["tokens"], x.numel)) for x in rec.inputs]
    return rec.bind(weights), [aligned(x) for x in inputs]


def jit(layer: recir.Layer) -> Side:
    state = layer.init()
    return lambda inputs, out: partial(
        layer.step if out.ndim == 1 else layer.run, state, *inputs, out=out
    )


def written(layer: recir.Layer, name: str, file_name: str, flags: str) -> Side:
    function = c_library(_HERE / file_name, flags)[name]
    function.restype = None
    weights = pointers([aligned(layer.weights[w.tensor]) for w in layer.recurrence.weights])
    memory = pointer(aligned(np.zeros(_C_STATE_FLOATS, np.float32)))
    return lambda inputs, out: partial(
        function, 1 if out.ndim == 1 else len(out), weights, pointers(inputs), memory, pointer(out)
    )


def exported(layer: recir.Layer, compiler: str) -> Side:
    built = Exported(layer, compiler)
    return partial(built.call, built.init())
