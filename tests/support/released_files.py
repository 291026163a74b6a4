"""Small layers whose files in `data/released/` an earlier release of recir wrote.

To add files, run this script with that release installed, and name the layers to write.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from sample_documents import every_op, small

import recir

FOLDER = Path(__file__).parents[1] / "data" / "released"
TAKEN = 5  # of the ten tokens of `signal`, before a file was saved

# The smoothed inputs, their running sum along the row, and the place of the largest.
DIALECT = {
    "dialect": "recir-1",
    "in": ["x"],
    "index": {"c": 3},
    "inputs": ["x[c]"],
    "weights": {"a[]": "decay"},
    "let": [{"over": "c", "update": ["total[] = total[] + x[c]"]}],
    "update": ["h[c] = a[] * h[c] + total[c]"],
    "readout": ["y[c] = h[c]", "best[] = argmax(c, h[c])"],
}
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[1, 3] x, float[1, 3] h) => (float[1, 3] y, float[1, 3] next)
<float[3, 3] W = {0.5, -0.25, 0, 0.125, 0.5, -0.5, 0.25, 0, 0.5}> {
    mixed = MatMul(h, W)
    summed = Add(mixed, x)
    next = Tanh(summed)
    y = Mul(next, x)
}
"""
# Its states are a history, a running sum and a GRU's, which the importer names.
SEQUENCE_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[1, T, 1] x) => (float[T, 1, 1, 3] y)
<float[1, 1, 3] K = {0.5, -0.25, 0.125}, int64 axis = {0},
 float[1, 3, 1] W = {0.5, -0.25, 0.125}, float[1, 3, 1] R = {0.25, 0.5, -0.5},
 float[3] gains = {1, 2, 3}> {
    planar = Transpose<perm = [0, 2, 1]>(x)
    filtered = Conv<pads = [2, 0]>(planar, K)
    squashed = Tanh(filtered)
    rows = Transpose<perm = [2, 0, 1]>(squashed)
    total = CumSum(rows, axis)
    hidden = GRU<hidden_size = 1>(total, W, R)
    y = Mul(hidden, gains)
}
"""
# It counts its tokens in an int64, and looks up each with the one before it.
INTEGER_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
model (int64[1] id, int64[1] n, int32[1] before) => (float[1] y, int64[1] next, int32[1] latest)
<float[7] table = {0.5, -0.25, 0, 0.125, 2, -0.5, 4}, int64 one = {1}, int64 size = {7}> {
    next = Add(n, one)
    latest = Cast<to = 6>(id)
    earlier = Cast<to = 7>(before)
    product = Mul(earlier, next)
    total = Add(product, id)
    place = Mod(total, size)
    y = Gather(table, place)
}
"""
# It counts the tokens, delays one branch, pads a sequence that is late and folds an axis into time.
COUNTING_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[T, 2] x) => (float[N] y)
<int64[1] one = {1}, int64[1] end = {9999999999}, int64[1] last = {-1}, int64[1] zero = {0},
 int64[4] front = {1, 0, 0, 0}, int64 start = {0}, int64 step = {2}> {
    later = Slice(x, one, end, zero)
    earlier = Slice(x, zero, last, zero)
    change = Sub(later, earlier)
    slope = Pad(change, front)
    twice = Size(x)
    counts = Range(start, twice, step)
    numbers = Cast<to = 1>(counts)
    column = Unsqueeze(numbers, one)
    ramp = Add(slope, column)
    y = Reshape(ramp, last)
}
"""


def cell(name, **sizes):
    weights, _ = recir.cells.example_data(name, **sizes)
    return recir.compile(recir.cells.get(name, **sizes), "reference").bind(weights)


def graph():
    import onnx.parser

    model = onnx.parser.parse_model(GRAPH)
    return recir.onnx.load(model, state={"h": "next"}, backend="reference")


def sequence_graph(text=SEQUENCE_GRAPH, axis=1):
    import onnx.parser

    model = onnx.parser.parse_model(text)
    return recir.onnx.load(model, time={"x": axis}, backend="reference")


def integer_graph():
    import onnx.parser

    model = onnx.parser.parse_model(INTEGER_GRAPH)
    return recir.onnx.load(model, state={"n": "next", "before": "latest"}, backend="reference")


def chain():
    first, last = cell("biquad", channels=3), cell("rls", taps=2)
    filters = cell("iir", channels=3, order=2), cell("biquad_cascade", channels=3, sections=2)
    return recir.chain([first, *filters, first, last, cell("ema", channels=1)])


def bounded_chain():
    """The inputs of two of its inner layers have preconditions."""
    logs = {"dialect": "recir-1", "in": ["x"], "index": {"c": 3, "k": 2}, "inputs": ["x[c]"]}
    logs |= {"readout": "y[k,c] = where(k, -abs(x[c]), x[c])"}
    gated = [recir.compile(logs, "reference").bind(), cell("hgrn", channels=3)]
    others = cell("rg_lru", blocks=1, block_size=3), cell("biquad", channels=3), graph()
    return recir.chain([*gated, *others, recir.chain(gated), cell("rls", taps=2)])


def model():
    return recir.load_model(*small(), backend="reference").layer


# Their files hold a state alone. That of rg_lru is by 4dc1e0e, and the others are by f9502e3.
STATES = {
    "biquad": lambda: cell("biquad", channels=2),
    "biquad_cascade": lambda: cell("biquad_cascade", channels=2, sections=2),
    "chain": chain,
    "bounded_graph_chain": bounded_chain,
    "counting_graph": lambda: sequence_graph(COUNTING_GRAPH, 0),
    "graph": graph,
    "graph_chain": lambda: recir.chain([sequence_graph(), graph(), cell("biquad", channels=3)]),
    "iir": lambda: cell("iir", channels=2, order=2),
    "integer_graph": integer_graph,
    "model": model,
    "model_of_every_op": lambda: recir.load_model(*every_op(), backend="reference").layer,
    "model_chain": lambda: recir.chain([model(), cell("ema", channels=11)]),
    "rg_lru": lambda: cell("rg_lru", blocks=1, block_size=4),
    "sequence_graph": sequence_graph,
    "rls": lambda: cell("rls", taps=3),
}
# Theirs hold the layer too, as a checkpoint and as a pickle, by f9502e3.
LAYERS = {
    "dialect": lambda: recir.compile(DIALECT, "reference").bind({"decay": 0.5}),
    "overshoot": lambda: recir.compile(recir.cells.ema(channels=1), "reference").bind(
        {"alpha": [1.5]}
    ),
    "rls_layer": STATES["rls"],
}
# Theirs are pickles alone, by f9502e3.
OBJECTS = {
    "whole_model": lambda: recir.load_model(*small(), backend="reference"),
    "document": lambda: recir.load(*every_op(), backend="reference"),
}


def signal(layer):
    """Ten tokens of small whole numbers for each input, which serve as token ids too."""
    return [
        ((np.arange(10 * width) * 7 + number) % 5).reshape(10, width)
        for number, width in enumerate(layer.recurrence.input_widths)
    ]


def advanced(layer):
    state = layer.init()
    layer.run(state, *(rows[:TAKEN] for rows in signal(layer)))
    return state


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name in OBJECTS:
            (FOLDER / f"{name}.pkl").write_bytes(pickle.dumps(OBJECTS[name]()))
            continue
        layer = (STATES | LAYERS)[name]()
        if name in STATES:
            advanced(layer).save(FOLDER / f"{name}.safetensors")
        else:
            layer.save(FOLDER / f"{name}.safetensors", advanced(layer))
            (FOLDER / f"{name}.pkl").write_bytes(pickle.dumps((layer, advanced(layer))))
