import copy
import json
import pickle

import numpy as np
import pytest
from agreement import by_run, same_bits, same_results
from nodes import DECAY, DECAY_WEIGHTS, example, node_of

import recir

X = np.arange(6, dtype="f4")
G = np.float32([10, 20, 30])
FIRST_STATE = np.float32([[2, 5, 10], [5, 8, 13]])
FIRST_ROW = (FIRST_STATE + G).ravel()


@pytest.fixture(params=["numba", "reference"])
def rec(request):
    return recir.compile(DECAY, request.param)


@pytest.fixture
def layer(rec):
    return rec.bind(DECAY_WEIGHTS)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), "f4", offset=1).reshape(array.shape)


def as_torch(array):
    return pytest.importorskip("torch").tensor(array, requires_grad=True)


FORMS = {
    "list": np.ndarray.tolist,
    "float64": lambda a: a.astype("f8"),
    "integers": lambda a: a.astype("i4"),
    "read_only": read_only,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "fortran": np.asfortranarray,
    "big_endian": lambda a: read_only(a.astype(">f4")),
    "misaligned": misaligned,
    "pickled": lambda a: pickle.loads(pickle.dumps(a)),
    "torch": as_torch,
}


def test_records(rec):
    assert rec.state == (("s", (2, 3), 6, True),)
    assert rec.weights == (("a", "blk.{i}.decay", (3,), 3), ("s0", "start", (2, 3), 6))
    assert rec.inputs[0] == ("x", "v0", (2, 3), 6)
    assert (rec.input_widths, rec.out_width, rec.exact) == ((6, 3), 6, True)
    assert rec.shapes()["y"] == "[batch, T, r*c]"


def test_a_node_is_a_dict_text_or_a_path(tmp_path):
    (tmp_path / "n.json").write_text(json.dumps(DECAY), encoding="utf-16")
    for node in (json.dumps(DECAY), tmp_path / "n.json", str(tmp_path / "n.json")):
        assert recir.compile(node).node == DECAY


def test_a_step(layer):
    state = layer.init()
    same_bits(layer.step(state, X, G), FIRST_ROW)
    same_bits(state.to_dict()["s"], FIRST_STATE)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_of_array_gives_the_same_result(layer, form):
    same_bits(layer.step(layer.init(), read_only(X), G), FIRST_ROW)
    same_bits(layer.step(layer.init(), form(X.reshape(2, 3)), form(G)), FIRST_ROW)
    same_bits(layer.run(layer.init(), form(X[None]), form(G[None])), FIRST_ROW[None])
    weights = {"blk.0.decay": DECAY_WEIGHTS["blk.0.decay"], "start": form(DECAY_WEIGHTS["start"])}
    state, out = [np.full(6, 4, "f4")], np.empty(6, "f4")
    layer.recurrence.step([form(X), form(G)], weights, state, out)
    same_bits(out, FIRST_ROW)


def test_no_tokens(layer):
    state = layer.init()
    assert layer.run(state, np.empty((0, 6), "f4"), np.empty((0, 3), "f4")).shape == (0, 6)
    assert layer.run(state, [], []).shape == (0, 6)
    assert layer.trace(state, [], [])["s"].shape == (0, 2, 3)
    same_bits(state.to_dict()["s"], DECAY_WEIGHTS["start"])


@pytest.mark.parametrize(
    ("inputs", "options", "error", "says"),
    [
        ((X,), {}, recir.UsageError, "takes 2 inputs"),
        ((X, G, G), {}, recir.UsageError, "takes 2 inputs"),
        ((X[:5], G), {}, recir.SpecError, r"^IR_SPEC 6.10 \(rule 34\): inputs\[0\]"),
        ((X.reshape(3, 2), G), {}, recir.SpecError, "rule 34"),
        ((X[None], G), {}, recir.UsageError, "`step` takes one token"),
        ((X, None), {}, recir.UsageError, "real numbers"),
        ((X, G * 1j), {}, recir.UsageError, "real numbers"),
        ((X, ["a", "b", "c"]), {}, recir.UsageError, "real numbers"),
        ((X, [1, [2], 3]), {}, recir.UsageError, "not an array"),
        ((X, G), {"out": np.empty(5, "f4")}, recir.UsageError, "shape"),
        ((X, G), {"out": np.empty(6)}, recir.UsageError, "float32"),
        ((X, G), {"out": read_only(X)}, recir.UsageError, "read-only"),
        ((X, G), {"out": [0] * 6}, recir.UsageError, "NumPy array"),
        ((X, G), {"threads": 0}, recir.UsageError, "threads"),
    ],
)
def test_a_refused_step_changes_nothing(layer, inputs, options, error, says):
    state = layer.init()
    with pytest.raises(error, match=says):
        layer.step(state, *inputs, **options)
    same_bits(state.to_dict()["s"], DECAY_WEIGHTS["start"])


def test_a_refused_run_changes_nothing(layer):
    state, out = layer.init(), np.zeros((2, 6), "f4")
    with pytest.raises(recir.UsageError, match="x has 2, g has 1"):
        layer.run(state, np.stack([X, X]), G[None], out=out)
    with pytest.raises(recir.UsageError, match="shape"):
        layer.run(state, X[None], G[None], out=out)
    assert not out.any()
    same_bits(state.to_dict()["s"], DECAY_WEIGHTS["start"])


def test_an_input_that_no_body_reads_is_still_checked(rec):
    node = node_of({"i": 3}, ["x[i]", "idle[i]"], ["s[i] = x[i]"], "y[i] = s[i]")
    layer = recir.compile(node, rec.backend).bind()
    with pytest.raises(recir.SpecError, match="rule 34"):
        layer.step(layer.init(), G, X)


def test_out_may_be_strided_or_overlap_an_input(rec):
    node = node_of({"i": 200}, ["x[i]"], ["s[i] = x[i]"], "y[i] = x[i - 1] + x[i + 1]")
    layer, xs = recir.compile(node, rec.backend).bind(), np.arange(800, dtype="f4").reshape(4, 200)
    expected = np.pad(xs[:, :-1], ((0, 0), (1, 0))) + np.pad(xs[:, 1:], ((0, 0), (0, 1)))
    row, strided, shifted = xs[0].copy(), np.empty(400, "f4")[::2], xs.copy()
    assert layer.step(layer.init(), row, out=row) is row
    layer.step(layer.init(), xs[0], out=strided)
    layer.run(layer.init(), shifted[:3], out=shifted[1:])
    same_bits([row, strided], expected[[0, 0]])
    same_bits(shifted[1:], expected[:3])


def test_bind_copies_the_weights(rec):
    weights = copy.deepcopy(DECAY_WEIGHTS)
    layer = rec.bind(weights)
    for array in weights.values():
        array[...] = np.nan
    same_bits(layer.step(layer.init(), X, G), FIRST_ROW)
    assert not layer.weights["start"].flags.writeable


def test_application_fills_the_tensor_names(rec):
    layer = rec.bind({"blk.7.decay": [0.5, 1, 2], "start": [4] * 6}, application=7)
    same_bits(layer.step(layer.init(), X, G), FIRST_ROW)


def test_a_state_starts_from_values_and_copies_are_independent(layer):
    state = layer.init(values={"s": FIRST_STATE.ravel()})
    snapshot = state.copy()
    state.to_dict()["s"][...] = 0
    same_bits(layer.step(state, 0 * X, 0 * G), (FIRST_STATE * np.float32([0.5, 1, 2])).ravel())
    same_bits(snapshot.to_dict()["s"], FIRST_STATE)
    with pytest.raises(recir.UsageError, match=r"shape \[2, 3\]"):
        layer.init(values={"s": FIRST_STATE.T})
    with pytest.raises(recir.UsageError, match="did you mean 's'"):
        layer.init(values={"ss": FIRST_STATE})


def test_a_state_works_with_any_layer_of_its_recurrence(rec, layer):
    other = recir.compile(DECAY | {"_about": "again"}, rec.backend)
    state = layer.init()
    for _ in range(12):
        other.bind({**DECAY_WEIGHTS, "blk.0.decay": [1, 1, 1]}).step(state, X, G)
    same_bits(state.to_dict()["s"].ravel(), 4 + 12 * X)
    stranger = recir.compile(DECAY | {"readout": "y[r,c] = s[r,c]"}, rec.backend)
    with pytest.raises(recir.UsageError, match="another recurrence"):
        stranger.bind(DECAY_WEIGHTS).step(state, X, G)
    with pytest.raises(recir.UsageError, match="expected a State"):
        layer.step(X, G)


def test_a_state_of_another_backend_is_refused():
    fast, slow = (recir.compile(DECAY, b).bind(DECAY_WEIGHTS) for b in ("numba", "reference"))
    with pytest.raises(recir.UsageError, match="another backend"):
        fast.step(slow.init(), X, G)


def test_pickling_and_copying(layer):
    state = layer.init()
    layer.step(state, X, G)
    twins = [pickle.loads(pickle.dumps((layer, state))), copy.deepcopy((layer, state))]
    twins.append((layer, pickle.loads(pickle.dumps(state))))
    expected = layer.step(state, X, G)
    for other, its_state in twins:
        same_bits(other.step(its_state, X, G), expected)


def test_recurrences_and_layers_are_immutable(rec, layer):
    for owner, name in ((rec, "exact"), (rec, "new"), (layer, "weights"), (layer, "new")):
        with pytest.raises(AttributeError):
            setattr(owner, name, 1)


@pytest.mark.parametrize(
    "weights",
    [
        list(DECAY_WEIGHTS.values()),
        DECAY_WEIGHTS,
        dict(zip(["a", "s0"], DECAY_WEIGHTS.values(), strict=True)),
    ],
)
def test_the_callers_own_buffers(rec, weights):
    state, out = {"s": np.empty((2, 3), "f4")}, np.empty(6, "f4")
    rec.init(weights, state)
    same_bits(state["s"], DECAY_WEIGHTS["start"])
    assert rec.step({"g": G, "x": X}, weights, state, out) is out
    same_bits(out, FIRST_ROW)
    same_bits(state["s"], FIRST_STATE)


def test_refused_buffers_are_left_alone(rec):
    weights, state, out = list(DECAY_WEIGHTS.values()), np.full(6, 4, "f4"), np.zeros(6, "f4")
    for arguments, says in [
        (([X, G], weights[::-1], [state], out), "rule 34"),
        (([X, G], weights[:1], [state], out), "2 arrays"),
        (([X, G], {"a": G}, [state], out), "lacks s0"),
        (([X, G], weights, [state], state), "overlap"),
        (([X, G], weights, [state.astype("f8")], out), "float32"),
        (([X, G], weights, [state[:5]], out), "6 elements"),
    ]:
        with pytest.raises(recir.RecirError, match=says):
            rec.step(*arguments)
    assert (state == 4).all() and not out.any()


def test_the_callers_state_may_also_be_an_input(rec):
    state, out = np.full(6, 4, "f4"), np.empty(6, "f4")
    rec.step([state, G], DECAY_WEIGHTS, [state], out)
    same_bits(state, np.float32([6, 8, 12] * 2))


def test_float64_mode():
    node = node_of({"i": 1}, ["x[i]"], ["s[i] = x[i] + w[i]"], "y[i] = s[i]", weights={"w[i]": "w"})
    layer = recir.compile(node, "reference", dtype="float64").bind({"w": [1 + 1e-12]})
    assert layer.step(layer.init(), [1e-13])[0] == 1e-13 + (1 + 1e-12)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"backend": "nmba"}, "did you mean 'numba'"),
        ({"dtype": "float64"}, "reference"),
        ({"dtype": "int8"}, "float32 or float64"),
        ({"schedule": {}}, "Schedule"),
        ({"schedule": recir.Schedule(lane="z")}, "not a free index"),
        ({"schedule": recir.Schedule(node="0")}, "another node"),
    ],
)
def test_bad_options(options, says):
    with pytest.raises(recir.UsageError, match=says):
        recir.compile(DECAY, **options)


@pytest.mark.parametrize("cell", ["lstm", "gated_delta_rule", "sliding_window_attention"])
def test_a_trace_has_the_bits_of_a_run_and_the_references_values(cell):
    layer, inputs = example(cell, tokens=3)
    state = layer.init()
    traced = layer.trace(state, *inputs)
    same_results((traced["y"].reshape(3, -1), state.to_dict()), by_run(layer, inputs))
    slow, _ = example(cell, tokens=3, backend="reference")
    expected = slow.trace(slow.init(), *inputs)
    assert list(traced) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(traced[name], values, rtol=1e-5, atol=1e-5)


def test_a_trace_of_some_names_includes_lets_that_nothing_reads(rec):
    layer = recir.compile(DECAY | {"let": ["idle[c] = a[c] * 2"]}, rec.backend).bind(DECAY_WEIGHTS)
    state = layer.init()
    traced = layer.trace(state, X[None], G[None], names=["idle"])
    assert list(traced) == ["idle"]
    same_bits(traced["idle"], np.float32([[1, 2, 4]]))
    same_bits(state.to_dict()["s"], FIRST_STATE)
    with pytest.raises(recir.UsageError, match="did you mean 'idle'"):
        layer.trace(state, X[None], G[None], names=["idel"])


PARTS = {
    "dialect": "recir-1",
    "in": ["x"],
    "index": {"i": 2},
    "inputs": ["x[i]"],
    "readout": ["twice[i] = 2 * x[i]", "total[] = sum(i, x[i])"],
    "names": {"total": "the sum"},
}


def test_outputs_name_the_parts_of_a_row(rec):
    assert rec.outputs == (("y", (2, 3), 6, 0),)
    assert recir.compile(PARTS, "reference").outputs == (
        ("twice", (2,), 2, 0),
        ("the sum", (), 1, 2),
    )


@pytest.mark.parametrize("backend", ["reference"])
@pytest.mark.parametrize("stateful", [False, True])
def test_a_node_of_the_dialect_has_the_whole_api(backend, stateful, tmp_path):
    node = PARTS | ({"update": ["n[] = n[] + 1"]} if stateful else {})
    layer, xs = recir.compile(node, backend).bind(), [[[1, 2], [3, 4]]]
    state = layer.init(batch=1)
    assert layer.run(state, xs, mask=[0, 1], reset=[1, 0]).tolist() == [[[0, 0, 0], [6, 8, 7]]]
    traced = layer.trace(state.copy(), xs)
    assert list(traced) == ["n"] * stateful + ["twice", "total"]
    assert traced["total"].tolist() == [[3, 7]]
    layer.save(tmp_path / "layer", state)
    state.save(tmp_path / "state")
    loaded = layer.init(batch=1)
    loaded.load(tmp_path / "state")
    _, restored = recir.load_checkpoint(tmp_path / "layer", backend=backend)
    for twin in (loaded, restored, pickle.loads(pickle.dumps(state)), state.take([0])):
        assert twin.batch == 1
        assert {n: v.tolist() for n, v in twin.to_dict().items()} == (
            {"n": [1]} if stateful else {}
        )
    layer.save(tmp_path / "layer", layer.init())
    assert recir.load_checkpoint(tmp_path / "layer", backend=backend)[1].batch is None
    layer.save(tmp_path / "layer")
    assert (recir.load_checkpoint(tmp_path / "layer", backend=backend)[1] is None) == stateful
    out = np.empty(3, "f4")
    layer.recurrence.step([[1, 2]], [], [np.zeros((), "f4")] * stateful, out)
    assert out.tolist() == [2, 4, 3]
