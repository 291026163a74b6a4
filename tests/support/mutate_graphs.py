"""Imports random graphs, whole and damaged. Each must give ONNX Runtime's result or a RecirError,
within time and memory, and a whole step graph must give the result. A damaged graph is compared
too, if it is still valid.

python tests/support/mutate_graphs.py FIRST LAST [--backend numba]
"""

import math
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data
from onnx_graphs import check_steps, check_stream, graph, session_of
from random_graphs import LENGTH, sequence_graph, step_graph
from random_ops import op_graph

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
        more = Identity(go)  u = Softsign(v) }>(count, yes, rows)
    y = If<then_branch = one () => (p) { p = Relu(z) },
           else_branch = two () => (q) { q = Neg(z) }>(yes)
}"""
SIGNALS = """(float[1, 12, 1] x, float[2] cache) => (y, kept) {
    kept = Cos(cache)  f = STFT(x, count, w)  g = DFT(f)  r = Resize<mode = "linear">(g, , scales)
    e = Einsum<equation = "abcd,d->abc">(r, kept)  s = SplitToSequence<axis = 1>(e)
    p = SequenceAt(s, count)  q = Expand(p, sizes)  y = MeanVarianceNormalization<axes = [2]>(q)
}"""

INTEGERS = """(int32[4] x, int64[1] cache) => (y, kept) {
    wide = Cast<to = 7>(x)  mixed = Mul(wide, large)  total = ReduceSum(mixed)
    kept = Add(cache, total)  half = Div(mixed, count)  place = Mod(half, count)
    picked = Gather(w, place)  odd = Equal(place, cache)  y = Where(odd, picked, w)
}"""
BYTES = """(float[1, 9] x, uint8[1, 9] cache) => (y, kept) {
    kept = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(kept, scale, zero)
    b = DequantizeLinear(cache, scale, zero)  both = Concat<axis = 0>(a, b)
    v = DequantizeLinear<axis = 1>(codes, scale)  p = MatMul(a, v)  r = Add(p, both)
    q, s, z = DynamicQuantizeLinear(r)  sums = MatMulInteger(q, codes, z)
    f = Cast<to = 1>(sums)  y = Mul(f, s)
}"""
FUNCTIONS = """(float[4] x, float[4] cache) => (y, kept) {
    kept = vendor.leaky<slope = 0.25>(x, cache)  t = vendor.twice(kept)
    y = vendor.twice<last = 2.0>(t)
}
<domain: "vendor", opset_import: ["" : 17]>
leaky <slope: float = 0.5> (a, b) => (d) { c = Sub(a, b)  d = LeakyRelu<alpha: float = @slope>(c) }
<domain: "vendor", opset_import: ["" : 17, "vendor" : 1]>
twice <last> (a) => (d) {
    b = Sin(a)  c = vendor.leaky(b, a)  d = vendor.leaky<slope: float = @last>(c, a)
}"""
WRITTEN = [CONTROL, SIGNALS, INTEGERS, BYTES, FUNCTIONS]


def written_graph(text):
    stored = {"scales": np.float32([1, 2, 1, 1]), "sizes": [2, 1, 1], "count": 2, "yes": True}
    stored |= {"large": 2**40 + 3, "scale": np.float32(0.03125), "zero": np.uint8(99)}
    stored |= {"codes": np.arange(-40, 41, dtype=np.int8).reshape(9, 9), "w": (4,)}
    used = {name: value for name, value in stored.items() if re.search(rf"\b{name}\b", text)}
    return graph(text, **used), {"cache": "kept"}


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
            if old.HasField("t"):
                mutate_tensor(old.t, rng)
            elif old.ints:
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
    if model.functions and rng.randrange(2):
        body = rng.choice(model.functions).node
        return mutate_node(rng.choice(body), list("abcd"), rng)
    part = rng.choice(list(graphs_in(model.graph)))
    names = [name for node in part.node for name in (*node.input, *node.output)] + ["x"]
    match rng.randrange(12):
        case 0:
            model.opset_import[0].version = rng.randrange(32)
        case 1 if dims := rng.choice(model.graph.input).type.tensor_type.shape.dim:
            rng.choice(dims).dim_value = rng.choice(NUMBERS)
        case 2 if part.input:
            rng.choice(part.input).type.tensor_type.elem_type = rng.randrange(30)
        case 3:
            rng.choice(part.output).name = rng.choice(names + TEXTS)
        case 4 | 5 | 6 if part.initializer:
            mutate_tensor(rng.choice(part.initializer), rng)
        case 7 if places := rng.choice([part.input, part.output, part.node]):
            item = places.pop(rng.randrange(len(places)))
            places.extend([item] * rng.randrange(len(places) == 0, 3))
        case _ if part.node:
            mutate_node(rng.choice(part.node), names, rng)


def move_out(model, folder, rng):
    """Makes the initializers external data, and damages an entry of one of them."""
    with Path(folder, "data").open("wb") as file:
        for tensor in model.graph.initializer:
            set_external_data(tensor, "data", file.tell(), file.write(tensor.raw_data))
            tensor.ClearField("raw_data")
    entries = rng.choice(model.graph.initializer).external_data
    if rng.randrange(3):
        rng.choice(entries).value = str(rng.choice([*NUMBERS, *TEXTS, ".", "model.onnx"]))
    else:
        del entries[rng.randrange(len(entries))]


def damaged_bytes(model, folder, rng):
    if model.graph.initializer and rng.random() < 0.1:
        move_out(model, folder, rng)
        return model.SerializeToString()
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
    if rng.random() < 0.3:
        model, options = op_graph(seed)[0], {"state": {}}
    elif rng.randrange(4):
        text = rng.choice([None] * 3 + WRITTEN)
        model, state = written_graph(text) if text else step_graph(seed)
        options = {"state": state}
    else:
        model, axis = sequence_graph(seed)
        options = {"time": {"x": axis}}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(
            content := damaged_bytes(model, folder, rng)
        )
        options = recir.onnx.suggest(path) if seed % 8 == 2 else {} if seed % 16 == 3 else options
        layer = recir.onnx.load(path, **options, backend=backend)
    # A damaged size may make a valid graph that the interpreter would take minutes over.
    steps = (math.prod(scan.over.size for scan in let.scans) for let in node_of(layer).lets)
    if max(steps, default=0) > 10_000:
        return "loaded"
    inputs = [np.arange(n, dtype=np.float32) % 5 + 1 for n in layer.recurrence.input_widths]
    row = layer.step(layer.init(), *inputs)
    if options.keys() != {"state"}:
        return "ran"
    return compared(content, options["state"], inputs, row)


def compared(content, state, inputs, row):
    """Compares a first row with that of ONNX Runtime, if the graph is valid and it runs there."""
    try:
        model, given, feeds = onnx.load_from_string(content), iter(inputs), {}
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        for value in model.graph.input:
            kind = value.type.tensor_type
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            zeros = np.zeros([dim.dim_value for dim in kind.shape.dim], dtype)
            found = zeros if value.name in state else next(given).reshape(zeros.shape)
            feeds[value.name] = found.astype(dtype)
        names = [value.name for value in model.graph.output if value.name not in state.values()]
        wanted = session_of(model).run(names, feeds)
    except Exception:  # both libraries raise many kinds
        return "ran"
    assert_close(row, wanted)
    return "compared"


def assert_close(row, wanted):
    has_halves = any(each.dtype == np.float16 for each in wanted)
    wanted = np.hstack([each.ravel() for each in wanted], dtype=np.float32, casting="unsafe")
    finite = np.isfinite(wanted)  # the standard leaves the rest open, as for a variance of 0
    slack = (1e-3 if has_halves else 1e-4) * np.abs(wanted[finite]).max(initial=1)
    np.testing.assert_allclose(row[finite], wanted[finite], 0, slack)


def run_op(seed, backend):
    model, feeds = op_graph(seed)
    try:
        wanted = session_of(model).run(None, feeds)
    except Exception:  # ONNX Runtime lacks many types, and raises many kinds
        wanted = None
    layer = recir.onnx.load(model, state={}, backend=backend)
    row = layer.step(layer.init(), *(x.astype(np.float32).ravel() for x in feeds.values()))
    if wanted is None:
        return "ran"
    assert [part.shape for part in layer.recurrence.outputs] == [y.shape for y in wanted if y.size]
    assert_close(row, wanted)
    return "compared"


def outcome(seed, backend="reference"):
    """The kind of graph, and how far it got or the name of the error."""
    kind = ("step", "sequence", "damaged", "damaged", "step", "op", "damaged", "op")[seed % 8]
    if kind == "step":
        check_steps(*step_graph(seed), backend)
        return "step ran"
    try:
        if kind == "sequence":
            check_stream(*sequence_graph(seed), backend, LENGTH)
            return "sequence ran"
        return f"{kind} {(run_op if kind == 'op' else run_damaged)(seed, backend)}"
    except (recir.UsageError, recir.LimitError) as error:
        return f"{kind} {type(error).__name__}"


if __name__ == "__main__":
    from capped import run_seeds

    raise SystemExit(run_seeds(outcome, __doc__))
