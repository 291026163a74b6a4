"""Each bad file or option gets an error that names the cause."""

import itertools

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx
from onnx_graphs import graph

import recir
import recir.onnx

STATE = {"h": "next"}
CELL = """(float[batch, 3] x, float[batch, 4] h, int64 rate)
    => (float[batch, 3] y, float[batch, 4] next) {
    sums = MatMul(x, w)  next = Add(h, sums)  gain = Cast<to = 1>(rate)  y = Mul(x, gain)
}"""
GOOD = {"state": STATE, "shapes": {"x": (1, 3)}, "constants": {"rate": 2}}


def cell():
    return graph(CELL, w=(3, 4))


def refusal(source, error=recir.UsageError, **options):
    with pytest.raises(error) as caught:
        recir.onnx.load(source, **options, backend="reference")
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shapes": {}}, "'x' has a size that is left open, in [batch, 3]. Call recir.onnx.load("),
        ({"shapes": {"x": (1, 5)}}, "[batch, 3], which [1, 5] does not fit"),
        ({"shapes": {"x": (0, 3)}}, "positive integers"),
        ({"shapes": {"x": 3}}, "positive integers"),
        (
            {"shapes": {"x": (1, 3), "h": (2, 4)}, "state": {"h": "y"}},
            "the state 'h' has the shape",
        ),
        ({"state": {"hh": "next"}}, "'hh' is not an input of the graph"),
        ({"state": {"h": "nxt"}}, "'nxt' is not an output of the graph"),
        ({"outputs": ["z"]}, "'z' is not an output of the graph"),
        ({"outputs": "y"}, "outputs must list one or more names"),
        ({"state": ["h"]}, "state must map the names of inputs"),
        ({"state": {"h": "next", "x": "y"}}, "no input that is neither a state nor a constant"),
        ({"constants": {"rate": 0.5}}, "must be of the type int64"),
        ({"constants": {"rate": [1, 2]}}, "must have the shape []"),
        ({"time": {"x": 2}}, "'x' has 2 axes"),
        ({"time": {"x": np.int64(0)}, "shapes": {}}, "'h' has a size that is left open"),
        ({"time": {"h": 0}}, "'h' is a state"),
    ],
)
def test_options(change, cause):
    recir.onnx.load(cell(), **GOOD, backend="reference")
    assert cause in refusal(cell(), **(GOOD | change))


def test_one_error_counts_every_unsupported_op_and_type():
    text = """(float[3, 3] x, double[2] d, bool flag) => (y, e) {
        a = Det(x)  b = vendor.Magic(a)  c = vendor.Magic(b)  n = NonZero(c)  m = NonZero(x)
        z = If(flag) <then_branch = one () => (p) { p = vendor.Magic(n) },
                      else_branch = other () => (q) { q = Relu(m) }>
        y = Relu(z)  e = Neg(d)
    }"""
    listed = refusal(graph(text), state={}).partition("does not support: ")[2].split(", ")
    assert set(listed) == {"vendor.Magic (3)", "NonZero (2)", "Det (1)", "the type float64 (2)"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('y = MaxPool<kernel_shape = [2], auto_pad = "SAME">(x)', "with auto_pad 'SAME'"),
        (
            'y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, , same)',
            "Resize with tf_crop_and_resize",
        ),
        ("y = Slice(x, back, most, back, back)", "backwards with the largest integer"),
        ("s = SplitToSequence<axis = 2>(x, same)  y = SequenceAt(s, two)", "into [1, 1, 3]"),
        (
            "s = SequenceConstruct(x)  t = SequenceInsert(s, x, two)  y = SequenceAt(t, two)",
            "inserts at position 2 of a list of 1",
        ),
    ],
)
def test_what_cannot_be_followed_is_not_ignored(body, cause):
    stored = {"roi": np.float32([0, 0, 0, 1, 1, 0.5]), "same": [1, 1, 3], "two": 2}
    stored |= {"back": [-1], "most": [2**63 - 1]}
    assert cause in refusal(graph(f"(float[1, 1, 3] x) => (y) {{ {body} }}", **stored))


def test_a_constant_has_to_fit_its_type():
    model = graph("(float16[1] x, float16[1] c) => (y) { y = Mul(x, c) }")
    assert "too large for the type float16" in refusal(model, constants={"c": 1e5})


def test_operands_that_do_not_fit_name_the_node():
    model = graph("(float[3] x) => (y) { y = MatMul(x, w) }", w=(4, 2))
    assert refusal(model).startswith("MatMul node 'y' is not valid")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, nothing)", "it reads 'nothing', which nothing gives"),
        ("z = Add(x, y)  y = Neg(z)", "which nothing gives"),
        ("y = Neg(x)  y = Abs(x)", "defines 'y' twice"),
    ],
)
def test_a_broken_graph(body, cause):
    assert cause in refusal(graph(f"(float[3] x) => (y) {{ {body} }}"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: data.replace(b"sums", b"s\xffms"),
    ],
)
def test_a_damaged_file(damage, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(damage(cell().SerializeToString()))
    assert f"{path} is damaged" in refusal(path, **GOOD)


def test_a_damaged_tensor():
    model = cell()
    model.graph.initializer[0].raw_data = bytes(8)
    assert "the tensor 'w' is damaged" in refusal(model, **GOOD)


def test_what_is_not_a_file(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "cannot read" in refusal(tmp_path)
    assert "a path or a ModelProto" in refusal(5)


@pytest.mark.parametrize("place", ["above", "absolute", "link", "absent", "short"])
def test_external_data_has_to_be_whole_and_in_the_models_folder(place, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (outside := tmp_path / "weights").write_bytes(bytes(48))
    (folder / "short").write_bytes(bytes(8))
    if place == "link":
        (folder / "link").symlink_to(outside)
    model = cell()
    location = {"above": "../weights", "absolute": str(outside)}.get(place, place)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, length=48)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert "inside the model's folder" in refusal(folder / "model.onnx", **GOOD)
    assert "external data is not loaded" in refusal(model, **GOOD)


def test_external_data_may_lie_where_the_model_links_to(tmp_path):
    """That is the layout of the Hugging Face cache."""
    for name in "blobs", "snapshot":
        (tmp_path / name).mkdir()
    path, options = tmp_path / "snapshot" / "model.onnx", {"location": "data", "size_threshold": 0}
    onnx.save(cell(), path, save_as_external_data=True, **options)
    for name, blob in ("model.onnx", "1a"), ("data", "2b"):
        path.with_name(name).rename(tmp_path / "blobs" / blob)
        path.with_name(name).symlink_to(f"../blobs/{blob}")
    layers = [recir.onnx.load(source, **GOOD, backend="reference") for source in (path, cell())]
    np.testing.assert_equal(*(dict(layer.weights) for layer in layers))
    (tmp_path / "blobs" / "2b").rename(tmp_path / "elsewhere")
    (tmp_path / "blobs" / "2b").symlink_to("../elsewhere")
    assert "leads out of it" in refusal(path, **GOOD)


@pytest.mark.parametrize(
    ("first", "error", "cause"),
    [("Relu", recir.LimitError, "100,000 nodes"), ("vendor.f9", recir.UsageError, "calls itself")],
)
def test_functions_are_counted_before_they_are_inlined(first, error, cause):
    model, names = graph("(float[2] x) => (y) { y = vendor.f9(x) }"), "abcdefghijk"
    for depth in range(10):
        op = f"vendor.f{depth - 1}" if depth else first
        body = " ".join(f"{b} = {op}({a})" for a, b in itertools.pairwise(names))
        header = '<domain: "vendor", opset_import: ["" : 17, "vendor" : 1]>'
        model.functions.append(
            onnx.parser.parse_function(f"{header} f{depth} (a) => (k) {{{body}}}")
        )
    assert cause in refusal(model, error)


def test_each_use_of_an_unsupported_function_is_counted():
    body = "f = HannWindow(x)  n = Cast<to = 7>(f)  y = HannWindow(n)"
    assert "HannWindow (2)" in refusal(graph(f"(int64 x) => (y) {{ {body} }}"))


def test_arithmetic_in_float64_is_refused():
    assert "the type float64 (2)" in refusal(graph("(double[2] x) => (y) { y = Add(x, x) }"))


def test_a_newer_opset():
    assert "needs a newer onnx package" in refusal(graph(CELL, 999, w=(3, 4)), **GOOD)


@pytest.mark.parametrize(
    "body", ["y = Expand(x, huge)", "c = ConstantOfShape(huge)  y = Add(x, c)", "y = Tile(x, huge)"]
)
def test_a_huge_tensor_is_refused_before_it_is_made(body):
    model = graph(f"(float[1] x) => (y) {{ {body} }}", huge=np.array([2**40]))
    assert "more than 2^26 elements" in refusal(model, recir.LimitError)


def test_huge_weights_are_refused_before_they_are_read():
    model = cell()
    model.graph.initializer[0].dims[0] = 2**30
    assert "more than 2^27 elements" in refusal(model, recir.LimitError, **GOOD)
