"""Integers against ONNX Runtime, with operands of every size that come in through states."""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from nodes import assert_prints_back
from onnx_graphs import graph, session_of

import recir
import recir.onnx
from recir.api.internal import core_of

TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SIGNED, UNSIGNED, LONG = TYPES[::2], TYPES[1::2], ["int32", "int64"]
CASES = {
    "z = Add(a, b)": TYPES,
    "z = Mul(a, b)": TYPES,
    "t = Sub(a, b)  z = Abs(t)": TYPES,
    "z = Div(a, b)": TYPES,
    "z = Mod(a, b)": TYPES,
    "t = Neg(a)  z = Sign(t)": SIGNED,
    "t = Max(a, b)  z = Min(t, big)": ["int32", "uint32", "int64", "uint64"],
    "t = Less(a, b)  z = Where(t, a, big)": LONG,
    "t = GreaterOrEqual(a, b)  z = CastLike(t, a)": TYPES,
    "t = Equal(a, big)  z = CastLike(t, a)": TYPES,
    "t = BitwiseXor(a, big)  u = BitwiseNot(t)  v = BitwiseOr(u, b)  z = BitwiseAnd(v, a)": TYPES,
    'z = BitShift<direction = "LEFT">(a, by)': ["uint8", "uint32", "uint64"],
    'n = BitwiseAnd(b, by)  z = BitShift<direction = "RIGHT">(a, n)': ["uint8", "uint32", "uint64"],
    "t = Cast<to = 3>(a)  z = CastLike(t, a)": TYPES,
    "t = Cast<to = 12>(a)  z = CastLike(t, a)": TYPES,
    "f = Cast<to = 1>(a)  g = Mul(f, half)  z = CastLike(g, a)": TYPES,
    "z = CumSum(a, zero)": LONG,
    "t = ReduceMax(a)  u = ReduceMin(b)  v = Sub(t, u)  z = Add(v, a)": ["int32"],
    "t = ArgMin(a)  u = Gather(b, t)  z = Add(u, a)": ["int32"],
    "z, places = TopK<largest = 0>(a, all)": LONG,
    "t = MatMul(a, b)  z = Add(t, a)": LONG,
    "t = Concat<axis = 0>(big, a)  z = Gather(t, picks)": LONG,
}
SIZE = 24


def whole(rng, dtype):
    """Of every length, with the ends of the type, and never 0 or -1."""
    info = np.iinfo(dtype)
    values = rng.integers(info.min, info.max, SIZE, dtype) >> rng.integers(
        0, info.bits, SIZE, dtype
    )
    values[rng.permutation(SIZE)[:2]] = info.min, info.max
    return np.where((values == 0) | (values + 1 == 0), 3, values).astype(dtype)


def results(text, dtype, backend="reference", **given):
    rng, kind = np.random.default_rng(len(text)), f"{dtype}[{SIZE}]"
    given = {"a": whole(rng, dtype), "b": whole(rng, dtype)} | given
    stored = {"big": given["a"][:1] | np.iinfo(dtype).max // 3, "half": np.float32(0.5)}
    stored |= {"by": (np.arange(SIZE) * 7 % np.iinfo(dtype).bits).astype(dtype), "zero": 0}
    stored |= {"all": [SIZE], "picks": np.arange(SIZE) * 5 % SIZE}
    model = graph(
        f"(float[1] x, {kind} a, {kind} b) => (y, z, c) {{ y = Neg(x)  c = Identity(b)  {text} }}",
        18,
        **stored,
    )
    layer = recir.onnx.load(model, state={"a": "z", "b": "c"}, backend=backend)
    assert_prints_back(core_of(layer).written)
    state = layer.init({name: values.astype(np.int64) for name, values in given.items()})
    layer.step(state, 0)
    return state.to_dict()["a"].astype(np.int64), model, given


@pytest.mark.parametrize("text", CASES)
def test_an_op_is_exact_in_each_type(text):
    for dtype in CASES[text]:
        found, model, given = results(text, dtype)
        (wanted,) = session_of(model).run(["z"], given | {"x": np.float32([0])})
        np.testing.assert_array_equal(found, wanted.astype(np.int64), dtype)


@pytest.mark.parametrize(
    ("text", "by_numpy"),
    [
        ("z = Mod<fmod = 1>(a, b)", np.fmod),
        ("three = Constant<value_int = 3>()  z = Pow(a, three)", lambda a, b: a**3),
        ("t = ReduceSum(a)  z = Add(t, b)", lambda a, b: a.sum(dtype=a.dtype) + b),
        ("t = ReduceProd(a)  z = Add(t, b)", lambda a, b: a.prod(dtype=a.dtype) + b),
        ("t = ReduceMax(a)  z = Add(t, b)", lambda a, b: a.max() + b),
    ],
)
def test_what_onnx_runtime_computes_in_doubles_is_exact_too(text, by_numpy):
    for dtype in LONG:
        found, _, given = results(text, dtype)
        np.testing.assert_array_equal(found, by_numpy(*given.values()))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_histories_and_running_sums_hold_long_integers(dtype):
    text = f"""({dtype}[T, 2] x) => (y) {{
        hashed = Mul(x, big)  late = Pad(hashed, pads)  before = Slice(late, zero, back, zero)
        mixed = BitwiseXor(hashed, before)  long = Cast<to = 7>(mixed)  total = CumSum(long, axis)
        y = Mod(total, prime) }}"""
    stored = {"big": np.array(np.iinfo(dtype).max // 3, dtype), "pads": [1, 0, 0, 0], "axis": 0}
    model = graph(text, 18, **stored, zero=[0], back=[-1], prime=65521)
    x = np.random.default_rng(0).integers(0, 2**20, (9, 2)).astype(dtype)
    layer = recir.onnx.load(model, time={"x": 0}, backend="reference")
    (wanted,) = session_of(model).run(None, {"x": x})
    np.testing.assert_array_equal(layer.run(layer.init(), x), wanted)


def test_a_compiled_hash_has_the_bits_of_onnx_runtime():
    text = """t = Mul(a, big)  u = BitShift<direction = "RIGHT">(t, by)  v = BitwiseXor(t, u)
              z = Mod(v, b)"""
    found, model, given = results(text, "uint64", "numba")
    (wanted,) = session_of(model).run(["z"], given | {"x": np.float32([0])})
    np.testing.assert_array_equal(found, wanted.astype(np.int64))


def loaded(text, state=None, **stored):
    return recir.onnx.load(graph(text, **stored), state=state or {}, backend="reference")


def test_a_counter_starts_at_its_initializer_and_goes_on_past_the_floats():
    text = "(float[1] x, int64[1] n) => (y, m) { m = Add(n, one)  y = Mod(m, seven) }"
    layer = loaded(text, {"n": "m"}, n=[2**40 + 1], one=1, seven=7)
    rows = layer.run(layer.init(), np.zeros(9, np.float32))
    assert rows.ravel().tolist() == [(2**40 + 2 + t) % 7 for t in range(9)]


@pytest.mark.parametrize(
    ("body", "good", "bad", "message"),
    [
        ("y = Gather(table, x)", [-3, 2], [3, -4], "index of 'y Gather' is out of range"),
        ("y = GatherElements(table, x)", [-3, 2], [3, -4], "out of range, for a size of 3"),
        ("y = Div(x, x)", [5], [0], "'y Div' divides by zero"),
        ("y = Neg(x)", [2**24], [0.5, 2.0**25, np.nan], "the input 'x' takes only whole numbers"),
        ("y = Mul(x, x)", [4096, 8192], [4097], "the output 'y' has an integer that a float32"),
        ("y = Pow(x, x)", [3], [9], "its result is beyond 2"),
    ],
)
def test_what_has_no_exact_result_is_an_error(body, good, bad, message):
    layer = loaded(f"(int64[1] x) => (y) {{ {body} }}", table=(3,))
    layer.run(layer.init(), np.float32(good))
    for value in bad:
        with pytest.raises(recir.UsageError, match=message):
            layer.step(layer.init(), np.float32([value]))


def test_only_the_branch_that_is_taken_can_fail():
    text = """(int64[1] x) => (y) {
        inside = Less(x, three)
        y = If(inside) <then_branch = a () => (t) { t = Gather(table, x) },
                        else_branch = b () => (e) { e = Cast<to = 1>(x) }>
    }"""
    layer = loaded(text, table=np.float32([4, 5, 6]), three=3)
    assert layer.run(layer.init(), np.float32([2, 9])).ravel().tolist() == [6, 9]
    with pytest.raises(recir.UsageError, match="out of range"):
        layer.step(layer.init(), -9)


@pytest.mark.parametrize(
    "text",
    [
        "(float[3] x) => (y, at) { at = ArgMax(x)  y = Gather(x, at) }",
        "(int16[3] x) => (y) { y = Cast<to = 1>(x) }",
    ],
)
def test_a_graph_that_cannot_fail_has_no_guard(text):
    assert loaded(text).recurrence.node["dialect"] == "recir-1"


def test_names_of_the_second_dialect_are_free_for_a_graph():
    layer = loaded("(int64[1] mod) => (fault) { less = Neg(mod)  fault = Mul(less, mod) }")
    assert_prints_back(core_of(layer).written)
    assert layer.step(layer.init(), 3).tolist() == [-9]
