"""Each form of the dialect against PyTorch, and at its edges against values worked out by hand."""

import functools

import numpy as np
import pytest
from dialect_forms import FORMS, data_for, dialect_node, torch
from export_sweep import check
from exported import TOOLCHAINS, needed
from spec_data import assert_matches

import recir
from recir.reference import blocks

BACKENDS = ["reference", "numba"]
NAN, INF = np.nan, np.inf
needs_torch = pytest.mark.skipif(torch is None, reason="torch is not installed")


@functools.cache
def by_torch(name):
    """The rows, a cotangent, and the gradients of the input and of the weights."""
    rec = recir.compile(FORMS[name].node, "reference")
    weights, xs = data_for(rec)
    leaves = {
        k: torch.tensor(v, dtype=torch.float64, requires_grad=True) for k, v in weights.items()
    }
    tokens = torch.tensor(xs, dtype=torch.float64, requires_grad=True)
    state, rows = {s.name: torch.zeros(s.shape, dtype=torch.float64) for s in rec.state}, []
    for x in tokens:
        found = FORMS[name].function(x.reshape(rec.inputs[0].shape), **leaves, **state)
        row, state = found if state else (found, state)
        rows.append(row.flatten())
    rows = torch.stack(rows)
    dy = np.random.default_rng(0).normal(size=rows.shape).astype("f4")
    rows.backward(torch.tensor(dy, dtype=torch.float64))
    grads = {key: leaf.grad.numpy() for key, leaf in leaves.items()}
    return rows.detach().numpy(), dy, tokens.grad.numpy(), grads


def check_against_torch(name, tol, **options):
    rec = recir.compile(FORMS[name].node, **options)
    weights, xs = data_for(rec)
    rows, dy, dx, dweights = by_torch(name)
    layer = rec.bind(weights)
    found, _, pullback = layer.vjp(layer.init(), xs)
    assert_matches(found, rows, tol)
    grads = pullback(dy)
    assert_matches(grads.inputs[0], dx, tol)
    for key, expected in dweights.items():
        assert_matches(grads.weights[key], expected, tol)


@needs_torch
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FORMS)
def test_rows_and_gradients_are_torchs(name, backend):
    check_against_torch(name, 1e-5, backend=backend)


@needs_torch
@pytest.mark.parametrize("name", FORMS)
def test_the_reference_in_float64_and_tiny_blocks(name, monkeypatch):
    monkeypatch.setattr(blocks, "_room", lambda body: (7, 7))
    check_against_torch(name, 1e-12, backend="reference", dtype="float64")


def bound(name, backend="numba"):
    rec = recir.compile(FORMS[name].node, backend)
    weights, xs = data_for(rec, batch=(3,))
    return rec.bind(weights), xs


@pytest.mark.parametrize("name", FORMS)
def test_steps_runs_batches_and_checkpoints_agree(name, tmp_path):
    (layer, xs), (reference, _) = bound(name), bound(name, "reference")
    rows, state = layer.run(layer.init(batch=3), xs), layer.init()
    wanted = reference.run(reference.init(batch=3), xs)
    assert_matches(rows, wanted, None if layer.recurrence.exact else 1e-5)
    assert_matches(np.stack([layer.step(state, x) for x in xs[1, :2]]), rows[1, :2])
    layer.save(tmp_path / "form.safetensors", state)
    layer, state = recir.load_checkpoint(tmp_path / "form.safetensors")
    assert_matches(layer.run(state, xs[1, 2:]), rows[1, 2:])
    assert ("EXACT" if layer.recurrence.exact else "ROUNDING") in layer.recurrence.explain()


@pytest.mark.parametrize("name", FORMS)
def test_exported_c_gives_the_same_bits(name):
    layer, xs = bound(name)
    check(layer, [xs[0]], {"clang-O0": needed(TOOLCHAINS["clang-O0"])})


@pytest.mark.parametrize("name", FORMS)
def test_no_form_draws_a_warning(name):
    assert recir.check(FORMS[name].node) == []


def layer_of(backend, index, x, readout, **weights):
    declared = [f"{name}[v]" for name in weights]
    return recir.compile(dialect_node(index, x, readout, declared), backend).bind(weights)


TERMS = np.float32(
    [
        [1, 3, 3, 1],
        [NAN, 5, -5, 0],
        [1, NAN, 2, 0],
        [-0.0, 0, 0, 0],
        [0, -0.0, -0.0, -0.0],
        [-INF, NAN, -INF, NAN],
    ]
)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_later_term_wins_only_if_it_is_strictly_better(backend):
    parts = [f"{name}_[] = {name}(j, x[j])" for name in ("maxof", "minof", "argmax")]
    layer = layer_of(backend, {"j": 4}, "x[j]", parts)
    expected = [[3, 1, 1], [NAN, NAN, 0], [2, 0, 2], [-0.0, -0.0, 0], [0, 0, 0], [-INF, -INF, 0]]
    assert_matches(layer.run(layer.init(), TERMS), np.float32(expected))
    _, _, pullback = layer.vjp(None, TERMS[:1])
    assert pullback(np.float32([[2, 3, 5]])).inputs[0].tolist() == [[3, 2, 0, 0]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_lookups_at_their_edges(backend):
    parts = [
        "plain[i] = E[at(x[i])]",
        "shifted[i] = E[at(x[i]) + 1]",
        "wrapped[i] = E[at(x[i]) % 3]",
        "cancelled[i] = E[at(x[i]) % 1]",
        "far[i] = E[at(x[i]) * 536870912]",
    ]
    places = [-0.0, -0.5, 2.9, 3, NAN, INF, -INF, 2.0**30, -(2.0**30), 2.0**30 - 64, 1]
    layer = layer_of(backend, {"i": len(places), "v": 3}, "x[i]", parts, E=[5, 6, 7])
    expected = [
        [5, 0, 7, 0, 0, 0, 0, 0, 0, 0, 6],
        [6, 5, 0, 0, 0, 0, 0, 0, 0, 0, 7],
        [5, 7, 7, 5, 0, 0, 0, 0, 0, 5, 6],
        [5, 5, 5, 5, 0, 0, 0, 0, 0, 5, 5],
        [5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    ]
    assert_matches(layer.step(layer.init(), np.float32(places)), np.float32(expected).ravel())


@pytest.mark.parametrize("backend", BACKENDS)
def test_exact_functions_at_their_edges(backend):
    parts = ["down[i] = floor(x[i])", "test[i] = atleast(x[i], 0)", "same[i] = detach(x[i])"]
    x = np.float32([-0.0, -1e-45, 0.5, -2.5, 2**23 + 1, NAN, -INF])
    layer = layer_of(backend, {"i": len(x)}, "x[i]", parts)
    expected = [[-0.0, -1, 0, -3, 2**23 + 1, NAN, -INF], [1, 0, 1, 0, 1, 0, 0], x]
    assert layer.recurrence.exact
    assert_matches(layer.step(layer.init(), x), np.float32(expected).ravel())


def test_an_inner_state_is_transposed_a_step_at_a_time():
    """The step's index stands in a second subscript too, and the lanes run across the state."""
    update = "h[b,c] = 0.5 * h[b,c] + x[c,b] + sum(g, h[(8*f - g) % 3, c])"
    index, let = {"f": 5, "g": 3, "b": 8, "c": 8}, [{"over": "f", "update": [update]}]
    node = dialect_node(index, "x[c,b]", "y[f,c,b] = h[f,b,c]", let=let)
    layer, reference = (recir.compile(node, backend).bind() for backend in ("numba", "reference"))
    x = data_for(layer.recurrence)[1][0]
    assert_matches(layer.step(layer.init(), x), reference.step(reference.init(), x))


def test_a_lookup_sees_each_value_of_a_let_whose_memory_is_reused():
    lets = ["t[k,c] = x[k] * (c + 1)", "u[c] = t[at(x[0]),c]"]
    node = dialect_node({"k": 35, "c": 2, "o": 1}, "x[k]", "y[o] = sum(c, u[c])", let=lets)
    layer = recir.compile(node, schedule=recir.Schedule(lane="k")).bind()
    assert layer.step(layer.init(), np.arange(3, 38, dtype="f4")) == 6 * 1 + 6 * 2
