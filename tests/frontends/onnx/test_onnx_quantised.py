"""What ONNX Runtime's quantisers write, against ONNX Runtime.

Signed weights have seven bits here. With eight, its sums saturate on a CPU without VNNI.
"""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx
from nodes import assert_prints_back
from onnx_graphs import by_token, graph, noise, session_of, shape_of, stepped
from onnxruntime import quantization

import recir
import recir.onnx
from recir.api.internal import core_of, stored_weights

SIGNED, UNSIGNED = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
DENSE = (
    """(float[2, 37] x) => (float[2, 9] y) {
        t = Gemm<transB = 1>(x, v, b)  u = LeakyRelu(t)  s = MatMul(u, w)  g = Sigmoid(s)
        m = Mul(s, g)  a = Add(m, s)  y = Softmax(a) }""",
    {"v": (20, 37), "b": (20,), "w": (20, 9)},
)
IMAGE = (
    """(float[1, 10, 6, 7] x) => (float[1, 24, 1, 1] y) {
        t = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, v, b)  r = Relu(t)
        d = Conv<group = 12, pads = [1, 0, 1, 0]>(r, w)  both = Concat<axis = 1>(r, d)
        p = MaxPool<kernel_shape = [2, 2]>(both)  q = AveragePool<kernel_shape = [1, 2]>(p)
        y = GlobalAveragePool(q) }""",
    {"v": (12, 10, 3, 3), "b": (12,), "w": (12, 1, 3, 1)},
)
CELL = (
    """(float[3, 2, 13] x) => (float[3, 2, 2, 10] y) {
        y = LSTM<hidden_size = 10, direction = "bidirectional">(x, w, r, b) }""",
    {"w": (2, 40, 13), "r": (2, 40, 10), "b": (2, 80)},
)
CAUSAL = (
    """(float[1, 12, T] x) => (float[1, T, 9] y) {
        t = Conv<pads = [4, 0], dilations = [2]>(x, v, b)  r = Relu(t)
        rows = Transpose<perm = [0, 2, 1]>(r)  y = MatMul(rows, w) }""",
    {"v": (40, 12, 3), "b": (40,), "w": (40, 9)},
)


def quantised(source, folder, form, weights=SIGNED, per_channel=False):
    model = graph(source[0], **source[1])
    del model.opset_import[1]
    onnx.save(model, plain := folder / "plain.onnx")
    options = {"weight_type": weights, "per_channel": per_channel}
    options["reduce_range"] = weights is SIGNED
    if form == "dynamic":
        quantization.quantize_dynamic(plain, small := folder / "small.onnx", **options)
        return onnx.load(small)
    rng, shape = np.random.default_rng(1), shape_of(model.graph.input[0], 23)
    samples = iter([{"x": noise(rng, shape)} for _ in range(8)])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    options |= {"quant_format": quantization.QuantFormat[form], "activation_type": weights}
    quantization.quantize_static(plain, small := folder / "small.onnx", Samples(), **options)
    return onnx.load(small)


def assert_agrees(rows, wanted, form):
    """A value that rounds to a neighbouring code moves a few results by a step or two."""
    gaps = np.abs(rows - wanted) / np.abs(wanted).max()
    assert gaps.max() < 0.03 and np.mean(gaps < 1e-5) > 0.8, form


def sums_bytes(layer):
    return "word_dot" in layer.recurrence.source(after="hoist")


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("source", "weights", "per_channel"),
    [
        (DENSE, SIGNED, True),
        (DENSE, UNSIGNED, False),
        (IMAGE, UNSIGNED, False),
        (IMAGE, SIGNED, True),
    ],
)
def test_a_step_graph(tmp_path, source, form, weights, per_channel):
    model = quantised(source, tmp_path, form, weights, per_channel)
    inputs, wanted = stepped(model, {})
    layer = recir.onnx.load(model, state={}, backend="reference")
    assert_agrees(layer.run(layer.init(), *inputs), wanted, form)
    assert_prints_back(core_of(layer).written)
    assert sums_bytes(layer) and not core_of(layer).node.guards
    assert not layer.weights.keys() & layer.recurrence.node.get("_fixed", ())


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights", [SIGNED, UNSIGNED])
def test_a_dynamic_lstm(tmp_path, weights, per_channel):
    model = quantised(CELL, tmp_path, "dynamic", weights, per_channel)
    inputs, wanted = stepped(model, {})
    layer = recir.onnx.load(model, state={}, backend="reference")
    rows = layer.run(layer.init(), *inputs)
    if weights is SIGNED:
        assert_agrees(rows, wanted, "dynamic")
    # Where the zero points differ, ONNX Runtime is far from the model that was quantised.
    assert np.abs(rows - stepped(graph(CELL[0], **CELL[1]), {})[1]).max() < 0.04
    assert sums_bytes(layer)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_sequence_graph(tmp_path, form):
    model = quantised(CAUSAL, tmp_path, form, UNSIGNED)
    x = noise(np.random.default_rng(1), (1, 12, 23))
    layer = recir.onnx.load(model, time={"x": 2}, backend="reference")
    rows = layer.run(layer.init(), by_token(x, 2))
    (wanted,) = session_of(model).run(None, {"x": x})
    if form == "dynamic":  # each token has its own range, and not that of the whole sequence
        assert np.abs(rows - wanted[0]).max() < 0.03 * np.abs(wanted).max()
    else:
        assert_agrees(rows, wanted[0], form)
    assert layer.recurrence.source(after="hoist").count("+= word_dot") == 2


def test_dynamic_quantisation_along_time_is_that_of_one_token_at_a_time(tmp_path):
    source = "(float[T, 37] x) => (float[T, 9] y) { y = MatMul(x, w) }", {"w": (37, 9)}
    model = quantised(source, tmp_path, "dynamic")
    inputs, wanted = stepped(model, {})
    layer = recir.onnx.load(model, time={"x": 0}, backend="reference")
    np.testing.assert_allclose(layer.run(layer.init(), *inputs), wanted, 1e-5)


@pytest.mark.parametrize(
    "use",
    [
        "y = Identity(q)",
        "y = Identity(f)",
        "k = Mul(s, two)  u = Mul(f, k)  v = Mul(x, k)  y = Add(u, v)",
        "g = Add(f, two)  y = Mul(g, s)",
        "u = Mul(f, s)  y = Mul(u, s)",
        "j = MatMulInteger(q, w)  g = Cast<to = 1>(j)  y = Mul(g, s)",
        "n = Neg(x)  p, t, o = DynamicQuantizeLinear(n)  y = Mul(f, t)",
    ],
)
def test_the_scale_of_a_whole_sequence_has_to_cancel(use):
    text = f"""(float[T, 2] x) => (y) {{
        q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, z)  f = Cast<to = 1>(i)
        {use} }}"""
    model = graph(text, w=np.int8([[1, 2], [3, 4]]), two=np.float32(2))
    with pytest.raises(recir.UsageError, match="DynamicQuantizeLinear on a tensor with a time"):
        recir.onnx.load(model, time={"x": 0})


@pytest.mark.parametrize("opset", [11, 13])
def test_a_quantised_softmax_takes_the_last_axis(opset):
    text = f"""(float[2, 3, 4] x) => (y) {{ q = QuantizeLinear(x, s, z)
        y = com.microsoft.QLinearSoftmax<opset = {opset}>(q, s, z, s, z) }}"""
    model = graph(text, s=np.float32(1 / 256), z=np.uint8(0))
    model.opset_import.add(domain="com.microsoft", version=1)
    inputs, wanted = stepped(model, {})
    layer = recir.onnx.load(model, backend="reference")
    np.testing.assert_allclose(layer.run(layer.init(), *inputs), wanted, atol=1)


def test_a_compiled_sum_is_exact_at_the_ends_of_its_types_and_keeps_bytes():
    rng = np.random.default_rng(0)
    w = rng.choice(np.int8([-128, 127]), (1501, 70))
    w[:, 0], x = 127, rng.choice(np.uint8([0, 255]), (3, 1501), p=[0.05, 0.95])
    text = (
        """(uint8[1, 1501] x) => (y) { t = MatMulInteger(x, w, one, zeros)  y = Mod(t, prime) }"""
    )
    zeros = rng.integers(-128, 128, 70).astype(np.int8)
    model = graph(text, w=w, one=np.uint8(1), zeros=zeros, prime=np.int32(65521))
    layer = recir.onnx.load(model, state={})
    wanted = (x.astype(int) - 1) @ (w.astype(int) - zeros)
    assert np.abs(wanted).max() > 2**25
    np.testing.assert_array_equal(layer.run(layer.init(), x), wanted % 65521)
    assert stored_weights(layer)["w"].type == "INT8"
