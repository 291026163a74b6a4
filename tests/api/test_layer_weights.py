"""A layer lends its weights to the engine, and gives them back as they were bound."""

import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
from agreement import same_bits
from kernel_kinds import KINDS
from nodes import node_of

import recir
from recir.api.internal import core_of, stored_weights

TIED = node_of(
    {"i": 2, "j": 3},
    ["x[j]"],
    ["s[i] = sum(j, W[i,j] * x[j]) + V[0,i] * s[i]"],
    "y[i] = s[i]",
    weights={"W[i,j]": "w", "V[j,i]": "w", "idle[j]": "idle"},
)
VALUES = {"w": np.float32([1, 2, 3, 4, 5, 6]), "idle": np.float32([[-0.0, 0.5, np.inf]])}


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_layer_keeps_nothing_of_the_callers_and_gives_everything_back(backend, dtype, tmp_path):
    given = {name: array.astype(dtype) for name, array in VALUES.items()}
    layer = recir.compile(TIED, backend).bind(given)
    given["w"][:] = 0
    lent = [weakref.ref(given.pop(name)) for name in VALUES]
    assert not any(array() is not None for array in lent)
    layer.save(tmp_path / "layer")
    twins = [
        layer,
        pickle.loads(pickle.dumps(layer)),
        recir.load_checkpoint(tmp_path / "layer", backend=backend)[0],
        layer.recurrence.bind(stored_weights(layer)),
    ]
    for twin in twins:
        assert sorted(twin.weights) == sorted(VALUES)
        for name, array in twin.weights.items():
            same_bits(array, VALUES[name])
            assert not array.flags.writeable
        assert twin.step(twin.init(), [1, 1, 1]).tolist() == [6, 15]


def test_the_engine_gets_the_stored_type_and_the_callers_memory(monkeypatch):
    rec, given = recir.compile(TIED, "reference"), {n: a.astype("f2") for n, a in VALUES.items()}
    seen, bind = {}, core_of(rec).engine.bind
    monkeypatch.setattr(core_of(rec).engine, "bind", lambda w: bind(seen.update(w) or w))
    rec.bind(given)
    assert (seen["V"].type, seen["V"].shape) == ("F16", (3, 2))
    assert np.shares_memory(seen["V"].rows(), given["w"])


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0"])
def test_a_pickle_keeps_narrow_weights_narrow(kind):
    layer, (xs,) = KINDS[kind]()
    pickled = pickle.dumps(layer)
    assert len(pickled) < 0.6 * layer.weights["W"].nbytes
    twin = pickle.loads(pickled)
    assert stored_weights(twin)["W"].type == kind
    same_bits(twin.weights["W"], layer.weights["W"])
    same_bits(twin.step(twin.init(), xs[0]), layer.step(layer.init(), xs[0]))


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0"])
def test_a_checkpoint_keeps_narrow_weights_narrow(tmp_path, kind):
    layer, _ = KINDS[kind]()
    layer.save(path := tmp_path / "layer.safetensors")
    assert path.stat().st_size < 0.6 * layer.weights["W"].nbytes
    for backend in "reference", "numba":
        twin, _ = recir.load_checkpoint(path, backend=backend)
        same_bits(twin.weights["W"], layer.weights["W"])
    assert stored_weights(twin)["W"].type == kind


def test_a_layer_outlives_its_file(tmp_path):
    np.savez(tmp_path / "w.npz", **VALUES)
    layer = recir.compile(TIED, "reference").bind(tmp_path / "w.npz")
    (tmp_path / "w.npz").unlink()
    same_bits(layer.weights["idle"], VALUES["idle"])


def test_advance_is_a_run_without_rows():
    layer, xs = recir.compile(TIED).bind(VALUES), np.arange(45).reshape(3, 5, 3)
    ran, advanced = layer.init(batch=3), layer.init(batch=3)
    layer.run(ran, xs, lengths=[5, 0, 2])
    assert layer.advance(advanced, xs, lengths=[5, 0, 2]) is None
    same_bits(advanced.to_dict("s")["s"], ran.to_dict()["s"])
