"""Sequence graphs with several rates and with look-ahead."""

import re
import shlex

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx
import random_rates
from command_line import REFERENCE, cli
from onnx_graphs import graph, is_close, noise, session_of
from random_rates import by_token

import recir
import recir.onnx

LENGTH, TIME = 48, {"x": 2}
OVERLAPS = np.convolve(np.tile([1, 0], LENGTH // 2), [0.5, 1, 2, 4])[:LENGTH]
# Each graph reads `x[1, 2, time]`.
STORED = {
    **{"w": (2, 2, 3), "w4": (2, 2, 4), "b": (2,), "W": (1, 6, 2), "R": (1, 6, 2), "hann": (8,)},
    **{"zero": [0], "one": [1], "two": [2], "four": [4], "back": [-1], "end": [2**62], "axis": 2},
    **{"causal": [0, 0, 2, 0, 0, 0], "centred": [0, 0, 4, 0, 0, 4], "late": [0, 0, 0, 0, 0, 1]},
    **{"fours": [1, 2, -1, 4], "eight": [1, 8, -1], "line": [1, -1, 1], "ten": [1, -1, 10]},
    **{"twice": np.float32([1, 1, 2]), "odd": np.float32([1, 1, np.pi]), "hop": 4, "last": -1},
    **{"fraction": np.float32([1, 1, 1.5]), "front": (1, 2, 1), "overlaps": np.float32(OVERLAPS)},
    **{"windows": np.arange(0, LENGTH - 3, 2)[:, None] + np.arange(4), "halves": [1, 2, 2, -1]},
    **{"signs": np.float32([1, -1, 2] * 16), "third": np.float32(1 / 3), "three": 3},
    **{"first": 0, "unit": 1},
}
DOWN = "Conv<pads = [2, 0], strides = [2]>"
GRU = """t = Transpose<perm = [2, 0, 1]>(c)  r, h = GRU<hidden_size = 2>(t, W, R)
    s = Squeeze(r, one)  g = Transpose<perm = [1, 2, 0]>(s)"""
STFT = """m = ReduceSum(p, one)  s = Reshape(m, line)  f = STFT(s, hop, hann)
    g = Reshape(f, ten)  y = Transpose<perm = [0, 2, 1]>(g)"""
# The channels of `c` become samples, or else stay those of its one position.
FLAT = """t = Transpose<perm = [0, 2, 1]>(c)  s = Constant<value_ints = [1, 1, 2]>()
    f = Reshape(t, s)"""
# Each skip fits only at a length of 10 + 4 n, which is no whole number of tokens.
U_NET = """c = Conv<strides = [2]>(x, w4)  d = Conv<strides = [2]>(c, w4)
    u = ConvTranspose<strides = [2]>(d, w4)  s = Add(u, c)
    v = ConvTranspose<strides = [2]>(s, w4)  y = Add(v, x)"""


def sequence(body, length="time", outputs="y"):
    return graph(f"(float[1, 2, {length}] x) => ({outputs}) {{ {body} }}", 19, **STORED)


def load(model, **keywords):
    return recir.onnx.load(model, time=TIME, state={}, backend="reference", **keywords)


def check(model, period, positions, latency, length=LENGTH):
    """The token and the least latency are as given, and the rows are right from the first on."""
    assert random_rates.least_latency(model, TIME) == latency
    layer, x = load(model, latency=latency), noise(np.random.default_rng(1), (1, 2, length))
    assert layer.recurrence.input_widths == (2 * period,) and layer.latency == latency
    rows = layer.run(layer.init(), by_token(x, period))
    offline = by_token(session_of(model).run(None, {"x": x})[0], positions)
    assert is_close(rows, np.pad(offline, [(latency, 0), (0, 0)])[: len(rows)])
    return layer


@pytest.mark.parametrize("length", ["time", LENGTH])
@pytest.mark.parametrize(
    ("body", "period", "positions", "latency"),
    [
        (f"c = {DOWN}(x, w)  y = Conv<strides = [3]>(c, w)", 6, 1, 0),
        ("y = Conv<pads = [1, 1], strides = [2]>(x, w)", 2, 1, 0),
        ("y = Conv<dilations = [5]>(x, w)", 1, 1, 10),
        ("c = Conv<strides = [2]>(x, w4)  y = ConvTranspose<strides = [2]>(c, w4)", 2, 2, 1),
        ("y = ConvTranspose<strides = [3], pads = [1, 0]>(x, w4, b)", 1, 3, 1),
        # The look-ahead of the first two convolutions fits into the token of the third.
        (f"a = Conv<pads = [1, 1]>(x, w)  c = {DOWN}(a, w)  y = {DOWN}(c, w)", 4, 1, 0),
        ("p = Pad(x, centred)  a = Conv(p, w, b)  y = Conv<strides = [2]>(a, w)", 2, 1, 0),
        ('p = Pad<mode = "edge">(x, causal)  a = Relu(p)  y = Conv(a, w)', 1, 1, 0),
        ('p = Pad<mode = "reflect">(x, causal)  y = Conv(p, w)', 1, 1, 2),
        (f'p = Pad<mode = "reflect">(x, centred)  {STFT}', 4, 1, 1),
        ('y = Resize<mode = "nearest">(x, , twice)', 1, 2, 0),
        ('y = Resize<mode = "linear">(x, , twice)', 1, 2, 1),
        ('y = Resize<mode = "linear">(x, , fraction)', 2, 3, 1),
        (
            "a = Reshape(x, fours)  t = Transpose<perm = [0, 1, 3, 2]>(a)  y = Reshape(t, eight)",
            4,
            1,
            0,
        ),
        ("y = Slice(x, one, end, two, four)", 4, 1, 0),
        ("c = Slice(x, zero, back, two)  y = Pad(c, late)", 1, 1, 1),
        (
            "a = Slice(x, one, end, two)  z = Slice(x, back, end, two)  y = Concat<axis = 2>(a, z)",
            1,
            1,
            1,
        ),
        ("a = Conv<pads = [0, 2]>(x, w, b)  y = Concat<axis = 2>(front, a)", 1, 1, 1),
        (f"c = Conv<pads = [1, 1]>(x, w, b)  {GRU}  y = Add(g, x)", 1, 1, 1),
        # The recurrence starts in the middle of a token, and its wait adds nothing to the latency.
        (f"c = Conv<pads = [1, 1]>(x, w, b)  {GRU}  y = Conv<strides = [4]>(g, w)", 4, 1, 0),
    ],
)
def test_the_token_and_the_latency_are_the_least(body, period, positions, latency, length):
    check(sequence(body, length), period, positions, latency)


def test_a_graph_may_take_only_lengths_that_are_no_whole_tokens():
    for declared in "time", 50:
        check(sequence(U_NET, declared), 4, 4, 2, 50)


def test_constants_of_a_fixed_length_may_repeat_or_pick_windows():
    divided = f"d = {DOWN}(x, w)  u = Resize(d, , twice)  y = Div(u, overlaps)"
    check(sequence(divided, LENGTH), 2, 2, 0)
    picked = "g = Gather<axis = 2>(x, windows)  y = ReduceMax<keepdims = 0>(g, back)"
    check(sequence(picked, LENGTH), 2, 1, 1)


def test_a_constant_that_repeats_makes_the_token_as_long():
    check(sequence("y = Mul(x, signs)", LENGTH), 3, 3, 0)


@pytest.mark.parametrize("length", ["time", LENGTH])
def test_padding_may_take_its_shape_from_the_first_positions(length):
    body = """h = Slice(x, zero, two, two)  s = Shape(h)  z = ConstantOfShape(s)
        p = Concat<axis = 2>(z, x)  y = Conv(p, w)"""
    check(sequence(body, length), 1, 1, 0)


def test_an_interpolation_that_is_spelt_out_keeps_no_count_that_could_round():
    body = """n = Shape<start = 2>(x)  m = Squeeze(n)  k = Mul(m, three)  r = Range(first, k, unit)
        f = Cast<to = 1>(r)  at = Mul(f, third)  i = Cast<to = 7>(at)  g = Cast<to = 1>(i)
        share = Sub(at, g)  low = Gather<axis = 2>(x, i)  y = Mul(low, share)"""
    assert not check(sequence(body), 1, 3, 0).recurrence.state


def test_an_export_of_one_token_keeps_its_memory():
    body = f"""c = {DOWN}(x, w)  u = Unsqueeze(c, zero)  v = Squeeze(u, one)
        t = Transpose<perm = [2, 0, 1]>(v)  r = GRU<hidden_size = 2>(t, W, R)
        s = Squeeze(r, one)  y = Transpose<perm = [1, 2, 0]>(s)"""
    layer, x = load(sequence(body, 2)), noise(np.random.default_rng(0), (1, 2, 12))
    (y,) = session_of(sequence(body)).run(None, {"x": x})
    assert is_close(layer.run(layer.init(), by_token(x, 2)), by_token(y, 1))


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("n = Constant<value_floats = [1.0]>()  y = Div(c, n)", "too short to tell"),
        ("n = Constant<value_floats = [0.0, 1.0, 2.0, 3.0]>()  y = Add(x, n)", "too short to tell"),
        ("n = Constant<value_floats = [1.0, 1.0, 1.0, 1.0]>()  y = Div(x, n)", "too short to tell"),
        ("y = Gather<axis = 2>(c, first)", "works across time"),
        ("f = Slice(c, zero, one, two)  y = Sub(c, f)", "an export of one token"),
        (f"{FLAT}  y = CumSum(f, axis)", "may be time"),
        (f"{FLAT}  y = MaxPool<kernel_shape = [2], pads = [1, 0]>(f)", "may be time"),
        (f"{FLAT}  p = Pad(f, causal)  y = Slice(p, zero, two, two)", "may be time"),
    ],
)
def test_an_export_of_one_token_is_refused_if_the_next_token_cannot_be_known(rest, cause):
    model = sequence(f"c = Conv<strides = [4]>(x, w4)  {rest}", 4, "y, c")
    with pytest.raises(recir.UsageError, match=cause):
        load(model)


def test_a_latency_does_not_hide_a_wrong_time_axis():
    model = graph("(float[n, t, 2] x) => (y) { y = GRU<hidden_size = 2>(x, W, R) }", **STORED)
    with pytest.raises(recir.UsageError, match="no op reads earlier tokens"):
        recir.onnx.load(model, time={"x": 1}, shapes={"x": (3, None, 2)}, latency=2)


def test_blocks_move_between_time_and_the_channels():
    text = """(float[1, 4, time, 2] x) => (y) {
        u = DepthToSpace<blocksize = 2>(x)  y = SpaceToDepth<blocksize = 4>(u) }"""
    model, x = graph(text), noise(np.random.default_rng(0), (1, 4, 6, 2))
    layer, (y,) = load(model), session_of(model).run(None, {"x": x})
    rows = layer.run(layer.init(), x.transpose(2, 0, 1, 3).reshape(3, -1))
    assert np.array_equal(rows, y.transpose(2, 0, 1, 3).reshape(3, -1))


@pytest.mark.parametrize("latency", [0, 3])
def test_a_final_state_is_that_of_the_whole_tokens_so_far(latency):
    model = sequence(f"c = Conv<strides = [2]>(x, w4, b)  {GRU}", outputs="h")
    x, session = noise(np.random.default_rng(0), (1, 2, 20)), session_of(model)
    wanted = [session.run(None, {"x": x[..., :n]})[0].ravel() for n in range(4, 21, 2)]
    layer = load(model, latency=latency)
    rows = layer.run(layer.init(), by_token(x, 2))
    assert is_close(rows, np.pad(wanted, [(latency + 1, 0), (0, 0)])[: len(rows)])


def test_no_guard_fails_on_what_comes_before_the_first_position():
    body = """a = Abs(x)  i = Cast<to = 7>(a)  n = Add(i, one)  l = Slice(n, one, end, two)
        e = Slice(n, zero, back, two)  q = Div(l, e)  y = Cast<to = 1>(q)"""
    check(sequence(body), 1, 1, 1)


@pytest.mark.parametrize("cut", [1, 2, 3, 5])
@pytest.mark.parametrize("op", ["Div(n, n)", "Gather(signs, at)"])
def test_a_guard_holds_from_the_first_position_wherever_in_a_frame_that_is(op, cut):
    body = f"""k = Constant<value_ints = [{cut}]>()  l = Slice(x, k, end, two)  n = Cast<to = 7>(l)
        far = Constant<value_int = 48>()  at = Sub(far, n)  q = {op}  f = Cast<to = 1>(q)
        y = Conv<strides = [4]>(f, w4)"""
    layer = load(sequence(body), latency=2)
    x = np.float32(np.arange(12) >= cut) * np.ones((1, 2, 1), np.float32)
    layer.run(layer.init(), by_token(x, 4))
    for position in range(cut, 12):
        with pytest.raises(recir.UsageError, match="guard"):
            layer.run(layer.init(), by_token(x * (np.arange(12) != position), 4))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            'y = Resize<coordinate_transformation_mode = "align_corners">(x, , twice)',
            "stretches the whole",
        ),
        ("y = Resize(x, , odd)", "no simple fraction"),
        ('y = Pad<mode = "wrap">(x, causal)', "with the end of the sequence"),
        (f"c = {DOWN}(x, w)  y = Add(x, c)", "different rates"),
        ("c = Conv(x, w)  y = Add(x, c)", "different lengths"),
        ("y = Reshape(x, halves)", "splits the time axis"),
        ("n = Shape<start = 2>(x)  m = Div(n, two)  y = Slice(x, zero, m, two)", "reduces over"),
        (
            "n = Shape<start = 2>(x)  r = Mod(n, four)  m = Sub(n, r)  y = Slice(x, zero, m, two)",
            "reduces over",
        ),
        (f"c = Conv<pads = [1, 1]>(x, w)  {GRU}  y = Identity(h)", "depends on the length"),
        (
            f"""c = Conv<pads = [1, 1]>(x, w)  {GRU}  u = Transpose<perm = [2, 0, 1]>(x)
            v, k = GRU<hidden_size = 2>(u, W, R)  y = Add(k, h)""",
            "depends on the length",
        ),
        ("y = Slice(x, zero, four, two)", "reduces over"),
        ("y = Conv<strides = [2000000]>(x, w)", r"2,000,000 positions, which is more than 2\^20"),
    ],
)
def test_no_latency_helps(body, cause):
    with pytest.raises(recir.UsageError, match=cause):
        load(sequence(body), latency=9)


@pytest.mark.parametrize("latency", [-1, 1.5, True, "2"])
def test_a_latency_is_a_count_of_tokens(latency):
    with pytest.raises(recir.UsageError, match="latency must be an integer"):
        load(sequence("y = Neg(x)"), latency=latency)
    with pytest.raises(recir.UsageError, match="latency= needs time="):
        recir.onnx.load(sequence("y = Neg(x)", 3), latency=1)


def test_the_advice_has_the_latency(tmp_path):
    model = sequence("c = Conv<strides = [2]>(x, w4)  y = Conv(c, w)  z = Neg(x)", outputs="y, z")
    onnx.save(model, path := tmp_path / "model.onnx")
    assert recir.onnx.suggest(path) == {"time": TIME, "latency": 3}
    with pytest.raises(recir.UsageError, match=r"Conv node 'c' .*latency=3 .*outputs=\['z'\]"):
        recir.onnx.load(path, time=TIME, latency=2)
    flags = re.search(r"Give the options (.*?)\. ", cli("import", path).err)[1]
    assert cli("import", path, *shlex.split(flags), "-o", tmp_path / "late.safetensors").code == 0
    assert recir.load_checkpoint(tmp_path / "late.safetensors")[0].latency == 3


def test_a_recording_comes_out_in_line_and_at_the_rate_of_the_rows(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    body = f"c = {DOWN}(x, w)  y = ConvTranspose<strides = [4], pads = [1, 0]>(c, w4)"
    onnx.save(model := sequence(body), path := tmp_path / "model.onnx")
    x, out = noise(np.random.default_rng(0), (1, 2, 101)), tmp_path / "out.wav"
    soundfile.write(given := tmp_path / "in.wav", x[0].T, 8000, "FLOAT")
    options = "--time", "x=2", "--latency", 1, *REFERENCE
    assert cli("run", path, "-i", given, "-o", out, *options)[::2] == (0, "")
    samples, rate = soundfile.read(out)
    (y,) = session_of(model).run(None, {"x": x})
    assert rate == 16000 and is_close(samples, y[0].T[:202])


def test_random_graphs():
    outcomes = {random_rates.outcome(seed) for seed in range(30)}
    assert outcomes == {"one rate", "one rate, late", "several rates", "several rates, late"}


@pytest.mark.parametrize("seed", [40, 41])
def test_random_graphs_compile(seed):
    assert random_rates.outcome(seed, "numba")
