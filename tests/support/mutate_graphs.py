"""Imports random graphs, whole and damaged. Each must give ONNX Runtime's result or a RecirError,
within time and memory, and a whole step graph must give the result.

python tests/support/mutate_graphs.py FIRST LAST [--backend numba]
"""

import math
import random
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_graphs import check_steps, check_stream, graph
from random_graphs import LENGTH, sequence_graph, step_graph

import recir
import recir.onnx
from recir.api.internal import node_of

NUMBERS = [0, 1, -1, 2, 3, -7, 64, 4096, 10**5, 2**24 + 1, 2**31, -(2**40), 2**63 - 1]
TEXTS = ["", "_", "x", "cache", "sum", "{0}", "{i}", "\0", "é", "SAME_UPPER", "reverse", "y" * 5000]
ATTRIBUTES = [*NUMBERS, *TEXTS, 0.5, np.nan, np.inf, [1], [0, 0], [2**31] * 2, [-1] * 4, [0.5]]
KEYS = ["axis", "axes", "pads", "group", "auto_pad", "ceil_mode", "layout", "output_shape", "to"]
OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})

CONTROL = """(float[3, 4] x, float[4] cache) => (float[3, 4] y, float[4] kept) {
    kept, rows = Scan<num_scan_inputs = 1, body = step (float[4] h, float[4] r) => (g, out) {
        a = Add(h, r)  g = Tanh(a)  out = Mul(g, w) }>(cache, x)
    z = Loop<body = again (int64 n, bool go, float[3, 4] v) => (more, u) {
        more = Identity(go)  u = Sin(v) }>(count, yes, rows)
    y = If<then_branch = one () => (p) { p = Relu(z) },
           else_branch = two () => (q) { q = Neg(z) }>(yes)
}"""
SIGNALS = """(float[1, 12, 1] x, float[2] cache) => (y, kept) {
    kept = Cos(cache)  f = STFT(x, count, w)  g = DFT(f)  r = Resize<mode = "linear">(g, , scales)
    e = Einsum<equation = "abcd,d->abc">(r, kept)  s = SplitToSequence<axis = 1>(e)
    p = SequenceAt(s, count)  q = Expand(p, sizes)  y = MeanVarianceNormalization<axes = [2]>(q)
}"""


def written_graph(text):
    stored = {"scales": np.float32([1, 2, 1, 1]), "sizes": [2, 1, 1], "count": 2, "yes": True}
    return graph(text, w=(4,), **stored), {"cache": "kept"}


def graphs_in(outer):
    yield outer
    for attribute in (a for node in outer.node for a in node.attribute if a.HasField("g")):
        yield from graphs_in(attribute.g)


def mutate_node(node, names, rng):
    match rng.randrange(7):
        case 0:
            node.op_type = rng.choice(OPS)
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*names, ""])
        case 2:
            places = rng.choice([node.input, node.output])
            places.pop() if places and rng.randrange(2) else places.append(
                rng.choice(names + TEXTS)
            )
        case 3:
            node.name = rng.choice(TEXTS)
        case 4:
            node.attribute.append(helper.make_attribute(rng.choice(KEYS), rng.choice(ATTRIBUTES)))
        case _ if node.attribute:
            old = rng.choice(node.attribute)
            if old.ints:
                old.ints[rng.randrange(len(old.ints))] = rng.choice(NUMBERS)
            elif rng.randrange(4):
                old.CopyFrom(helper.make_attribute(old.name, rng.choice(ATTRIBUTES)))
            else:
                node.attribute.remove(old)


def mutate_tensor(tensor, rng):
    match rng.randrange(4):
        case 0:
            tensor.data_type = rng.randrange(30)
        case 1 if tensor.dims:
            tensor.dims[rng.randrange(len(tensor.dims))] = rng.choice(NUMBERS)
        case 2:
            shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
            dtype = rng.choice([np.float32, np.int64])
            tensor.CopyFrom(numpy_helper.from_array(np.ones(shape, dtype), tensor.name))
        case _ if tensor.raw_data:
            data, width = bytearray(tensor.raw_data), 8 if tensor.data_type == 7 else 4
            at = rng.randrange(max(len(data) // width, 1)) * width
            number = (
                np.int64(rng.choice(NUMBERS)) if width == 8 else np.float32(rng.choice(NUMBERS))
            )
            data[at : at + width] = number.tobytes()
            tensor.raw_data = bytes(data)


def mutate(model, rng):
    part = rng.choice(list(graphs_in(model.graph)))
    names = [name for node in part.node for name in (*node.input, *node.output)] + ["x"]
    match rng.randrange(12):
        case 0:
            model.opset_import[0].version = rng.randrange(32)
        case 1:
            tensor = rng.choice(model.graph.input).type.tensor_type
            rng.choice(tensor.shape.dim).dim_value = rng.choice(NUMBERS)
        case 2:
            rng.choice(model.graph.input).type.tensor_type.elem_type = rng.randrange(30)
        case 3:
            rng.choice(part.output).name = rng.choice(names + TEXTS)
        case 4 | 5 | 6 if part.initializer:
            mutate_tensor(rng.choice(part.initializer), rng)
        case _ if part.node:
            mutate_node(rng.choice(part.node), names, rng)


def damaged_bytes(model, rng):
    if rng.random() < 0.8:
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            mutate(model, rng)
        return model.SerializeToString()
    data = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return data[: rng.choice([len(data)] * 4 + [rng.randrange(len(data))])]


def run_damaged(seed, backend):
    rng = random.Random(seed)
    if rng.randrange(3):
        text = rng.choice([None] * 4 + [CONTROL, SIGNALS])
        model, state = written_graph(text) if text else step_graph(seed)
        options = {"state": state}
    else:
        model, axis = sequence_graph(seed)
        options = {"time": {"x": axis}}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(damaged_bytes(model, rng))
        options = recir.onnx.suggest(path) if seed % 8 == 2 else {} if seed % 16 == 3 else options
        layer = recir.onnx.load(path, **options, backend=backend)
    # A damaged size may make a valid graph that the interpreter would take minutes over.
    steps = (math.prod(scan.over.size for scan in let.scans) for let in node_of(layer).lets)
    if max(steps, default=0) <= 10_000:
        layer.step(layer.init(), *(np.ones(n, np.float32) for n in layer.recurrence.input_widths))


def outcome(seed, backend="reference"):
    """The kind of graph, and "ran" or the name of the error."""
    kind = ("step", "sequence", "damaged", "damaged")[seed % 4]
    if kind == "step":
        check_steps(*step_graph(seed), backend)
        return "step ran"
    try:
        if kind == "sequence":
            check_stream(*sequence_graph(seed), backend, LENGTH)
        else:
            run_damaged(seed, backend)
    except (recir.UsageError, recir.LimitError) as error:
        return f"{kind} {type(error).__name__}"
    return f"{kind} ran"


if __name__ == "__main__":
    from capped import run_seeds

    raise SystemExit(run_seeds(outcome, __doc__))
