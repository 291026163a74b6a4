"""`Recurrence.init` and `Recurrence.step` with integers, guards and weights that change."""

import numpy as np
import pytest

import recir

backends = pytest.mark.parametrize("backend", ["reference", "numba"])

TALLY = {
    "dialect": "recir-2",
    "in": ["x"],
    "index": {"i": 2},
    "inputs": ["x[]"],
    "integers": ["n"],
    "let": ["small[] = 100 - x[]"],
    "guards": {"small": "x is too large"},
    "init": ["n[i] = i - 1"],
    "update": ["n[i] = n[i] + int(x[])", "s[] = s[] + x[]"],
    "readout": "y[i] = float(mod(n[i], 10))",
}


def started(rec, integers):
    state = {t.name: np.empty(t.shape, integers if t.name == "n" else "f4") for t in rec.state}
    rec.init([], state)
    return state, np.zeros(2, np.float32)


@backends
@pytest.mark.parametrize("integers", [np.int64, np.float32])
def test_an_integer_state_is_an_array_of_integers_or_of_floats(backend, integers):
    state, out = started(rec := recir.compile(TALLY, backend), integers)
    assert state["n"].tolist() == [-1, 0]
    assert rec.step([np.float32([13])], [], state, out).tolist() == [2, 3]
    assert (state["n"].tolist(), state["s"]) == ([12, 13], 13)


@backends
def test_an_int64_array_is_exact_and_a_float_array_is_never_rounded(backend):
    state, out = started(rec := recir.compile(TALLY, backend), np.int64)
    state["n"][:] = 2**60 + 1, -(2**60)
    assert rec.step([1], [], state, out).tolist() == [(2**60 + 2) % 10, (1 - 2**60) % 10]
    assert state["n"].tolist() == [2**60 + 2, 1 - 2**60]

    for values, words in ([0, 2**24], "keep it in an int64 array"), ([0, 0.5], "cannot take 0.5"):
        state["n"] = np.float32(values)
        with pytest.raises(recir.UsageError, match=words):
            rec.step([1], [], state, out)
        assert (state["n"].tolist(), state["s"]) == (values, 1)
    with pytest.raises(recir.UsageError, match="must be int64, not int32"):
        rec.step([1], [], state | {"n": np.zeros(2, np.int32)}, out)


@backends
def test_a_failed_guard_changes_no_array(backend):
    state, out = started(rec := recir.compile(TALLY, backend), np.int64)
    with pytest.raises(recir.UsageError, match=r"too large \(the guard 'small'\)$"):
        rec.step([np.float32([105])], [], state, out)
    assert [x.tolist() for x in (*state.values(), out)] == [[-1, 0], 0, 0, [0, 0]]


def test_a_weight_is_judged_again_when_it_changes_in_place():
    rec = recir.compile(recir.cells.ema(channels=2))
    x, alpha, state, out = np.float32([[8, 8], [0.5, 0.25], [0, 0], [0, 0]])
    assert rec.step([x], [alpha], [state], out).tolist() == [4, 2]
    alpha[1] = 20
    with pytest.raises(recir.UsageError, match="span"):
        rec.step([x], [alpha], [state], out)
    alpha[1] = 1
    assert rec.step([x], [alpha], [state], out).tolist() == [6, 8]


MIX = {
    "dialect": "recir-1",
    "in": ["x"],
    "index": {"g": 4, "o": 2, "i": 2},
    "inputs": ["x[i]"],
    "weights": {"W[g,o,i]": "W"},
    "readout": "y[g,o] = sum(i, W[g,o,i] * x[i])",
}


@pytest.mark.parametrize("shape", [(2, 2, 4), (2, 4, 2), (2, 1, 2, 4)])
def test_a_transposed_weight_is_refused_by_every_way_in(shape):
    rec = recir.compile(MIX | {"_quiet": True}, "reference")  # as an importer writes it
    weight = np.arange(16, dtype=np.float32)
    x, out = np.float32([1, 0]), np.empty(8, np.float32)
    assert rec.step([x], [weight.reshape(8, 2)], [], out).tolist() == weight[::2].tolist()
    for call in (
        lambda: rec.bind({"W": weight.reshape(shape)}),
        lambda: rec.init([weight.reshape(shape)], []),
        lambda: rec.step([x], [weight.reshape(shape)], [], out),
    ):
        with pytest.raises(recir.UsageError, match=r'transpose it.*list "W" in "_quiet"'):
            call()
    layer = recir.compile(MIX | {"_quiet": ["W"]}, "reference").bind({"W": weight.reshape(shape)})
    assert layer.step(layer.init(), x).tolist() == weight[::2].tolist()
