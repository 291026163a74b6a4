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
    **{"behind": [-2], "yes": True, "limit": 2**62, "picks": [False, True], "first": 0, "unit": 1},
    **{"lengths": np.int32([9]), "folded": [1, -1, 2, 1], "block": [65_535], "gain": np.float32(1)},
    **{"column": (1, 1, 2), "slopes": (2, 1), "single": np.int32([1])},
}
SCAN = """Scan<num_scan_inputs = 1, {} body = step (h, row) => (g, out) {{
    s = Add(h, row)  g = Tanh(s)  out = Neg(g)
}}>"""
# As tf2onnx writes a masked recurrence: with a counter, and a sequence that is carried unchanged.
KERAS_LOOP = """
    shape = Shape(t)  n = Gather(shape, first)  any = Less(first, n)  mask = Greater(t, gain)
    count, h, same, y = Loop<body = step (int64 pass, bool going, int64 i, old, rows)
        => (more, j, new, kept, out) {
        kept = Identity(rows)  row = Gather(kept, i)  skip = Gather(mask, i)
        s = Add(old, row)  g = Tanh(s)  new = Where(skip, old, g)  out = Identity(new)
        j = Add(i, unit)  below = Less(j, n)  more = And(below, going)
    }>(limit, any, first, start, t)"""
# Keras starts a masked recurrence's output at zeros like that of a cell on the first token.
KERAS_MASK = """
    head = Slice(t, zero, one, zero)  row = Squeeze(head, zero)  out = Tanh(row)
    size = Shape(out)  zeros = ConstantOfShape(size)  y = Add(t, zeros)"""
# And a layer norm, with a channel for each token.
KERAS_NORM = """
    n = Shape<end = 1>(t)  ones = Expand(gain, n)  z = Reshape(t, folded)
    mean = ReduceMean<axes = [0, 2, 3], keepdims = 0>(z)
    spread = ReduceSumSquare<axes = [0, 2, 3], keepdims = 0>(z)
    y = BatchNormalization(z, ones, ones, mean, spread)"""


def loop(read):
    return f"""Loop<body = step (int64 i, bool going, old) => (more, new, out) {{
        own = Gather(t, i)  row = {read}  s = Sum(old, own, row)  new = Tanh(s)
        out = Neg(new)  more = Identity(going)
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
        "y = AveragePool<kernel_shape = [3], pads = [2, 0]>(x)",
        "s = Sigmoid(t)  y = LayerNormalization(t, s)",
        "y = Compress<axis = 1>(x, picks)",
        "i = ArgMax<axis = 1>(x)  y = GatherElements<axis = 1>(x, i)",
        "i = ArgMax<axis = 1>(x)  y = OneHot<axis = 1>(i, two, scale)",
        "y, i = TopK<axis = 1>(x, one)",
        "y = GRU<hidden_size = 2>(t, W, R, , lengths)",
        f"n = Shape<end = 1>(t)  h, y = {loop('Gather(t, i)')}(n, yes, start)",
        KERAS_LOOP,
        KERAS_MASK,
        KERAS_NORM,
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
        ("y = ReduceMean<axes = [2]>(x)", "ReduceMean", "works across time"),
        ("y = GlobalAveragePool(x)", "GlobalAveragePool", "works across time"),
        ("y = Softmax(x)", "Softmax", "works across time"),
        ("y = InstanceNormalization(x, b, b)", "InstanceNormalization", "works across time"),
        ("u = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(u, x)", "MatMul", "works across time"),
        ("y = Gather<axis = 2>(x, axis)", "Gather", "works across time"),
        ("z = Gather<axis = 2>(x, back)  y = Add(x, z)", "Add", "every token the end of"),
        ("y = Slice(x, behind, end, two)", "Slice", "reduces over time|looks ahead"),
        (
            f"h, y = {loop('Gather(t, last)')}(limit, yes, start)",
            "Loop",
            "one iteration for each token",
        ),
        (
            f"h, y = {loop('Gather(t, i)')}(axis, yes, start)",
            "Loop",
            "one iteration for each token",
        ),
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
    state = layer.init(values={counter.name: 2**24 - 2})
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
        recir.onnx.load(graph(text, **STORED | {"limit": [limit]}), time={"x": 2})


@pytest.mark.parametrize(
    "body",
    [
        "r = GRU<hidden_size = 2>(t, W, R)  z = Gather(r, last)  y = Tanh(z)",
        "r = CumSum(x, axis)  y = Slice(r, back, end, two)",
        "n = Shape<end = 1>(t)  m = Sub(n, one)  r = CumSum(t, first)  y = Gather(r, m)",
        "p = Pad(x, causal)  y = Slice(p, behind, end, two)",
        f"n = Shape<end = 1>(t)  y, rows = {loop('Gather(t, i)')}(n, yes, start)",
    ],
)
def test_the_last_step_gives_its_value_so_far(body):
    model, x = sequence(body), noise(np.random.default_rng(0), (1, 2, 6))
    session = session_of(model)
    wanted = np.stack([session.run(None, {"x": x[..., :n]})[0].ravel() for n in range(1, 7)])
    layer = recir.onnx.load(model, time={"x": 2}, backend="reference")
    assert is_close(layer.run(layer.init(), by_token(x, 2)), wanted)


def test_the_last_step_of_a_block_is_refused():
    body = "c = Slice(t, zero, block)  y, h = GRU<hidden_size = 2>(c, W, R)"
    check_stream(sequence(body), 2)
    with pytest.raises(recir.UsageError, match="depends on the length"):
        recir.onnx.load(sequence(body.replace("y, h", "h, y")), time={"x": 2})


def test_an_iteration_may_not_read_another_position():
    body = f"n = Shape<end = 1>(t)  h, y = {loop('Gather(t, last)')}(n, yes, start)"
    with pytest.raises(recir.UsageError, match="reads the whole sequence"):
        recir.onnx.load(sequence(body), time={"x": 2})


@pytest.mark.parametrize(
    "body",
    [
        "y = GRU<hidden_size = 2>(t, W, R)",
        "p = Pad(x, causal)  y = Conv(p, w)",
        # These constants cannot follow the position.
        "u = Mul(t, b)  y = GRU<hidden_size = 2>(u, W, R)",
        "p = Pad(x, causal)  c = Conv(p, w)  y = PRelu(c, slopes)",
        "p = Pad(x, causal)  c = Add(p, slopes)  y = Conv(c, w)",
    ],
)
def test_an_export_of_one_step_keeps_its_memory(body):
    x = noise(np.random.default_rng(0), (1, 2, 6))
    (y,) = session_of(sequence(body)).run(None, {"x": x})
    layer = recir.onnx.load(sequence(body, 1), time={"x": 2}, backend="reference")
    assert is_close(layer.run(layer.init(), by_token(x, 2)), by_token(y, y.shape.index(6)))


def test_an_export_of_one_step_may_have_that_length_in_its_reshapes():
    cells = "r = GRU<hidden_size = 2>(t, W, R)  {}  y = GRU<hidden_size = 2>(u, W, R)"
    x = noise(np.random.default_rng(0), (1, 2, 6))
    (y,) = session_of(sequence(cells.format("u = Squeeze(r, one)"))).run(None, {"x": x})
    reshape = "s = Constant<value_ints = [1, 1, 2]>()  u = Reshape({}, s)"
    model = sequence(cells.format(reshape.format("r")), 1)
    layer = recir.onnx.load(model, time={"x": 2}, backend="reference")
    assert is_close(layer.run(layer.init(), by_token(x, 2)), by_token(y, 0))
    swapped = "q = Transpose<perm = [1, 2, 0, 3]>(r)  " + reshape.format("q")
    with pytest.raises(recir.UsageError, match="may be time"):
        recir.onnx.load(sequence(cells.format(swapped), 1), time={"x": 2})


@pytest.mark.parametrize(
    ("body", "length"),
    [
        ("c = CumSum(x, axis)  n = Constant<value_floats = [1.0]>()  y = Div(c, n)", 1),
        ("u = Add(t, column)  y = GRU<hidden_size = 2>(u, W, R)", 1),
        ("s = Constant<value_ints = [1, 1, 2]>()  u = Reshape(t, s)  y = Add(u, column)", "time"),
        ("c = CumSum(x, axis)  y = Add(c, front)", 2),
    ],
)
def test_a_short_export_is_refused_if_a_constant_may_follow_the_position(body, length):
    with pytest.raises(recir.UsageError, match="too short to tell"):
        recir.onnx.load(sequence(body, length), time={"x": 2}, state={})


def test_a_count_goes_on_from_an_export_of_two_steps():
    body = "c = CumSum(x, axis)  y = Div(c, scale)"
    layer = recir.onnx.load(sequence(body, 2), time={"x": 2}, backend="reference")
    assert is_close(layer.run(layer.init(), np.ones((6, 2))), np.ones((6, 2)))


def test_sequence_lens_that_cover_an_export_of_one_step_end_nothing():
    x = noise(np.random.default_rng(0), (1, 2, 6))
    (y,) = session_of(sequence("y = GRU<hidden_size = 2>(t, W, R)")).run(None, {"x": x})
    model = sequence("y = GRU<hidden_size = 2>(t, W, R, , single)", 1)
    layer = recir.onnx.load(model, time={"x": 2}, backend="reference")
    assert is_close(layer.run(layer.init(), by_token(x, 2)), by_token(y, 0))
