"""Damages models at random. Each must give a result or a RecirError, within time and memory.

python tests/support/mutate_documents.py FIRST LAST [--backend numba]
"""

import copy
import json
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
from model_files import write_document
from nodes import assert_prints_back
from plain_documents import run_document
from sample_documents import attending, drawn, every_op, mixtures, per_layer, small

import recir
from recir import documents
from recir.api.internal import core_of
from recir.documents.sources import open_model
from recir.documents.validation import validate

VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        3,
        6,
        2**24 + 1,
        2**31,
        10**30,
        0.5,
        -0.0,
        1e39,
        float("nan"),
    ),
    *("", "x", "pos", "tokens", "{i}", "{i}{i}", "_", "\0", "\ud800", "é", "application", "kv"),
    *("attention", "recurrence", "sum(j, x)", "rowmax(x)", "x" * 70000, [], [[]], [1], ["x"], {}),
]
_CHANGE_WIDTH = ("linear", "split", "selective_scan", "rms_row", "mul_col")
KEYS = [
    *("apply", "tensor_index", "state", "bias", "tied_to", "group", "groups", "per_layer", "_"),
    *("weight_index", "dialect", "tokenizer", "inputs", "modes", "dt_softplus", "d", "init"),
    *("softcap", "n_rot", "freq_factors", "mask", "evict", "kv_heads", "relative_kv"),
]


def places(value):
    """Each container within `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(document, layers, rng):
    every = list(places(document))
    holder, key = rng.choice(every)
    old = holder[key]
    alike = [h[k] for h, k in every if type(h[k]) is type(old) and (k == key or type(key) is int)]
    other = copy.deepcopy(rng.choice(rng.choice([VALUES, alike, alike])))
    match rng.randrange(8):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, dict):
            holder[rng.choice(KEYS)] = other
        case 1:
            holder.insert(key, other)
        case 2:
            holder[key] = per_layer(
                *(copy.deepcopy(rng.choice([old, other])) for _ in range(layers))
            )
        case 3 if isinstance(old, str) and old:
            at = rng.randrange(len(old))
            holder[key] = old[:at] + rng.choice(["", *"()[],+-^.e19 x"]) + old[at + 1 :]
        case 4 if isinstance(old, dict):
            old["apply"] = per_layer(*(rng.random() < 0.7 for _ in range(layers)))
        case _:
            holder[key] = other


def rearranged(rng):
    """A valid model: some nodes of `every_op` in any order, in any applications, on any values."""
    document, tensors = every_op()
    block, layers = document["block"], rng.randint(1, 7)
    names, nodes = ["x", "e"], []
    of_one_width = [n for n in block["nodes"] if n["op"] not in _CHANGE_WIDTH]
    for node in rng.sample(of_one_width, rng.randint(1, 6)):
        node |= {
            "in": rng.choices(names, k=len(node["in"])),
            "out": rng.choice(["x", "x", "e", "t"]),
        }
        node.pop("apply", None)
        if node["op"] == "affine":
            node["scale"] = per_layer(*rng.choices([0.5, -1], k=layers))
        if "state" not in node and node["out"] in names and rng.random() < 0.3:
            node["apply"] = per_layer(*rng.choices([True, False], k=layers))
        names.append(node["out"])
        nodes.append(node)
    numbers = rng.choices(range(3), k=layers)
    block |= {"repeat": layers, "nodes": nodes}
    block["weight_index"] = per_layer(*map(sorted(set(numbers)).index, numbers))
    block["state"] = [s for s in block["state"] if s["name"] in [n.get("state") for n in nodes]]
    document["model"]["n_layers"], document["head"]["nodes"][0]["in"] = layers, [rng.choice(names)]
    return document, tensors | drawn({"{i}.own": 6}, layers)


def damaged_file(folder, document, tensors, rng):
    path = write_document(Path(folder, "model.gguf"), document, tensors)
    data = bytearray(path.read_bytes())
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    path.write_bytes(data[: rng.choice([len(data)] * 4 + [rng.randrange(len(data))])])
    return path


def assert_one_result(model, ids, logits):
    state = model.init()
    np.testing.assert_array_equal([model.step(state, each) for each in ids], logits)
    np.testing.assert_array_equal(model.prefill(model.init(), ids, threads=2), logits[-1])
    np.testing.assert_array_equal(model.run(model.init(3), [ids] * 3), [logits] * 3)


def outcome(seed, backend="reference"):
    """The name of the error, or "ran". A document that runs must agree with a plain run."""
    rng, ids = random.Random(seed), [1, 0, 1]
    tables = {"relative_kv": {"key": "{i}.rk", "value": "{i}.rv", "max_distance": 2}}
    tables = rng.choice([tables, {"position_bias": {"weight": "{i}.bias", "buckets": [0, 2]}}])
    caching = attending(rope={"freq_factors": [1, 2]}, **tables), mixtures(rng.random() < 0.5)
    samples = small(), every_op(), rearranged(rng), rearranged(rng), *caching
    document, tensors = rng.choice(samples)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if in_file := rng.random() < 0.15:
            source = damaged_file(folder, document, tensors, rng), None
        else:
            layers = document["block"]["repeat"]
            for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
                mutate(document, layers, rng)
            source = json.dumps(document), tensors
        try:
            documents.diagnose(*source)
            model = recir.load_model(*source, backend=backend)
            logits = model.run(model.init(), ids)
        except recir.RecirError as error:
            if isinstance(error, recir.SpecError) and not in_file:  # of the document, not its node
                assert error.diagnostic in validate(open_model(*source)).errors
            return type(error).__name__
        assert_prints_back(core_of(model.layer).written)
        if backend != "reference":
            assert_one_result(model, ids, logits)
        if not in_file:
            expected = run_document(document, tensors, ids)[0]
            if np.abs(expected).max() < 1e3:  # else rounding may grow without bound
                np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=1e-3)
    return "ran"


if __name__ == "__main__":
    from capped import run_seeds

    raise SystemExit(run_seeds(outcome, __doc__))
