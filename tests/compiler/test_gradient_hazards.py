"""A gradient or a slope of 0 passes nothing on, even where the other is infinite or NaN."""

import numpy as np
import pytest
from fuzz.gradients import flat

import recir

pytestmark = pytest.mark.filterwarnings("ignore::recir.RecirWarning")

NAN, INF = np.nan, np.inf
# The lets, the updates, the readout and a bad value for x[1].
CASES = {
    "unpicked a token later": (
        ["t[i] = where(s[i], s[i], 0)"],
        ["s[i] = sqrt(w[i] * x[i])"],
        "t[i]",
        -1,
    ),
    "unpicked two states later": (
        ["t[i] = max(r[i], 0)"],
        ["s[i] = w[i] * x[i]", "r[i] = s[i] * w[i]"],
        "t[i]",
        NAN,
    ),
    "an element that nothing reads": (["t[i] = w[i] * x[i]"], ["s[i] = t[0] + t[2]"], "s[i]", NAN),
    "off a diagonal": (
        ["t[i,j] = w[i] * log(abs(i - j + 0.5) * x[j] - abs(i - j))"],
        ["s[i] = t[i,i]"],
        "s[i]",
        1,
    ),
    "a mask of zeros": ([], ["s[i] = (i - 1) * sqrt(w[i] * x[i])"], "s[i]", 0),
    "a logistic that overflows": ([], ["s[i] = 1 / (1 + exp(-w[i] * x[i]))"], "s[i]", -1000),
    "a saturated infinity": ([], ["s[i] = tanh(w[i] * x[i])"], "s[i]", INF),
    "the length of 0": ([], ["s[i] = sqrt(sum(j, (w[j] * x[1])^2))"], "s[i]", 0),
    "the level of silence": ([], ["s[i] = w[i] * x[i] * x[i]"], "sqrt(s[i])", 0),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_finite_where_the_reference_has_them_so(name):
    lets, updates, readout, bad = CASES[name]
    node = {
        "in": ["x"],
        "index": {"i": 3, "j": 3},
        "inputs": ["x[i]"],
        "weights": {"w[i]": "w"},
        "let": lets,
        "update": updates,
        "readout": f"y[i] = {readout}",
    }
    xs = np.float32([[1, 2, 3], [2, bad, 1], [3, 1, 2], [1, 3, 1], [2, 2, 2]])
    found = {}
    for backend in "reference", "numba":
        layer = recir.compile(node, backend).bind({"w": np.float32([0.5, 1.5, 0.25])})
        rows, _, pullback = layer.vjp(None, xs)
        found[backend] = flat(pullback(np.ones_like(rows)))
    for key, wanted in found["reference"].items():
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(found["numba"][key], wanted, rtol=1e-5, atol=1e-6)
