"""`run` holds an input that comes as one row beside a sequence."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import recir

NODE = {
    "dialect": "recir-1",
    "in": ["gains", "x", "offset"],
    "index": {"i": 3},
    "inputs": ["g[i]", "x[]", "b[]"],
    "update": ["s[i] = s[i] + g[i] * x[] + b[]"],
    "readout": "y[i] = s[i]",
}
GAINS = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture(scope="module")
def layer():
    return recir.compile(NODE).bind()


@pytest.mark.parametrize("tokens", [0, 1, 3, 5])
@pytest.mark.parametrize(("gains", "offset"), [(GAINS[0], 2), (7, np.float32([2]))])
def test_a_number_or_a_row(layer, tokens, gains, offset):
    x = np.arange(1, tokens + 1, dtype=np.float32)
    wanted = np.cumsum(x[:, None] * gains + 2 + np.zeros(3), 0)
    assert_array_equal(layer.run(layer.init(), gains, x, offset), wanted)


def test_a_row_for_each_stream(layer):
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    wanted = np.cumsum(x[..., None] * GAINS[:, None] + [[[1]], [[-1]]], 1)
    assert_array_equal(layer.run(layer.init(batch=2), GAINS, x, [1, -1]), wanted)
    alike = np.cumsum(x[..., None] * GAINS[0] + 1, 1)
    assert_array_equal(layer.run(layer.init(batch=2), GAINS[0], x, 1), alike)


@pytest.mark.parametrize("gains", [GAINS, GAINS[0], 2])
def test_vjp_finds_the_batch_beside_held_inputs(gains):
    layer, x = recir.compile(NODE, "reference").bind(), np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])
    rows, final, _ = layer.vjp(None, gains, x, 1)
    wanted = np.cumsum(x[..., None] * np.broadcast_to(gains, (2, 3))[:, None] + 1, 1)
    assert final.batch == 2
    assert_array_equal(rows, wanted)


def test_packed_streams():
    layer = recir.compile(NODE, "reference").bind()
    rows = layer.run(layer.init(batch=2), 2, [1, 2, 3], 0, offsets=[0, 2, 3])
    assert rows[:, 0].tolist() == [2, 6, 6]


def test_some_input_has_to_be_a_sequence(layer):
    with pytest.raises(recir.RecirError, match="its shape must be"):
        layer.run(layer.init(), GAINS[0], 1, 2)
    with pytest.raises(recir.UsageError, match="differ in their number of tokens"):
        layer.run(layer.init(), GAINS, [1, 2, 3], 2)
