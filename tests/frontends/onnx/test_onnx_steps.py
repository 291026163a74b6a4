"""Step graphs, held to ONNX Runtime."""

import math
import re

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import mutate_graphs
import onnx
from numpy.testing import assert_array_equal
from onnx import helper
from onnx_graphs import check_steps, graph, is_close, onnxruntime, stepped
from processes import in_another_process

import recir
import recir.onnx
from recir.frontends.onnx import importer

CELL = """(float[1, 3] x, float[1, 4] h) => (float[1, 2] y, float[1, 4] next, float[1, 3] echo) {
    both = Concat<axis = 1>(x, h)  sums = Gemm<transB = 1>(both, w, b)  next = Tanh(sums)
    y = MatMul(next, v)  echo = Neg(x)
}"""
STATE = {"h": "next"}


def cell(opset=17):
    return graph(CELL, opset, w=(4, 7), b=(4,), v=(4, 2))


def rows_of(source, **options):
    layer = recir.onnx.load(source, state=STATE, backend="reference", **options)
    return layer.run(layer.init(), np.arange(12, dtype=np.float32).reshape(4, 3) / 9)


def test_the_layer_has_the_graphs_names_and_order():
    rec = check_steps(cell(), STATE, "numba").recurrence
    assert [(part.name, part.shape) for part in rec.outputs] == [("y", (1, 2)), ("echo", (1, 3))]
    assert [(tensor.name, tensor.shape) for tensor in rec.state] == [("h", (1, 4))]
    assert tuple(rec.input_widths) == (3,)


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 21])
def test_opsets(opset):
    check_steps(cell(opset), STATE)


@pytest.mark.parametrize("name", ["_x", "__metadata__", "sum", "i4", "9", "a/b:0", "{i}", "é\n"])
def test_any_name_will_do(name):
    for old in ("x", "h", "y", "sums"):
        model = cell()
        for value in (*model.graph.input, *model.graph.output):
            value.name = name if value.name == old else value.name
        model.graph.node[1].name = name
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = [name if each == old else each for each in names]
        check_steps(model, {name if old == "h" else "h": "next"}, tokens=2)


def test_shape_arithmetic_and_a_constant_if_leave_nothing():
    text = """(float[batch, n] x, int64 rate) => (y) {
        wide = Equal(rate, high)
        y = If(wide) <then_branch = one () => (p) {
            shape = Shape(x)  size = Gather(shape, last)  half = Div(size, two)
            wanted = Concat<axis = 0>(two, half)  folded = Reshape(x, wanted)  p = Transpose(folded)
        }, else_branch = other () => (q) { q = Det(x) }>
    }"""
    options = {"shapes": {"x": (1, 6)}, "constants": {"rate": 16000}, "backend": "reference"}
    layer = recir.onnx.load(graph(text, high=16000, last=[1], two=[2]), **options)
    assert layer.step(layer.init(), np.arange(6.0)).tolist() == [0, 3, 1, 4, 2, 5]
    assert "let" not in layer.recurrence.node


def test_a_cache_that_is_shifted_by_slice_and_scatter_is_never_copied():
    text = """(float[1, 1, 16] x, float[2, 9, 16] cache) => (y, kept) {
        old = Slice(cache, one, two)  line = Concat<axis = 1>(old, x)
        y = Conv(line, w)
        recent = Slice(line, one, ten, one)  kept = ScatterND(cache, place, recent)
    }"""
    model = graph(text, w=(2, 10, 3), one=[1], two=[2], ten=[10], place=[[1]])
    layer = check_steps(model, {"cache": "kept"}, "numba", tokens=12)
    assert largest_let(layer) == layer.recurrence.out_width


def largest_let(layer):
    node = layer.recurrence.node
    lets = (let for let in node["let"] if not re.match(r"\w+_w\[", let))  # copies of weights
    targets = (re.search(r"\[(.*?)\]", let)[1].split(",") for let in lets)
    return max(math.prod(node["index"].get(index, 1) for index in each) for each in targets)


def test_a_dilated_window_copies_only_the_rows_that_it_takes():
    text = """(float[1, 2, 1] x, float[1, 4, 6] past) => (y, next) {
        t = Tanh(x)  new = Concat<axis = 1>(x, t)  all = Concat<axis = 2>(past, new)
        y = Conv<dilations = [6]>(all, w)  next = Slice(all, one, end, two)
    }"""
    model = graph(text, w=(3, 4, 2), one=[1], two=[2], end=[7])
    assert largest_let(check_steps(model, {"past": "next"}, tokens=9)) == 4 * 2


@pytest.mark.parametrize("use", ["MatMul(all, q)", "ArgMax<axis = 1>(all)"])
def test_cached_keys_are_read_where_they_lie(use):
    text = f"""(float[1, 400] k, float[400] q, float[3, 400] past) => (y, next) {{
        all = Concat<axis = 0>(past, k)  y = {use}  next = Slice(all, one, end)
    }}"""
    assert largest_let(check_steps(graph(text, one=[1], end=[4]), {"past": "next"})) < 400


@pytest.mark.parametrize("opset", [10, 17])
def test_a_graph_that_onnx_runtime_has_optimised(opset, tmp_path):
    clip = "Clip(c, low, high)" if opset > 10 else "Clip<min = -0.1, max = 0.2>(c)"
    text = f"""(float[1, 2, 5] x) => (y) {{
        c = Conv(x, w, b)  a = {clip}  d = Conv<pads = [1, 1]>(a, w)
        e = HardSigmoid<alpha = 0.4, beta = 0.3>(d)  f = Flatten(e)  g = Gemm(f, v, b)
        h = LeakyRelu<alpha = 0.3>(g)  s = Sigmoid(h)  u = Mul(h, s)  t = Transpose(u)
        p = MatMul(t, g2)  y = Mul(p, high)
    }}"""
    bounds = {"low": np.float32(-0.1), "high": np.float32(0.2)}
    model = graph(text, opset, w=(2, 2, 3), b=(2,), v=(6, 2), g2=(1, 3), **bounds)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    fused = onnx.load(path)
    assert {node.op_type for node in fused.graph.node} >= {"FusedConv", "FusedGemm", "FusedMatMul"}
    check_steps(fused, {})


@pytest.mark.parametrize("flag", ["transA", "transB", "transBatchA", "transBatchB"])
def test_a_fused_product(flag):
    body = f"y = com.microsoft.FusedMatMul<{flag} = 1, alpha = 0.5>(x, w)"
    model = graph(f"(float[3, 3, 3] x) => (y) {{ {body} }}", w=(3, 3, 3))
    model.opset_import.add(domain="com.microsoft", version=1)
    check_steps(model, {})


def test_nonzero_may_count():
    text = "(float[2, 3] x) => (y) { r = Relu(x)  places = NonZero(r)  y = Shape(places) }"
    check_steps(graph(text), {})


def test_an_output_may_be_a_state_or_an_input_as_it_came():
    text = """(float[2] x, float[2] a, float[2] b) => (float[2] x, float[2] a, sum, moved) {
        sum = Add(a, x)  moved = Identity(a)
    }"""
    check_steps(graph(text), {"a": "sum", "b": "moved"})


def test_a_state_may_count_in_integers_and_steer_a_gather():
    text = """(float[5] x, int64[1] count) => (y, later) {
        place = Mod(count, five)  y = Gather(x, place)  later = Add(count, three)
    }"""
    model = graph(text, five=[5], three=[3])
    layer = recir.onnx.load(model, state={"count": "later"}, backend="reference")
    rows = layer.run(layer.init(), np.tile(np.float32([10, 11, 12, 13, 14]), (6, 1)))
    assert rows.ravel().tolist() == [10, 13, 11, 14, 12, 10]


def test_a_condition_known_at_run_time_chooses_between_both_branches():
    text = """(float[3] x) => (y) {
        total = ReduceSum<keepdims = 0>(x)  loud = Greater(total, zero)
        y = If(loud) <then_branch = one () => (p) { p = Exp(x) },
                      else_branch = other () => (q) { q = Abs(x) }>
    }"""
    check_steps(graph(text, zero=np.float32(0)), {}, tokens=12)


@pytest.mark.parametrize("text", ["CONTROL", "SIGNALS"])
def test_control_flow_and_signals(text):
    check_steps(*mutate_graphs.written_graph(getattr(mutate_graphs, text)))


@pytest.mark.parametrize(
    ("op", "opset"),
    [
        ("ConvTranspose<group = 2>(c, w, b)", 17),
        ("BatchNormalization(c, two, two, two, two)", 9),
        ("Softmax<axis = 1>(c)", 11),
    ],
)
def test_ops_on_constants_are_folded_as_they_would_run(op, opset):
    stored = {"c": (1, 2, 3), "w": (2, 3, 2), "b": (6,), "two": np.float32([1, 2])}
    model = graph(f"(float[1] x) => (y) {{ z = {op}  y = Add(x, z) }}", opset, **stored)
    check_steps(model, {})
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    del model.graph.initializer[:]
    assert len(check_steps(model, {}).recurrence.node["let"]) == 1  # that of the Add


def test_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(cell(), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_array_equal(rows_of(path), rows_of(cell()))
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        assert tensor.external_data.pop().key == "length"  # which is optional
    path.write_bytes(model.SerializeToString())
    assert_array_equal(rows_of(path), rows_of(cell()))


def test_float16_initializers():
    text = "(float[4] x) => (y) { wide = Cast<to = 1>(w)  y = MatMul(x, wide) }"
    check_steps(graph(text, w=np.linspace(-1, 1, 12, dtype=np.float16).reshape(4, 3)), {})


def test_a_float16_graph_is_computed_in_float32():
    model = graph("(float16[1] x) => (float16[1] y) { y = Add(x, w) }", w=np.float16([2048]))
    layer = recir.onnx.load(model, backend="reference")
    assert layer.step(layer.init(), np.float16([1])).tolist() == [2049]


def test_weights_that_are_listed_as_inputs_stay_weights():
    model = cell()
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [4]))
    assert_array_equal(rows_of(model), rows_of(cell()))


def test_a_second_load_reads_the_cache(monkeypatch):
    first = rows_of(cell())
    monkeypatch.setattr(importer, "imported", lambda *_: pytest.fail("imported again"))
    assert_array_equal(rows_of(cell()), first)
    with pytest.raises(pytest.fail.Exception):
        rows_of(cell(), cache=False)


def test_a_cached_file_loads_without_importing_onnx(tmp_path):
    onnx.save(cell(), path := tmp_path / "model.onnx")
    rows_of(path)
    load = f"recir.onnx.load({str(path)!r}, state={STATE}, backend='reference')"
    assert "False" in in_another_process(
        f"import sys, recir.onnx; {load}; print('onnx' in sys.modules)"
    )


def test_the_cache_sees_other_external_data_and_other_constants(tmp_path):
    path, weights = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(cell(), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert rows_of(path)[:, :2].any()
    weights.write_bytes(bytes(weights.stat().st_size))
    assert not rows_of(path)[:, :2].any()
    onnx.save(graph("(float[1] x, float[2000] c) => (y) { y = Add(x, c) }"), path)
    for c in np.eye(2000, dtype=np.float32)[900:902]:
        layer = recir.onnx.load(path, state={}, constants={"c": c}, backend="reference")
        assert_array_equal(layer.step(layer.init(), np.float32([0])), c)


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    rows_of(cell())
    assert "loading" in capsys.readouterr().err


def test_a_saved_layer_opens_without_onnx(tmp_path):
    (inputs,), wanted = stepped(cell(), STATE)
    np.save(tmp_path / "x.npy", inputs)
    recir.onnx.load(cell(), state=STATE, backend="reference").save(tmp_path / "m.safetensors")
    code = f"""
import os, sys; sys.modules["onnx"] = None
import numpy as np, recir
os.chdir({str(tmp_path)!r})
layer, _ = recir.load_checkpoint("m.safetensors", backend="reference")
np.save("y.npy", layer.run(layer.init(), np.load("x.npy")))
try:
    import recir.onnx
except recir.RecirError as error:
    print(error)
"""
    assert "pip install onnx" in in_another_process(code)
    assert is_close(np.load(tmp_path / "y.npy"), wanted)


def test_random_and_damaged_graphs():
    outcomes = {mutate_graphs.outcome(seed) for seed in range(160)}
    assert outcomes >= {"step ran", "sequence ran", "damaged compared", "damaged UsageError"}


def test_random_ops():
    """Those that are not compared are invalid, or have a type that ONNX Runtime lacks."""
    outcomes = [mutate_graphs.outcome(seed) for seed in range(5, 2400, 8)]
    assert outcomes.count("op compared") > 0.85 * len(outcomes)


def test_a_function_has_its_default_attributes():
    model, state = mutate_graphs.written_graph(mutate_graphs.FUNCTIONS)
    before = model.SerializeToString()
    check_steps(model, state)
    assert model.SerializeToString() == before


def test_only_a_function_may_name_the_opset():
    text = """(float[1, 2, 2] x) => (y) { y = vendor.f(x) }
        <domain: "vendor", opset_import: ["" : 17]> f (a) => (b) { b = Softmax(a) }"""
    del (model := graph(text)).opset_import[0]
    layer = recir.onnx.load(model, backend="reference")
    assert layer.step(layer.init(), np.zeros(4)).tolist() == [0.5] * 4


@pytest.mark.parametrize(
    ("op", "wanted"),
    [
        ("Add<broadcast = 1, axis = 0>", lambda x, w: x + w[:, None, None]),
        ("Mul<broadcast = 1, axis = 1>", lambda x, w: x * w[:, None]),
        ("Pow<broadcast = 1, axis = 1>", lambda x, w: x ** w[:, None]),
        ("Div<broadcast = 1, axis = 2>", lambda x, w: x / w),
        ("Sub<broadcast = 1>", lambda x, w: x - w),
        ("PRelu", lambda x, w: x * w[:, None]),
    ],
)
def test_broadcasting_before_opset_7(op, wanted):
    x, w = -np.arange(1, 9, dtype=np.float32).reshape(2, 2, 2), np.float32([2, 3])
    model = graph(f"(float[2, 2, 2] x) => (y) {{ t = Identity(x)  y = {op}(t, w) }}", 6, w=w)
    layer = recir.onnx.load(model, backend="reference")
    assert is_close(layer.step(layer.init(), x.ravel()), wanted(x, w).ravel())


def test_a_loop_with_no_condition_heeds_that_of_its_body():
    text = """(float[3] x) => (y) {
        y = Loop<body = again (int64 n, bool go, float[3] v) => (bool more, float[3] u) {
            more = Less(n, one)  u = Add(v, v) }>(five, , x) }"""
    check_steps(graph(text, one=1, five=5), {})


def test_a_bool_input_is_true_unless_it_is_zero():
    text = "(bool[4] x) => (y, f) { y = Not(x)  f = Cast<to = 1>(x) }"
    layer = recir.onnx.load(graph(text), backend="reference")
    assert layer.step(layer.init(), [0, 1, 255, -0.5]).tolist() == [1, 0, 0, 0, 0, 1, 1, 1]


def test_a_state_of_integers_keeps_its_type():
    text = """(float[1] x, int8[1] h) => (y, wide, real) {
        y = Cast<to = 1>(h)  real = Add(x, y)  wide = Cast<to = 7>(real) }"""
    options = {"outputs": ["y"], "backend": "reference"}
    layer = recir.onnx.load(graph(text), state={"h": "wide"}, **options)
    assert layer.run(layer.init(), [[100]] * 3).ravel().tolist() == [0, 100, -56]
    with pytest.raises(recir.UsageError, match="'h' is int8, but its output is float32"):
        recir.onnx.load(graph(text), state={"h": "real"}, **options)


@pytest.mark.parametrize("seed", range(0, 16, 4))
def test_random_graphs_compile(seed):
    assert mutate_graphs.outcome(seed, "numba") == "step ran"


def test_a_state_starts_at_its_initializer():
    text = "(float[batch, 2] x, float[batch, 2] h) => (y, next) { next = Add(h, x)  y = Neg(h) }"
    model, options = graph(text, h=np.float32([[3, 4]])), {"state": STATE, "backend": "reference"}
    layer = recir.onnx.load(model, shapes={"x": (2, 2)}, **options)
    assert layer.run(layer.init(), np.ones((2, 4))).tolist() == [[-3, -4] * 2, [-4, -5] * 2]
    with pytest.raises(recir.UsageError, match=r"initializer of the state 'h' has the shape \[3\]"):
        recir.onnx.load(graph(text, h=(3,)), shapes={"x": (1, 2)}, **options)


def test_an_output_that_is_listed_twice_is_in_the_row_twice():
    model = graph("(float[2] x) => (a, a, b) { a = Abs(x)  b = Neg(x) }")
    layer = recir.onnx.load(model, backend="reference")
    assert layer.step(layer.init(), [1, -2]).tolist() == [1, 2, 1, 2, -1, 2]
    assert [part.name for part in layer.recurrence.outputs] == ["a", "a", "b"]
