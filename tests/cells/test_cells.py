import json
import warnings

import numpy as np
import pytest

import recir
from recir import cells
from recir.cells._draws import butterworth
from recir.resources import data_folder

CASES = {
    case["name"]: case
    for case in json.loads((data_folder("spec_cases") / "cells.json").read_text())["cases"]
}
# The index that holds each size; where several are listed, a cell has just one of them.
INDICES = {
    "block_size": "i",
    "blocks": "b",
    "channels": "c",
    "groups": "g",
    "head_size": "p",
    "heads": "h",
    "heads_per_group": "r",
    "hidden_size": "i",
    "input_size": "m",
    "kernel": "k",
    "key_size": "d",
    "order": "r",
    "sections": "s",
    "state_size": "nj",
    "taps": "i",
    "trackers": "t",
    "value_size": "e",
    "window": "w",
}
SIGNAL_CELLS = ["frames", "irfft", "mel", "overlap_add", "resample", "rfft"]
every_case = pytest.mark.parametrize("name", sorted(CASES))
every_cell = pytest.mark.parametrize("name", cells.names())


def case_sizes(name):
    index = CASES[name]["node"]["index"]
    return {
        size: next(index[i] for i in INDICES[size] if i in index)
        for size in cells.default_sizes(name)
    }


def tensor(encoded):
    return np.frombuffer(bytes.fromhex(encoded["f32"]), ">f4").reshape(encoded["shape"])


def without_prose(node):
    return {key: value for key, value in node.items() if not key.startswith("_")}


def run(node, weights, inputs):
    layer = recir.compile(node, backend="reference").bind(weights)
    state = layer.init()
    return layer.run(state, *inputs), state.to_dict()


def test_the_library_has_the_cells_of_the_cases():
    assert cells.names() == sorted([*CASES, *SIGNAL_CELLS])
    assert len(CASES) == 30
    assert all(getattr(cells, name)() == cells.get(name) for name in cells.names())


@every_case
def test_a_cell_is_its_case_and_gives_its_result(name):
    case, node = CASES[name], cells.get(name, **case_sizes(name))
    assert without_prose(node) == without_prose(case["node"])
    weights = {key: tensor(value) for key, value in case["weights"].items()}
    with warnings.catch_warnings(action="error"):
        rows, _ = run(node, weights, [tensor(case["inputs"][value]) for value in node["in"]])
    expected = tensor(case["expect"]["out"])
    assert np.abs(rows - expected).max() <= case["tol"] * max(1, np.abs(expected).max())


@every_cell
def test_a_cell_has_no_warning_at_any_size(name):
    defaults = cells.default_sizes(name)
    assert recir.check(cells.get(name)) == []
    for first in (1, 2, 3):
        for step in (0, 1):
            sizes = {size: first + n * step for n, size in enumerate(defaults)}
            node = cells.get(name, **sizes)
            assert recir.check(node) == [], sizes
            with warnings.catch_warnings(action="error"):
                weights, _ = cells.example_data(name, **sizes)
                recir.compile(node, backend="reference").bind(weights)


@every_case
def test_example_data_keeps_the_state_finite_and_normal(name):
    sizes = case_sizes(name)
    rows, state = run(cells.get(name, **sizes), *cells.example_data(name, tokens=200, **sizes))
    for values in (rows, *state.values()):
        magnitudes = np.abs(values[values != 0])
        assert magnitudes.size
        assert np.finfo(np.float32).tiny <= magnitudes.min() <= magnitudes.max() < 1e4


@pytest.mark.parametrize(("name", "sizes"), [("iir", {"order": 30}), ("rls", {"taps": 120})])
def test_example_data_stays_stable_where_size_works_against_it(name, sizes):
    rows, _ = run(cells.get(name, **sizes), *cells.example_data(name, tokens=600, **sizes))
    assert np.abs(rows[-100:]).max() < 20


def test_example_data_is_shaped_and_seeded():
    weights, inputs = cells.example_data("mamba1", tokens=7, batch=2, channels=5, state_size=3)
    assert {name: array.shape for name, array in weights.items()} == {"A": (5, 3), "D": (5,)}
    assert [x.shape for x in inputs] == [(2, 7, 5), (2, 7, 5), (2, 7, 3), (2, 7, 3)]
    assert all(array.dtype == np.float32 for array in (*weights.values(), *inputs))
    same, empty = cells.example_data("mamba1", tokens=0, channels=5, state_size=3)
    other, _ = cells.example_data("mamba1", seed=1, channels=5, state_size=3)
    assert np.array_equal(same["A"], weights["A"])
    assert not np.array_equal(other["A"], weights["A"])
    assert empty[0].shape == (0, 5)


@pytest.mark.parametrize("order", range(1, 7))
def test_butterworth_filters_are_those_of_scipy(order):
    signal = pytest.importorskip("scipy.signal")
    np.testing.assert_allclose(butterworth(order, 0.3), signal.butter(order, 0.3), atol=1e-12)


@pytest.mark.parametrize("window", [1, 2, 3, 4, 7, 8, 9])
def test_windowed_attention_is_softmax_over_the_last_tokens(window):
    sizes = {"heads": 1, "window": window, "key_size": 4, "value_size": 3}
    _, (q, k, v) = cells.example_data("sliding_window_attention", tokens=24, **sizes)
    q *= 200  # overflows exp unless the chain finds the true maximum
    rows, _ = run(cells.sliding_window_attention(**sizes), {}, [q, k, v])
    for t, row in enumerate(rows):
        seen = slice(max(0, t + 1 - window), t + 1)
        scores = k[seen].astype(float) @ q[t] / 2
        p = np.exp(scores - scores.max())
        np.testing.assert_allclose(row, p @ v[seen] / p.sum(), atol=1e-3)


@pytest.mark.parametrize("kernel", [1, 2, 3, 8])
def test_the_convolution_follows_its_kernel_size(kernel):
    weights, (u,) = cells.example_data("conv1d_causal", channels=1, kernel=kernel)
    rows, _ = run(cells.conv1d_causal(channels=1, kernel=kernel), weights, [u])
    expected = np.convolve(u[:, 0], weights["weight"][0, ::-1])[: len(u)] + weights["bias"]
    np.testing.assert_allclose(rows[:, 0], expected, atol=1e-5)


def test_open_sizes_are_inferred_from_weights():
    node = cells.lstm(input_size=None, hidden_size=None)
    assert node["index"] == {"g": 4, "i": None, "j": None, "m": None}
    shapes = {"weight_ih_l0": (36, 5), "weight_hh_l0": (36, 9)}
    rec = recir.compile(node, backend="reference", sizes=recir.infer_sizes(node, shapes))
    assert rec.node == cells.lstm(input_size=5, hidden_size=9)


def test_a_node_is_the_callers_to_edit():
    cells.gla()["inputs"].clear()
    assert json.loads(json.dumps(cells.gla(heads=np.int64(2))))["inputs"][0] == "q[h,d]"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cells.get("mamba_2"), recir.UsageError, "mamba2"),
        (lambda: cells.get(None), recir.UsageError, "not a cell"),
        (lambda: cells.mamba2(head=4), recir.UsageError, "did you mean 'heads'"),
        (lambda: cells.get("ema", name=3), recir.UsageError, "channels"),
        (lambda: cells.ema(8), recir.UsageError, "by name: channels"),
        (lambda: cells.ema(channels=0), recir.UsageError, "channels of ema"),
        (lambda: cells.ema(channels=2.0), recir.UsageError, "integer"),
        (lambda: cells.ema(channels=True), recir.UsageError, "integer"),
        (lambda: cells.ema(channels=2**24 + 1), recir.LimitError, "limit"),
        (lambda: cells.gla(key_size=None), recir.UsageError, "cannot leave key_size open"),
        (lambda: cells.lstm(num_layers=0), recir.UsageError, "num_layers of lstm"),
        (lambda: cells.lstm(num_layers=None), recir.UsageError, "cannot leave"),
        (lambda: cells.gru(num_layers=17), recir.LimitError, "num_layers"),
        (lambda: cells.gru(proj_size=3), recir.UsageError, "not a size of gru"),
        (lambda: cells.gru(bias="no"), recir.UsageError, "True or False"),
        (lambda: cells.ema(missing="skp"), recir.UsageError, "did you mean 'skip'"),
        (lambda: cells.biquad_cascade(sections=10**6), recir.LimitError, "sections"),
        (lambda: cells.example_data("ema", channels=None), recir.UsageError, "every size"),
        (lambda: cells.example_data("ema", tokens=-1), recir.UsageError, "tokens"),
        (lambda: cells.example_data("ema", tokens=10**12), recir.LimitError, "limited"),
        (lambda: cells.example_data("lstm", hidden_size=10**6), recir.LimitError, "limit"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
