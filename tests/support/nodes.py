"""Small nodes and data for tests."""

import json

import numpy as np

import recir
from recir.frontends import language
from recir.ir.text import as_json


def node_of(index, inputs, update, readout, **sections):
    values = [f"v{number}" for number in range(len(inputs))]
    return {
        "in": values,
        "index": index,
        "inputs": inputs,
        "update": update,
        "readout": readout,
        **sections,
    }


def product_node(rows, columns):
    """A decaying state that takes the product of the weight W with the input."""
    update = ["s[i] = s[i] / 2 + sum(j, W[i,j] * x[j])"]
    index = {"i": rows, "j": columns}
    return node_of(index, ["x[j]"], update, "y[i] = s[i]", weights={"W[i,j]": "W"})


def example(cell, tokens=6, batch=None, sizes=None, **options):
    """A bundled cell's layer and inputs."""
    sizes = sizes or {}
    weights, inputs = recir.cells.example_data(cell, tokens=tokens, batch=batch, **sizes)
    return recir.compile(recir.cells.get(cell, **sizes), **options).bind(weights), inputs


# s' = a * s + x, and y = s' + g: results can be worked out by eye.
DECAY = node_of(
    {"r": 2, "c": 3},
    ["x[r,c]", "g[c]"],
    ["s[r,c] = a[c] * s[r,c] + x[r,c]"],
    "y[r,c] = s[r,c] + g[c]",
    weights={"a[c]": "blk.{i}.decay", "s0[r,c]": "start"},
    init=["s[r,c] = s0[r,c]"],
)
DECAY_WEIGHTS = {"blk.0.decay": np.float32([0.5, 1, 2]), "start": np.full((2, 3), 4, "f4")}


def assert_prints_back(node):
    """The JSON of an IR node, which has to parse to the same node."""
    printed = json.loads(json.dumps(as_json(node)))
    parsed = language.build(printed)
    assert language.fingerprint(parsed) == language.fingerprint(node)
    for ours, theirs in zip(node.assignments, parsed.assignments, strict=True):
        assert ours.where == theirs.where and ours.label in (theirs.label, None)
    assert (parsed.weights, parsed.outputs, parsed.prose) == (
        node.weights,
        node.outputs,
        node.prose,
    )
    return printed
