"""The cells' options, against the libraries that they follow."""

import numpy as np
import pytest

import recir
from recir import cells

pytestmark = pytest.mark.filterwarnings("error::recir.RecirWarning")


def bound(node, weights, backend="reference"):
    sizes = recir.infer_sizes(node, weights)
    assert recir.check(node, sizes=sizes) == []
    return recir.compile(node, backend, sizes=sizes).bind(weights)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("elman", "RNN", {"num_layers": 3}),
        ("elman", "RNN", {"bias": False, "nonlinearity": "relu"}),
        ("gru", "GRU", {"num_layers": 2, "bias": False}),
        ("gru", "GRU", {"num_layers": 16}),
        ("lstm", "LSTM", {"num_layers": 2}),
        ("lstm", "LSTM", {"proj_size": 2, "bias": False}),
        ("lstm", "LSTM", {"num_layers": 16, "proj_size": 4}),
    ],
)
def test_a_torch_model_binds_whole(name, kind, options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, x = getattr(torch.nn, kind)(3, 5, **options), torch.randn(9, 3)
    node = cells.get(name, input_size=None, hidden_size=None, **options)
    layer = bound(node, model.state_dict())
    np.testing.assert_allclose(layer.run(layer.init(), x), model(x)[0].detach(), atol=1e-6)
    drawn, _ = cells.example_data(name, input_size=3, hidden_size=5, **options)
    assert {n: w.size for n, w in drawn.items()} == {n: w.size for n, w in layer.weights.items()}


def test_options_are_not_sizes():
    assert cells.default_sizes("lstm") == {"input_size": 128, "hidden_size": 128}
    assert cells.default_options("lstm") == {"num_layers": 1, "bias": True, "proj_size": 0}
    for name in cells.names():
        assert cells.get(name, **cells.default_options(name)) == cells.get(name)


def gappy(shape):
    random = np.random.default_rng(0)
    values = random.normal(3, 1, shape).astype(np.float32)
    values[random.random(shape) < 0.4] = values[:2, 0] = np.nan
    return values


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_an_average_skips_missing_values_as_pandas_does(backend):
    pandas = pytest.importorskip("pandas")
    x, alphas = gappy((40, 3)), np.float32([0.1, 0.5, 1])
    x[20, 1] = np.inf
    layer = bound(cells.ema(channels=3, missing="skip"), {"alpha": alphas}, backend)
    rows, _, pullback = layer.vjp(None, x)
    for row, column, alpha in zip(rows.T, x.T, alphas, strict=True):
        expected = pandas.Series(column).ewm(alpha=alpha, adjust=False, ignore_na=True).mean()
        np.testing.assert_allclose(row, expected, rtol=1e-5)
    gradients = pullback(np.ones_like(rows))
    assert np.isfinite(gradients.weights["alpha"]).all() and np.isfinite(gradients.inputs).all()


def test_a_tracker_skips_missing_measurements_as_statsmodels_does():
    statespace = pytest.importorskip("statsmodels.tsa.statespace.kalman_filter")
    w, (whole,) = cells.example_data("kalman", trackers=1, state_size=3)
    z = gappy((40, 2))
    assert set(np.isnan(z).sum(axis=1)) == {0, 1, 2}
    model = statespace.KalmanFilter(
        2, 3, design=w["H"], obs_cov=w["R"], transition=w["F"], state_cov=w["Q"]
    )
    model["selection"] = np.eye(3)
    model.initialize_known(w["F"] @ w["x0"], w["F"] @ w["P0"] @ w["F"].T + w["Q"])
    model.bind(z.astype(float))
    plain, layer = (
        bound(cells.kalman(trackers=1, state_size=3, missing=missing), w)
        for missing in ("propagate", "skip")
    )
    rows, _, pullback = layer.vjp(None, z)
    np.testing.assert_allclose(rows, model.filter().filtered_state.T, atol=1e-4)
    assert all(np.isfinite(g).all() for g in pullback(np.ones_like(rows)).weights.values())
    np.testing.assert_array_equal(layer.run(layer.init(), whole), plain.run(plain.init(), whole))
