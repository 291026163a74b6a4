"""Weights that would give a wrong result are refused, and corrected cells give the right one."""

import json
import warnings

import numpy as np
import pytest
from agreement import by_buffers, by_run, same_bits
from released_files import FOLDER

import recir
from recir import cells
from recir.formats.checkpoint_file import read_checkpoint

SMALL = {"input_size": 3, "hidden_size": 3}


def refusal(node, weights, dtype="float32", **options):
    """The message of the error that `bind` raises, or nothing. No warning may stand in for it."""
    try:
        with warnings.catch_warnings(action="error"):
            recir.compile(json.dumps(node), "reference", dtype=dtype).bind(weights, **options)
    except recir.UsageError as error:
        return str(error)
    return ""


def torch_names(name, reverse=False, **options):
    weights, _ = cells.example_data(name, **SMALL, **options)
    return weights | {f"{key}_reverse": value for key, value in weights.items() if reverse}


@pytest.mark.parametrize(
    ("name", "stored", "given", "words"),
    [
        ("lstm", {"num_layers": 2}, {}, ["'weight_ih_l1'", "num_layers=2"]),
        ("gru", {"num_layers": 12}, {"num_layers": 2}, ["'weight_ih_l2'", "num_layers=12"]),
        ("elman", {"reverse": True}, {}, ["'bias_hh_l0_reverse'", "from_module"]),
        ("lstm", {"proj_size": 3}, {}, ["'weight_hr_l0'", "proj_size"]),
        ("gru", {}, {"bias": False}, ["'bias_ih_l0'", "bias=True"]),
    ],
)
def test_siblings_that_are_left_over_are_named(name, stored, given, words):
    node, weights = cells.get(name, **SMALL, **given), torch_names(name, **stored)
    assert all(word in refusal(node, weights) for word in words)
    inside = {f"net.rnn.{key}": value for key, value in weights.items()}
    assert words[1] in refusal(node, inside, prefix="net.rnn.")
    assert words[1] in refusal(node, inside, rename="net.rnn.{}".format)


def test_a_layer_that_is_picked_out_of_a_model_is_quiet():
    node, one, two = cells.gru(**SMALL), torch_names("gru"), torch_names("gru", True, num_layers=2)
    model = {f"a.{key}": one[key] for key in one} | {f"b.a.{key}": two[key] for key in two}
    assert not refusal(node, model | {"a.head.weight": 1}, prefix="a.")
    assert not refusal(node, two, rename=lambda name: name.replace("l0", "l1"))
    assert not refusal(node, two, rename="{}_reverse".format)
    by_number = json.loads(json.dumps(node).replace("_l0", "_l{i}"))
    assert not refusal(by_number, two)


def test_a_refusal_names_the_option_that_would_fit():
    rec = recir.compile(cells.lstm(**SMALL), "reference")
    for options, words in [({"bias": False}, "bias=False"), ({"proj_size": 2}, "proj_size")]:
        with pytest.raises(recir.SpecError, match=words):
            rec.bind(torch_names("lstm", **options))


def flipped(sos):
    return sos * [1, 1, 1, 1, 3, -3]


@pytest.mark.parametrize(
    ("name", "tensor", "spoil", "words"),
    [
        ("biquad", "sos", lambda sos: sos * [1, 1, 1, 0, 1, 1], "divides it by its a0"),
        ("biquad_cascade", "sos", lambda sos: sos * [1, 1, 1, 0.1, 1, 1], "unstable"),
        ("biquad", "sos", flipped, "unstable"),
        ("iir", "ba", lambda ba: ba * (np.arange(5) > 0), "divides both by a[0]"),
        ("iir", "ba", np.transpose, "transpose it"),
        ("mamba1", "A", lambda a: np.log(-a), "-exp(A_log)"),
        ("mamba2", "A_log", lambda a: -np.exp(a), "log(-A)"),
        ("mamba2_grouped", "A_log", lambda a: -np.exp(a), "log(-A)"),
        ("rwkv4", "time_decay", lambda w: -np.exp(w), "as trained"),
        ("s4d", "dA", lambda a: a * [0, 9] - [0.5, 0], "discretised"),
        ("lru", "Lambda", lambda a: 1.02 * a, "discretised"),
        ("ssm_scan", "a", lambda a: a - np.eye(len(a)), "discretised"),
        ("ema", "alpha", lambda alpha: 2 / alpha - 1, "span"),
        ("kalman", "Q", np.linalg.cholesky, "not symmetric"),
        ("kalman", "R", np.negative, "negative eigenvalue"),
        ("rls", "lambda", np.reciprocal, "forgetting factor"),
        ("rls", "lambda", lambda each: each / 2, "forgetting factor"),
        ("ema", "alpha", lambda alpha: alpha * 1e-6, "rounding 1 - alpha"),
        ("kalman", "P0", lambda prior: prior * 1e8, "less diffusely"),
        ("kalman", "P0", lambda prior: prior * 1e20, "change the units"),
        ("rls", "eps", np.zeros_like, "not positive"),
    ],
)
def test_a_broken_precondition_is_named(name, tensor, spoil, words):
    sizes = {size: min(value, 64) for size, value in cells.default_sizes(name).items()}
    node, (weights, _) = cells.get(name, **sizes), cells.example_data(name, 0, **sizes)
    assert not refusal(node, weights)
    weights[tensor] = spoil(weights[tensor])
    text = refusal(node, weights)
    assert repr(tensor) in text and words in text
    assert not refusal(node | {"_quiet": [text.split('"')[-4]]}, weights)


@pytest.mark.parametrize("name", ["elman", "gru", "lstm"])
@pytest.mark.parametrize("input_size", [3, 4, 5])
def test_a_transposed_kernel_is_refused_where_its_shape_tells(name, input_size):
    sizes = {"input_size": input_size, "hidden_size": 6}
    node, (weights, _) = cells.get(name, **sizes), cells.example_data(name, 0, **sizes)
    matrix = weights["weight_ih_l0"].reshape(-1, input_size)
    assert not refusal(node, weights | {"weight_ih_l0": matrix})
    assert not refusal(node, weights | {"weight_ih_l0": matrix.ravel()})
    assert "transpose it" in refusal(node, weights | {"weight_ih_l0": matrix.T})


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("name", ["biquad", "biquad_cascade", "iir"])
def test_a_filter_divides_by_its_a0(name, backend):
    signal, x = pytest.importorskip("scipy.signal"), np.random.default_rng(0).normal(size=40)
    sos = signal.butter(4 if name == "biquad_cascade" else 2, 0.3, output="sos")
    sizes = {"biquad_cascade": {"sections": 2}, "iir": {"order": 2}}.get(name, {})
    rec = recir.compile(cells.get(name, channels=1, **sizes), backend)
    scaled = np.float32(sos * [[-3], [0.7]][: len(sos)]).reshape(rec.weights[0].shape)
    layer = rec.bind({rec.weights[0].tensor: scaled})
    for rows, _ in (by_run(layer, [x]), by_buffers(rec, [scaled], [x])):
        np.testing.assert_allclose(rows[:, 0], signal.sosfilt(sos, x), atol=1e-5)


def test_a_large_system_is_judged_too():
    weights, _ = cells.example_data("ssm_scan", 0, state_size=513)
    node, rotation = cells.ssm_scan(state_size=513), weights["a"] / 0.9
    assert not refusal(node, weights | {"a": rotation})
    assert "modulus 1.01" in refusal(node, weights | {"a": 1.0101 * rotation})
    for echo, words in ((0.9, ""), (1.1, "too high to be shown stable")):
        text = refusal(cells.iir(order=600), {"ba": [[1, *[0] * 600], [1, *[0] * 599, echo]]})
        assert words in text and bool(text) == bool(words)


def test_float64_takes_what_only_float32_would_spoil():
    signal = pytest.importorskip("scipy.signal")
    assert not refusal(cells.iir(order=6), {"ba": signal.butter(6, 0.02)}, "float64")
    assert not refusal(cells.ema(channels=1), {"alpha": [1e-7]}, "float64")
    assert "span" in refusal(cells.ema(channels=1), {"alpha": [1e39]}, "float64")


def rls_errors(node, far, forgetting=0.998):
    """Of a filter that learns an echo of `far`, under noise of 1e-3."""
    rng = np.random.default_rng(1)
    x = np.lib.stride_tricks.sliding_window_view(np.pad(far, (3, 0)), 4)
    d = x @ [0.5, -0.3, 0.2, 0.1] + rng.normal(0, 1e-3, len(x))
    layer = recir.compile(node).bind({"lambda": [forgetting], "eps": [0.1]})
    return layer.run(layer.init(), x, d)[:, 0]


@pytest.mark.parametrize("forgetting", [0.98, 0.998])
@pytest.mark.parametrize("before", [0, 1000])
@pytest.mark.parametrize("gap", [np.zeros, np.ones, lambda count: np.sin(0.3 * np.arange(count))])
def test_rls_recovers_from_an_input_that_excites_too_little(gap, before, forgetting):
    noise = np.random.default_rng(0).normal(size=4000)
    far = np.concatenate([noise[:before], gap(60_000), noise])
    errors = rls_errors(cells.rls(taps=4), far, forgetting)
    assert np.isfinite(errors).all() and errors[-3000:].std() < 1.2e-3


@pytest.mark.parametrize("scale", [1e-5, 1, 3e4])
def test_rls_keeps_its_released_bits_while_p_is_moderate(scale):
    released = read_checkpoint(FOLDER / "rls.safetensors").node
    released["index"] |= {"i": 4, "j": 4}
    far = scale * np.random.default_rng(0).normal(size=30_000)
    far[20_000:22_000] = 0
    same_bits(rls_errors(cells.rls(taps=4), far), rls_errors(released, far))


def test_a_filter_that_float32_spoils_is_sent_to_sections():
    signal = pytest.importorskip("scipy.signal")
    for order, cutoff, words in [(5, 0.006, "unstable"), (4, 0.006, "change the response")]:
        text = refusal(cells.iir(order=order), {"ba": signal.butter(order, cutoff, "high")})
        assert words in text and "biquad_cascade" in text
        sos = signal.butter(order, cutoff, "high", output="sos")
        assert not refusal(cells.biquad_cascade(sections=len(sos)), {"sos": sos})


@pytest.mark.parametrize(
    ("order", "cutoff", "words"),
    [(8, 0.01, ""), (16, 0.3, ""), (24, 0.05, "amplifies rounding"), (24, 0.01, "too small")],
)
def test_a_cascade_is_refused_just_where_it_departs_from_scipy(order, cutoff, words):
    signal = pytest.importorskip("scipy.signal")
    sos = signal.cheby1(order, 1, cutoff, output="sos")
    node = cells.biquad_cascade(channels=1, sections=len(sos))
    text, x = refusal(node, {"sos": sos}), np.random.default_rng(0).uniform(-1, 1, 1000)
    layer = recir.compile(node | {"_quiet": True}, "reference").bind({"sos": sos})
    expected = signal.sosfilt(sos, x)
    gap = np.abs(layer.run(layer.init(), x)[:, 0] - expected).max() / np.abs(expected).max()
    assert words in text and bool(text) == bool(words) == (gap > 0.01)


def test_a_measurement_with_neither_signal_nor_noise_is_named():
    weights, _ = cells.example_data("kalman", 0)
    exact = weights | {"R": np.diag([1, 0])}
    assert not refusal(cells.kalman(), exact)
    assert "singular" in refusal(cells.kalman(), exact | {"H": weights["H"] * [[1], [0]]})


def test_indices_of_one_open_size_must_agree():
    node = cells.lstm(input_size=None, hidden_size=None)
    for name, words in [("lstm", ""), ("gru", "i = 3 calls for 3; both follow from hidden_size")]:
        weights, _ = cells.example_data(name, input_size=2, hidden_size=4)
        stored = {k: v.reshape(-1, *v.shape[2:]) for k, v in weights.items()}  # as torch has them
        sizes = recir.infer_sizes(node, stored)
        text = refusal(node | {"index": node["index"] | sizes}, stored)
        assert words in text and bool(text) == bool(words)
    node = cells.iir(order=None)
    for delays in (1, 2):
        filled = node | {"index": node["index"] | {"r": delays, "k": 3}}
        assert bool(refusal(filled, {"ba": [[1, 0, 0]] * 2})) == (delays == 1)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_your_own_buffers_are_judged_like_bound_weights(backend):
    state, (x, out) = [np.zeros(3, "f4")], np.ones((2, 3), "f4")
    ema, gru = (recir.compile(n, backend) for n in (cells.ema(channels=3), cells.gru(**SMALL)))
    for rec, good, bad, words in [
        (ema, [np.float32([0, 0, 0])], [np.float32([10, 20, 30])], "span"),
        (gru, torch_names("gru"), torch_names("gru", num_layers=2), "num_layers=2"),
    ]:
        rec.step([0 * x], good, [np.zeros(3, "f4")], out)
        with pytest.raises(recir.UsageError, match=words):
            rec.init(bad, state)
        with pytest.raises(recir.UsageError, match=words):
            rec.step([x], bad, state, out)
    assert not state[0].any()


@pytest.mark.parametrize("a", [[1, -1, 0], [1, -2, 1], [1, -1.8, 1], [1, 0, 0]])
def test_integrators_oscillators_and_finite_responses_are_quiet(a):
    assert not refusal(cells.iir(order=2), {"ba": [[1, 0, 0], a]})


@pytest.mark.parametrize(
    "prose", ["text", [3, {"of": "alpha"}], [{"of": "alpha", "check": "covariance", "part": 1}]]
)
def test_prose_under_the_same_keys_is_still_prose(prose):
    node = cells.ema(channels=1) | {"_preconditions": prose}
    assert not refusal(node, {"alpha": [5]})


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_a_closed_gate_has_a_finite_gradient_and_the_released_rows(backend):
    sizes = {"blocks": 1, "block_size": 4}
    weights, (x,) = cells.example_data("rg_lru", **sizes)
    weights["recurrent_gate_bias"][0, :2] = -30
    layer = recir.compile(cells.rg_lru(**sizes), backend).bind(weights)
    rows, _, pullback = layer.vjp(None, x)
    released = recir.compile(released_rg_lru(), "reference").bind(weights)
    if backend == "reference":
        assert rows.tobytes() == released.run(released.init(), x).tobytes()
    gradients = pullback(np.ones_like(rows))
    assert all(np.isfinite(g).all() for g in (*gradients.weights.values(), *gradients.inputs))


def released_rg_lru():
    return read_checkpoint(FOLDER / "rg_lru.safetensors").node
