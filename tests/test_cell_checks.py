"""What `bind` says of weights that would give a wrong result, and the corrected cell."""

import json
import pickle
import warnings

import numpy as np
import pytest

import recir
from recir import cells

SMALL = {"input_size": 3, "hidden_size": 3}


def warned(node, weights, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        recir.compile(json.dumps(node), "reference").bind(weights, **options)
    assert all(warning.category is recir.RecirWarning for warning in caught)
    return " ".join(str(warning.message) for warning in caught)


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
    assert all(word in warned(node, weights) for word in words)
    inside = {f"net.rnn.{key}": value for key, value in weights.items()}
    assert words[1] in warned(node, inside, prefix="net.rnn.")
    assert words[1] in warned(node, inside, rename="net.rnn.{}".format)


def test_a_layer_that_is_picked_out_of_a_model_is_quiet():
    node, one, two = cells.gru(**SMALL), torch_names("gru"), torch_names("gru", True, num_layers=2)
    model = {f"a.{key}": one[key] for key in one} | {f"b.a.{key}": two[key] for key in two}
    assert not warned(node, model | {"a.head.weight": 1}, prefix="a.")
    assert not warned(node, two, rename=lambda name: name.replace("l0", "l1"))
    assert not warned(node, two, rename="{}_reverse".format)
    by_number = json.loads(json.dumps(node).replace("_l0", "_l{i}"))
    assert not warned(by_number, two)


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
        ("biquad", "sos", lambda sos: 1.1 * sos, "divide it by its a0"),
        ("biquad_cascade", "sos", lambda sos: 1.1 * sos, "divide it by its a0"),
        ("biquad", "sos", flipped, "unstable"),
        ("iir", "ba", lambda ba: 2 * ba, "divide b and a"),
        ("iir", "ba", lambda ba: ba[::-1], "a[0] must be 1"),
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
    assert not warned(node, weights)
    weights[tensor] = spoil(weights[tensor])
    text = warned(node, weights)
    assert repr(tensor) in text and words in text
    assert not warned(node | {"_quiet": [text.split('"')[-4]]}, weights)


def test_a_filter_that_float32_spoils_is_sent_to_sections():
    signal = pytest.importorskip("scipy.signal")
    for order, cutoff, words in [(5, 0.006, "unstable"), (4, 0.006, "change the response")]:
        text = warned(cells.iir(order=order), {"ba": signal.butter(order, cutoff, "high")})
        assert words in text and "biquad_cascade" in text
        sos = signal.butter(order, cutoff, "high", output="sos")
        assert not warned(cells.biquad_cascade(sections=len(sos)), {"sos": sos})


@pytest.mark.parametrize(
    ("order", "cutoff", "words"),
    [(8, 0.01, ""), (16, 0.3, ""), (24, 0.05, "amplifies rounding"), (24, 0.01, "too small")],
)
def test_a_cascade_is_warned_of_just_where_it_departs_from_scipy(order, cutoff, words):
    signal = pytest.importorskip("scipy.signal")
    sos = signal.cheby1(order, 1, cutoff, output="sos")
    node = cells.biquad_cascade(channels=1, sections=len(sos))
    text, x = warned(node, {"sos": sos}), np.random.default_rng(0).uniform(-1, 1, 1000)
    layer = recir.compile(node | {"_quiet": True}, "reference").bind({"sos": sos})
    expected = signal.sosfilt(sos, x)
    gap = np.abs(layer.run(layer.init(), x)[:, 0] - expected).max() / np.abs(expected).max()
    assert words in text and bool(text) == bool(words) == (gap > 0.01)


def test_a_measurement_with_neither_signal_nor_noise_is_named():
    weights, _ = cells.example_data("kalman", 0)
    exact = weights | {"R": np.diag([1, 0])}
    assert not warned(cells.kalman(), exact)
    assert "singular" in warned(cells.kalman(), exact | {"H": weights["H"] * [[1], [0]]})


def test_indices_of_one_open_size_must_agree():
    node = cells.lstm(input_size=None, hidden_size=None)
    for name, words in [("lstm", ""), ("gru", "i = 3 calls for 3; both follow from hidden_size")]:
        weights, _ = cells.example_data(name, input_size=2, hidden_size=4)
        stored = {k: v.reshape(-1, *v.shape[2:]) for k, v in weights.items()}  # as torch has them
        sizes = recir.infer_sizes(node, stored)
        text = warned(node | {"index": node["index"] | sizes}, stored)
        assert words in text and bool(text) == bool(words)
    node = cells.iir(order=None)
    for delays in (1, 2):
        filled = node | {"index": node["index"] | {"r": delays, "k": 3}}
        assert bool(warned(filled, {"ba": [[1, 0, 0]] * 2})) == (delays == 1)


def test_your_own_buffers_are_judged_like_bound_weights():
    state = [np.zeros(3, "f4")]
    with pytest.warns(recir.RecirWarning, match="span"):
        recir.compile(cells.ema(channels=3), "reference").init([[10, 20, 30]], state)
    with pytest.warns(recir.RecirWarning, match="num_layers=2"):
        recir.compile(cells.gru(**SMALL), "reference").init(torch_names("gru", num_layers=2), state)


@pytest.mark.parametrize("a", [[1, -1, 0], [1, -2, 1], [1, -1.8, 1], [1, 0, 0]])
def test_integrators_oscillators_and_finite_responses_are_quiet(a):
    assert not warned(cells.iir(order=2), {"ba": [[1, 0, 0], a]})


@pytest.mark.parametrize(
    "prose", ["text", [3, {"of": "alpha"}], [{"of": "alpha", "check": "covariance", "part": 1}]]
)
def test_prose_under_the_same_keys_is_still_prose(prose):
    node = cells.ema(channels=1) | {"_preconditions": prose, "_formerly": prose}
    assert not warned(node, {"alpha": [5]})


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
    node = cells.rg_lru(blocks=1, block_size=4)
    node["update"][0] = (
        "h[b,i] = exp(la[b,i]) * h[b,i]"
        " + where(seen[0], sqrt(1 - exp(2 * la[b,i])), 1) * gx[b,i] * x[b,i]"
    )
    return {key: value for key, value in node.items() if key != "_formerly"}


def test_a_corrected_cell_takes_the_states_of_the_released_one(tmp_path):
    weights, (x,) = cells.example_data("rg_lru", blocks=1, block_size=4)
    node = cells.rg_lru(blocks=1, block_size=4)
    edited = node | {"update": [node["update"][0] + " + 1", node["update"][1]]}
    old, new, other = (
        recir.compile(each, "reference").bind(weights) for each in (released_rg_lru(), node, edited)
    )
    state, loaded = old.init(), new.init()
    old.run(state, x)
    state.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    unpickled = pickle.loads(pickle.dumps(state))
    expected = old.run(state, x)
    np.testing.assert_array_equal(new.run(loaded, x), expected)
    np.testing.assert_array_equal(new.run(unpickled, x), expected)
    with pytest.raises(recir.CheckpointError, match="another node"):
        other.init().load(tmp_path / "state")
