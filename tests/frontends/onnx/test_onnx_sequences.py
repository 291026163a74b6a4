"""Sequence graphs: the state that is derived, and what is refused."""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx_graphs import by_token, check_stream, graph, is_close, noise, session_of

import recir
import recir.onnx

# Each reads `x[1, 2, time]`, or `t[time, 1, 2]`.
STORED = {
    **{"w": (2, 2, 3), "b": (2,), "each": (2, 1, 3), "W": (1, 6, 2), "R": (1, 6, 2)},
    **{"zero": [0], "one": [1], "two": [2], "back": [-1], "end": [2**62], "axis": 2, "last": -1},
    **{"causal": [0, 0, 2, 0, 0, 0], "late": [0, 0, 0, 0, 0, 1], "scale": np.float32([1, 2])},
    **{"both": (2, 6, 2), "front": (1, 2, 2), "start": (1, 2), "fixed": [23, 2]},
}
SCAN = """Scan<num_scan_inputs = 1, {} body = step (h, row) => (g, out) {{
    s = Add(h, row)  g = Tanh(s)  out = Neg(g)
}}>"""


def sequence(body, length="time", opset=17):
    text = f"(float[1, 2, {length}] x) => (y) {{ t = Transpose<perm = [2, 0, 1]>(x)  {body} }}"
    return graph(text, opset, **STORED)


@pytest.mark.parametrize("length", ["time", 23])
@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads = [10, 0], dilations = [5]>(x, w, b)",
        "p = Pad(x, causal)  y = Conv<group = 2>(p, each)",
        "p = Concat<axis = 2>(front, x)  y = Conv(p, w)",
        "p = Pad(x, causal)  y = ConvTranspose<group = 2, pads = [2, 2]>(p, each, b)",
        "y = MaxPool<kernel_shape = [3], pads = [2, 0]>(x)",
        "c = Conv<pads = [2, 2]>(x, w)  n = Shape<start = 2>(x)  y = Slice(c, zero, n, two)",
        "y = CumSum<exclusive = 1>(x, axis)",
        "y = GRU<hidden_size = 2>(t, W, R)",
        f"h, y = {SCAN.format('')}(start, t)",
        "n = Shape(x)  c = ConstantOfShape<value = float[1] {3}>(n)  y = Mul(x, c)",
        "y = Reshape(t, fixed)",
    ],
)
def test_it_streams_as_it_runs_whole(body, length):
    check_stream(sequence(body, length), 2)


def test_what_follows_the_padding_runs_on_it_too():
    body = "p = Pad(x, causal)  n = BatchNormalization(p, b, b, b, scale)  y = Conv(n, w)"
    check_stream(sequence(body, opset=13), 2, "numba")


@pytest.mark.parametrize(
    ("body", "op", "cause"),
    [
        ("y = Conv<pads = [1, 1]>(x, w)", "Conv", "looks ahead in time, by 1"),
        ("y = Conv(x, w)", "Conv", "looks ahead in time, by 2"),
        ("y = Conv<pads = [2, 0], strides = [2]>(x, w)", "Conv", "a stride along time"),
        ("y = ReduceMean<axes = [2]>(x)", "ReduceMean", "works across time"),
        ("y = GlobalAveragePool(x)", "GlobalAveragePool", "works across time"),
        ("y = Softmax(x)", "Softmax", "works across time"),
        ("y = InstanceNormalization(x, b, b)", "InstanceNormalization", "works across time"),
        ("u = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(u, x)", "MatMul", "works across time"),
        ("y = Gather<axis = 2>(x, last)", "Gather", "works across time"),
        ("y = Slice(x, back, end, two)", "Slice", "reduces over time|looks ahead"),
        ("y = Slice(x, back, zero, two, back)", "Slice", "reverses time"),
        ("y = Pad(x, late)", "Pad", "one row for each token"),
        ('y = Pad<mode = "reflect">(x, causal)', "Pad", "looks ahead"),
        ("y = CumSum<reverse = 1>(x, axis)", "CumSum", "runs backwards"),
        (
            'y = GRU<hidden_size = 2, direction = "bidirectional">(t, both, both)',
            "GRU",
            "backwards",
        ),
        (f"h, y = {SCAN.format('scan_input_directions = [1],')}(start, t)", "Scan", "backwards"),
        ("o, h = GRU<hidden_size = 2>(t, W, R)  y = Add(t, h)", "Add", "the final state of GRU"),
    ],
)
@pytest.mark.parametrize("length", ["time", 23])
def test_looking_ahead_is_refused_by_op_and_node(body, op, cause, length):
    model = sequence(body, length)
    model.graph.node[-1].name = "culprit"
    with pytest.raises(recir.UsageError, match=f"^{op} node 'culprit' .*({cause})"):
        recir.onnx.load(model, time={"x": 2})


def test_dividing_by_an_open_length_is_refused():
    body = "n = Shape<start = 2>(x)  f = Cast<to = 1>(n)  y = Div(x, f)"
    with pytest.raises(recir.UsageError, match="Div node 'y' depends on the length"):
        recir.onnx.load(sequence(body), time={"x": 2})


def test_a_graphs_own_state_is_handed_from_token_to_token():
    text = """(float[time, 1, 2] x, float[1, 1, 2] h) => (y, last) {
        y, last = GRU<hidden_size = 2>(x, W, R, , , h)
    }"""
    model, rng = graph(text, W=(1, 6, 2), R=(1, 6, 2)), np.random.default_rng(0)
    x, h = noise(rng, (9, 1, 2)), noise(rng, (1, 1, 2))
    y, last = session_of(model).run(None, {"x": x, "h": h})
    layer = recir.onnx.load(model, time={"x": 0}, state={"h": "last"}, backend="reference")
    state = layer.init(values={"h": h})
    assert is_close(layer.run(state, by_token(x, 0)), by_token(y, 0))
    assert is_close(state.to_dict()["h"], last)


def test_the_count_of_tokens_goes_on_past_what_float32_adds_one_to():
    text = """(float[time] x) => (y) {
        n = Size(x)  limit = Cast<to = 1>(n)  steps = Range(zero, limit, one)  y = Add(x, steps)
    }"""
    model = graph(text, zero=np.float32(0), one=np.float32(1))
    layer = recir.onnx.load(model, time={"x": 0}, backend="reference")
    (counter,) = layer.recurrence.state
    state = layer.init(values={counter.name: np.float32([0, 2**24 - 2])})
    rows = layer.run(state, np.zeros((8, 1), np.float32))
    assert rows.ravel().tolist() == np.float32(2**24 - 2 + np.arange(8)).tolist()


@pytest.mark.parametrize("limit", [3, 64, 110_000, 10**7])
@pytest.mark.parametrize(
    "body",
    [
        "m = Min(n, limit)  f = Cast<to = 1>(m)  y = Div(x, f)",
        "m = Greater(n, limit)  u = Neg(x)  y = Where(m, u, x)",
        "m = Equal(n, limit)  u = Neg(x)  y = Where(m, u, x)",
        "m = Div(n, limit)  f = Cast<to = 1>(m)  y = Add(x, f)",
        "m = Less(n, limit)  k = Cast<to = 7>(m)  y = Slice(x, k, end, two)",
    ],
)
def test_a_threshold_on_the_length_is_refused_wherever_it_lies(body, limit):
    text = f"(float[1, 2, time] x) => (y) {{ n = Shape<start = 2>(x)  {body} }}"
    with pytest.raises(recir.UsageError, match=r"length of the sequence|reduces over time"):
        recir.onnx.load(graph(text, limit=[limit], **STORED), time={"x": 2})
