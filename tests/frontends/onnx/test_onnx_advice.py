"""`suggest`, the errors that give the whole call, and `outputs=`."""

import re
import shlex

import pytest
from command_line import cli

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx
from onnx_graphs import graph

import recir
import recir.onnx
from recir.cli import main

STORED = {"w": (4, 4), "k": (4, 4, 3), "W": (1, 12, 4), "R": (1, 12, 4), "L": (1, 16, 4)}
STORED |= {"one": [1], "end": [9], "unit": 1}
GRU = "y = GRU<hidden_size = 4>(x, W, R)"
CASES = {
    "a state between two signals": (
        """(float[1, 4] a, float[1, 4] b, float[1, 4] d) => (float[1, 4] u, float[1, 4] v) {
            s = Add(a, d)  m = MatMul(s, w)  v = Add(m, b)  u = MatMul(v, w) }""",
        {"state": {"b": "v"}},
    ),
    "an input that is passed through, or only scaled": (
        """(float[1, 4] a, float[1, 4] b, float[1, 4] d) => (float[1, 4] u, float[1, 4] v) {
            u = Identity(b)  v = Tanh(d) }""",
        {"state": {}},
    ),
    "a cache that forgets its old value": (
        """(float[1, 4] wav_in, float[1, 4] cache_in_0, float[1, 4] cache_in_1)
            => (cache_out_1, wav_out, cache_out_0) { cache_out_0 = Identity(wav_in)
            cache_out_1 = Identity(cache_in_0)  wav_out = Add(wav_in, cache_in_1) }""",
        {"state": {"cache_in_0": "cache_out_0", "cache_in_1": "cache_out_1"}},
    ),
    "a cell's states, first and crossed": (
        """(float[1, batch, 4] a, float[1, batch, 4] b, float[T, batch, 4] d) => (y, u, v) {
            y, v, u = LSTM<hidden_size = 4>(d, L, L, , , a, b) }""",
        {"state": {"a": "v", "b": "u"}, "shapes": dict.fromkeys("abd", (1, 1, 4))},
    ),
    "the states of a cell that is written out, crossed": (
        """(float[1, 4] a, float[1, 4] b, float[1, 4] d) => (y, u, v) {
            s = Add(a, b)  g = MatMul(s, w)  kept = Mul(g, d)  u = Add(kept, g)
            t = Tanh(u)  v = Mul(g, t)  y = MatMul(v, w) }""",
        {"state": {"b": "v", "d": "u"}},
    ),
    "inputs counted from 1 and outputs from 0": (
        """(float[1, 4] input_1, float[1, 4] input_2, float[1, 4] input_3)
            => (output_0, output_1, output_2) {
            output_1 = Add(input_1, input_2)  m = MatMul(output_1, w)
            output_2 = Add(m, input_3)  output_0 = MatMul(output_2, w) }""",
        {"state": {"input_2": "output_1", "input_3": "output_2"}},
    ),
    "a counter": (
        """(float[4] x, int64 n) => (y, int64 m) {
            f = Cast<to = 1>(n)  y = Add(x, f)  m = Add(n, unit) }""",
        {"state": {"n": "m"}},
    ),
    "open axes without telling names": (
        f"(float[p, q, 4] z) => (y) {{ x = Transpose<perm = [1, 0, 2]>(z)  {GRU} }}",
        {"time": {"z": 1}, "shapes": {"z": (1, None, 4)}},
    ),
    "a fixed length": (f"(float[5, 5, 4] x) => (y) {{ {GRU} }}", {"time": {"x": 0}}),
    "one step": (
        f"(float[1, 1, 4] z) => (y) {{ x = Transpose<perm = [1, 0, 2]>(z)  {GRU} }}",
        {"time": {"z": 1}},
    ),
    "a convolution along an open axis": (
        """(float[1, 4, n] x, float[1, 1, n] gain) => (y) {
            s = Mul(x, gain)  y = Conv<pads = [2, 0]>(s, k) }""",
        {"time": {"x": 2, "gain": 2}},
    ),
    "a convolution along a fixed axis": (
        "(float[batch, 4, 9] x) => (y) { y = Conv(x, k) }",
        {"state": {}, "shapes": {"x": (1, 4, 9)}},
    ),
}


def refusal(model, **options):
    with pytest.raises(recir.UsageError) as caught:
        recir.onnx.load(model, **options, backend="reference")
    return str(caught.value)


@pytest.mark.parametrize("name", CASES)
def test_the_keywords_follow_from_the_graph(name, tmp_path):
    text, wanted = CASES[name]
    onnx.save(model := graph(text, **STORED), path := tmp_path / "a model.onnx")
    assert recir.onnx.suggest(path) == recir.onnx.suggest(model) == wanted
    layer = recir.onnx.load(path, **wanted, backend="reference")
    assert bool(layer.recurrence.state) == (wanted.get("state") != {})
    if wanted != {"state": {}}:
        advice = re.search(r"Call (.*?\))(\. |$)", refusal(path))
        assert eval(advice[1]).recurrence.node == layer.recurrence.node
        flags = re.search(r"Give the options (.*?)(\. |$)", cli("import", path).err)[1]
        main(["import", str(path), "-o", str(tmp_path / "saved"), *shlex.split(flags)])
        assert recir.load_checkpoint(tmp_path / "saved")[0].recurrence.node == layer.recurrence.node


def test_a_size_that_only_the_user_knows_is_marked():
    text = """(float[batch, samples] x, float[batch, 4] h) => (y, float[batch, 4] next) {
        y = ReduceSum(x)  next = Add(h, y) }"""
    assert recir.onnx.suggest(graph(text))["shapes"] == {"x": (1, None), "h": (1, 4)}
    assert "shapes={'x': (1, ?), 'h': (1, 4)})" in refusal(graph(text))
    assert "Only you can know the size of axis 1 of 'x'" in refusal(graph(text))
    assert "shapes={'x': (2, 7), 'h': (2, 4)})" in refusal(graph(text), shapes={"x": (2, 7)})


@pytest.mark.parametrize(
    "options", [{"shapes": {"x": (1, 1, 4)}}, {"time": {"x": 1}, "shapes": {"x": (1, 1, 4)}}]
)
def test_memory_is_dropped_only_on_request(options):
    model = graph(f"(float[T, batch, 4] x) => (y) {{ {GRU} }}", **STORED)
    assert "time={'x': 0}" in refusal(model, **options)
    assert not recir.onnx.load(model, state={}, **options, backend="reference").recurrence.state


def test_a_recurrence_along_no_axis_of_an_input_needs_a_word_too():
    body = f"x = Expand(z, shape)  {GRU}"
    model = graph(f"(float z) => (y) {{ {body} }}", shape=[3, 1, 4], **STORED)
    assert recir.onnx.suggest(model) == {}
    assert "would remember nothing" in refusal(model)


def test_outputs_are_chosen_and_ordered(tmp_path):
    text = """(float[1, 2] x, float[1, 2] h) => (drawn, y, next) {
        drawn = Multinomial(x)  y = Neg(x)  next = Add(h, x) }"""
    model, options = graph(text), {"state": {"h": "next"}}
    assert refusal(model, **options).endswith("outputs=['y'] leaves out the others")
    layer = recir.onnx.load(model, outputs=["next", "y"], **options, backend="reference")
    assert layer.run(layer.init(), [[1, 2], [3, 4]]).tolist() == [[1, 2, -1, -2], [4, 6, -3, -4]]
    onnx.save(model, path := tmp_path / "model.onnx")
    main(["import", str(path), "-o", str(tmp_path / "saved"), "--state", "h=next", "--output", "y"])
    assert [
        part.name for part in recir.load_checkpoint(tmp_path / "saved")[0].recurrence.outputs
    ] == ["y"]
