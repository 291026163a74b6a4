"""An imported node takes the initializers of a second training, or refuses them."""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx import numpy_helper
from onnx_graphs import by_token, graph, is_close, noise, session_of, stepped

import recir
import recir.onnx

STEPS = {
    "one element": ("(float[1, 3] x) => (y) { y = Gemm(x, w, b) }", {"w": (3, 1), "b": (1,)}),
    "zeros and ones": (
        "(float[2, 3] x) => (y) { y = LayerNormalization(x, w, b) }",
        {"w": np.ones(3, "f4"), "b": np.zeros(3, "f4")},
    ),
    "a scalar": ("(float[3] x) => (y) { t = PRelu(x, s)  y = Clip(t, s) }", {"s": ()}),
    "equal tensors": (
        "(float[2] x) => (y) { t = Mul(x, a)  y = Add(t, b) }",
        {"a": np.float32([1, 2]), "b": np.float32([1, 2])},
    ),
    "folded": (
        """(float[1, 2, 5] x) => (y) {
            n = ReduceL2<axes = [1, 2]>(v)  w = Div(v, n)  t = ConvTranspose<strides = [2]>(x, w)
            positive = Abs(s)  y = BatchNormalization(t, s, b, b, positive) }""",
        {"v": (2, 3, 3), "s": (3,), "b": (3,)},
    ),
    "joined": (
        "(float[1, 3] x) => (y) { w = Concat<axis = 1>(a, b)  y = MatMul(x, w) }",
        {"a": (3, 2), "b": (3, 4)},
    ),
    "halves": (
        "(float[1, 3] x) => (y) { w = Cast<to = 1>(h)  y = MatMul(x, w) }",
        {"h": np.ones((3, 2), np.float16)},
    ),
    "recurrent": (
        """(float[3, 1, 2] x) => (y) {
            y = GRU<hidden_size = 5, direction = "bidirectional">(x, w, r, b, "", h) }""",
        {"w": (2, 15, 2), "r": (2, 15, 5), "b": (2, 30), "h": (2, 1, 5)},
    ),
    "looked up": ("(float[4] x) => (y) { at = ArgMax(x)  y = Gather(e, at) }", {"e": (4, 3)}),
}


def retrained(model):
    """A copy with other floats, and its initializers by name."""
    other, rng, tensors = type(model)(), np.random.default_rng(7), {}
    other.CopyFrom(model)
    for tensor in other.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype.kind == "f":
            values = noise(rng, values.shape).astype(values.dtype)
        tensors[tensor.name] = values
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return other, tensors


@pytest.mark.parametrize("name", STEPS)
def test_a_second_training_binds_by_the_files_names_and_shapes(name):
    model = graph(STEPS[name][0], **STEPS[name][1])
    rec = recir.onnx.load(model, state={}, backend="reference").recurrence
    other, tensors = retrained(model)
    assert [(w.tensor, w.shape) for w in rec.weights] == [(n, t.shape) for n, t in tensors.items()]
    inputs, wanted = stepped(other, {})
    layer = rec.bind(tensors)
    assert is_close(layer.run(layer.init(), *inputs), wanted)
    assert recir.onnx.load(other, state={}, backend="reference").recurrence.node == rec.node


def test_the_gates_of_a_cell_are_packed_from_the_files_tensor_with_no_copy():
    text = """(float[1, 1, 24] x, float[1, 1, 32] h) => (y, next) {
        y, next = GRU<hidden_size = 32>(x, w, r, "", "", h) }"""
    model = graph(text, w=(1, 96, 24), r=(1, 96, 32))
    layer = recir.onnx.load(model, state={"h": "next"})
    assert "computed once, in bind" not in layer.recurrence.explain()
    assert "*" not in layer.recurrence.source(after="regroup").partition("w[")[2].partition("]")[0]
    inputs, wanted = stepped(model, {"h": "next"})
    assert is_close(layer.run(layer.init(), *inputs), wanted)


def test_large_weights_are_joined_once_and_not_for_each_token():
    text = "(float[1, 256] x) => (y) { w = Concat<axis = 1>(a, b)  y = MatMul(x, w) }"
    layer = recir.onnx.load(graph(text, a=(256, 200), b=(256, 200)), backend="reference")
    assert "where" in layer.recurrence.source(after="split")
    assert "where" not in layer.recurrence.source(after="hoist")


def test_a_states_initializer_is_a_weight():
    model = graph("(float[2] x, float[2] s) => (y, t) { t = Add(s, x)  y = Neg(t) }", s=(2,))
    layer = recir.onnx.load(model, state={"s": "t"}, backend="reference")
    other = layer.recurrence.bind({"s": [3, 4]})
    assert other.step(other.init(), [1, 1]).tolist() == [-4, -5]


@pytest.mark.parametrize(
    ("body", "first", "second"),
    [
        ("y = Pow(x, c)", np.float32(2), np.float32(3)),
        ("y = Gather(x, c)", [0, 1], [1, 0]),
        ("s = SplitToSequence(x)  k = Cast<to = 6>(c)  y = SequenceAt(s, k)", *np.float32([0, 1])),
        ('y = Resize(x, "", c)', np.float32([2]), np.float32([3])),
        ("p = Constant<value_ints = [1, 1]>()  y = Pad(x, p, c)", np.float32(0), np.float32(1)),
        ("m = Greater(c, c)  y = Where(m, x, c)", np.float32([1, 2]), np.float32([2, 1])),
    ],
)
def test_other_values_for_what_the_node_was_built_from_are_refused(body, first, second):
    model = graph(f"(float[2] x) => (y) {{ {body} }}", c=first)
    layer = recir.onnx.load(model, state={}, backend="reference")
    layer.recurrence.bind({**layer.weights, "c": np.asarray(first)})
    with pytest.raises(recir.UsageError, match="the tensor 'c' differs"):
        layer.recurrence.bind({**layer.weights, "c": np.asarray(second)})


@pytest.mark.parametrize("pads", [(2, 2), (4, 0)])
def test_a_sequence_graph_gives_a_second_trainings_rows_or_refuses(pads):
    text = f"""(float[1, 2, T] x) => (y) {{
        t = Conv<pads = [{pads[0]}, 0]>(x, v, b)  y = Conv<pads = [{pads[1]}, 0]>(t, w) }}"""
    model = graph(text, v=(2, 2, 3), b=(2,), w=(2, 2, 3))
    layer = recir.onnx.load(model, time={"x": 2}, backend="reference")
    other, tensors = retrained(model)
    x = noise(np.random.default_rng(1), (1, 2, 9))
    try:
        layer = layer.recurrence.bind({**layer.weights, **tensors})
    except recir.UsageError as error:
        assert not pads[1] and "differs" in str(error)  # the second history starts at the bias
        return
    (y,) = session_of(other).run(None, {"x": x})
    assert is_close(layer.run(layer.init(), by_token(x, 2)), by_token(y, 2))
