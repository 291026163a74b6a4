"""`Layer.vjp` on the numba backend, against float64 central differences and torch.nn."""

import tracemalloc

import numpy as np
import pytest
from fuzz.gradients import flat
from nodes import node_of
from random_nodes import random_case

import recir
from recir import cells
from recir.runtime import sequences

pytestmark = pytest.mark.filterwarnings("ignore::recir.RecirWarning")

MIXER = {
    "in": ["xs", "gate"],
    "index": {"i": 5, "j": 5},
    "inputs": ["x[i]", "g[i]"],
    "weights": {"W[i,j]": "blk.{i}.mix", "V[j,i]": "blk.{i}.mix", "h0[i]": "blk.{i}.start"},
    "init": ["h[i] = h0[i] * h0[i - 1]"],
    "update": ["h[i] = tanh(g[i] * sum(j, W[i,j] * h[j]) + x[i])", "m[i] = 0.99 * m[i] + h[i]"],
    "readout": "y[i] = sum(j, V[j,i] * h[j]) + m[i + 1]",
}
WIDE = {
    "conv1d_causal": {"channels": 37, "kernel": 4},
    "gated_delta_rule": {"heads": 2, "key_size": 17, "value_size": 40},
    "lstm": {"input_size": 19, "hidden_size": 33},
    "mamba1": {"channels": 40, "state_size": 16},
    "rwkv7": {"heads": 2, "key_size": 32, "value_size": 18},
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def small_sizes(name):
    return {size: 2 + (n + 1) % 3 for n, size in enumerate(cells.default_sizes(name))}


def cell_case(name, tokens, sizes):
    return cells.get(name, **sizes), *cells.example_data(name, tokens=tokens, **sizes)


def mixer_case(*leading):
    weights = {"blk.0.mix": 0.3 * normal(25), "blk.0.start": normal(5, seed=1)}
    return MIXER, weights, [normal(*leading, 5, seed=seed) for seed in (2, 3)]


@pytest.fixture(scope="module")
def mixer():
    return recir.compile(MIXER).bind(mixer_case(0)[1])


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        tolerance = 2e-5 * max(1, np.abs(array).max(initial=0))
        np.testing.assert_allclose(actual[key], array, rtol=0, atol=tolerance, err_msg=str(key))


def assert_same_bits(actual, expected):
    assert {k: a.tobytes() for k, a in actual.items()} == {
        k: a.tobytes() for k, a in expected.items()
    }


def check_against_differences(node, weights, inputs, start=None):
    """Each tensor's gradient gives the slope of the loss along a random direction."""
    rng = np.random.default_rng(0)
    layer = recir.compile(node).bind(weights)
    rows, final, pullback = layer.vjp(start and layer.init(start), *inputs)
    dy = rng.normal(size=rows.shape)
    dstate = {name: rng.normal(size=array.shape) for name, array in final.to_dict().items()}
    found = flat(pullback(dy, dstate))
    exact = recir.compile(node, backend="reference", dtype="float64")
    point = flat(recir.Gradients(inputs, weights, start or {}))

    def loss(moved, offset):
        groups = {"inputs": {}, "weights": {}, "state": {}}
        for key, array in point.items():
            groups[key[0]][key[1]] = array.astype(np.float64) + (offset if key == moved else 0)
        reference = exact.bind(groups["weights"])
        state = reference.init(groups["state"])
        total = np.vdot(reference.run(state, *groups["inputs"].values()), dy)
        return total + sum(np.vdot(a, dstate[name]) for name, a in state.to_dict().items())

    for key, array in point.items():
        assert found[key].shape == array.shape
        direction = rng.normal(size=array.shape)
        slope = (loss(key, 1e-7 * direction) - loss(key, -1e-7 * direction)) / 2e-7
        tolerance = 1e-4 * max(0.1, float(np.linalg.norm(found[key])))
        assert np.vdot(found[key], direction) == pytest.approx(slope, abs=tolerance), key


@pytest.mark.parametrize("name", cells.names())
def test_every_cell(name):
    check_against_differences(*cell_case(name, 5, small_sizes(name)))


@pytest.mark.parametrize("name", WIDE)
def test_cells_that_fill_vectors_from_a_given_state(name):
    node, weights, inputs = cell_case(name, 19, WIDE[name])
    start = {s.name: 0.3 * normal(*s.shape) for s in recir.compile(node).state}
    check_against_differences(node, weights, inputs, start)


@pytest.mark.parametrize("seed", range(12))
def test_random_nodes(seed):
    check_against_differences(*random_case(seed, rounding=seed % 2 == 1, smooth=True))


@pytest.mark.parametrize("tokens", [600, 1100])
def test_long_sequences(tokens):
    check_against_differences(*mixer_case(tokens))


def test_memory_grows_slower_than_the_sequence():
    node, _, inputs = cell_case("gated_delta_rule", 16384, WIDE["gated_delta_rule"])
    layer = recir.compile(node).bind()

    def extra_bytes(tokens):
        dy = normal(tokens, layer.recurrence.out_width)
        tracemalloc.start()
        rows, _, pullback = layer.vjp(layer.init(), *(x[:tokens] for x in inputs))
        found = pullback(dy)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - rows.nbytes - sum(gradient.nbytes for gradient in found.inputs)

    extra_bytes(1024)  # compiles
    assert extra_bytes(16384) < 5 * extra_bytes(1024)


@pytest.mark.parametrize(("name", "states"), [("lstm", "hc"), ("gru", "h")])
def test_against_torch_nn(name, states):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, name.upper())(19, 33, batch_first=True)
    x, dy = torch.randn(2, 21, 19, requires_grad=True), torch.randn(2, 21, 33)
    start = {state: torch.randn(2, 33, requires_grad=True) for state in states}
    hidden = [tensor[None] for tensor in start.values()]
    module(x, hidden if name == "lstm" else hidden[0])[0].backward(dy)
    weights, state = (
        {key: tensor.grad.numpy() for key, tensor in group}
        for group in (module.named_parameters(), start.items())
    )

    layer = recir.compile(cells.get(name, input_size=19, hidden_size=33)).bind(module.state_dict())
    _, _, pullback = layer.vjp(layer.init(start, batch=2), x)
    assert_close(flat(pullback(dy)), flat(recir.Gradients([x.grad.numpy()], weights, state)))


@pytest.mark.parametrize("chunk", [1, 2, 9])
@pytest.mark.parametrize(
    "case",
    [
        mixer_case(20),
        cell_case("gated_delta_rule", 20, WIDE["gated_delta_rule"]),
        cell_case("conv1d_causal", 20, {"channels": 3, "kernel": 12}),
    ],
    ids=["init", "matrix state", "long history"],
)
def test_chunks_agree_with_one_call(case, chunk):
    node, weights, inputs = case
    layer = recir.compile(node).bind(weights)
    dy = normal(20, layer.recurrence.out_width)
    state, pullbacks = None, {}
    for start in range(0, 20, chunk):
        _, state, pullbacks[start] = layer.vjp(state, *(x[start : start + chunk] for x in inputs))
    dstate, parts = None, []
    for start, pullback in reversed(pullbacks.items()):
        parts.insert(0, pullback(dy[start : start + chunk], dstate))
        dstate = parts[0].state
    joined = recir.Gradients(
        [np.concatenate(pieces) for pieces in zip(*(part.inputs for part in parts), strict=True)],
        {name: sum(part.weights[name] for part in parts) for name in weights},
        dstate,
    )
    assert_close(flat(joined), flat(layer.vjp(None, *inputs)[2](dy)))


def test_a_square_at_a_negative_number_and_the_slopes_at_kinks():
    node = {
        "in": ["x"],
        "index": {"i": 3},
        "inputs": ["x[i]"],
        "update": ["h[i] = x[i] ^ 2"],
        "readout": "y[i] = h[i] + abs(x[i]) + 10 * relu(x[i]) + 100 * max(x[i], 2)",
    }
    _, _, pullback = recir.compile(node).bind().vjp(None, [[-3, 0, 2]])
    np.testing.assert_allclose(pullback([[1, 1, 1]]).inputs[0], [[-7, 0, 115]], rtol=1e-6)


@pytest.mark.parametrize(
    ("wrt", "keys"),
    [
        ("inputs", [("inputs", 0), ("inputs", 1)]),
        (["gate", "m"], [("inputs", 1), ("state", "m")]),
        (["W"], [("weights", "blk.0.mix")]),
        (["blk.0.start"], [("weights", "blk.0.start")]),
        ([], []),
    ],
)
def test_wrt_gives_what_is_asked_for(mixer, wrt, keys):
    inputs, dy = mixer_case(7)[2], normal(7, 5)
    everything = flat(mixer.vjp(None, *inputs)[2](dy))
    found = flat(mixer.vjp(None, *inputs, wrt=wrt)[2](dy))
    assert_close(found, {key: everything[key] for key in keys})


def test_a_batch_with_lengths_is_its_streams_one_by_one(mixer):
    inputs, dy, lengths = mixer_case(4, 40)[2], normal(4, 40, 5), [40, 0, 17, 3]
    for stream, length in enumerate(lengths):
        for array in (*inputs, dy):
            array[stream, length:] = np.nan
    dstate = normal(4, 5)
    found = mixer.vjp(None, *inputs, lengths=lengths)[2](dy, {"h": dstate})
    alone = [
        mixer.vjp(None, *(x[n, :length] for x in inputs))[2](dy[n, :length], {"h": dstate[n]})
        for n, length in enumerate(lengths)
    ]
    stacked = recir.Gradients(
        [
            np.stack([np.pad(x, ((0, 40 - len(x)), (0, 0))) for x in streams])
            for streams in zip(*(one.inputs for one in alone), strict=True)
        ],
        {name: sum(one.weights[name] for one in alone) for name in mixer.weights},
        {name: np.stack([one.state[name] for one in alone]) for name in "hm"},
    )
    assert_close(flat(found), flat(stacked))


@pytest.mark.parametrize("streams", [1, 5])
def test_the_bits_do_not_depend_on_threads(streams, monkeypatch):
    monkeypatch.setattr(sequences, "_WORTH_A_THREAD", 1)
    weights, inputs = cells.example_data("mamba1", tokens=40, batch=streams, **WIDE["mamba1"])
    layer = recir.compile(cells.mamba1(**WIDE["mamba1"])).bind(weights)
    dy, lengths = normal(streams, 40, 40), [40, 9, 33, 0, 17][:streams]
    first, *others = (
        flat(layer.vjp(None, *inputs, lengths=lengths, threads=threads)[2](dy))
        for threads in (1, 2, 3, 8)
    )
    for other in others:
        assert_same_bits(other, first)


def test_no_tokens_pass_the_gradient_of_the_state_through(mixer):
    rows, _, pullback = mixer.vjp(mixer.init(), *mixer_case(0)[2])
    found = pullback(rows, {"h": normal(5)})
    assert [x.shape for x in (rows, *found.inputs)] == [(0, 5)] * 3
    assert_close(found.state, {"h": normal(5), "m": np.zeros(5)})
    assert_close(found.weights, {"blk.0.mix": np.zeros(25), "blk.0.start": np.zeros(5)})


def test_the_forward_half_is_run_and_leaves_the_state_alone(mixer):
    inputs, state = mixer_case(40)[2], mixer.init({"m": normal(5)})
    before = state.to_dict()
    rows, final, pullback = mixer.vjp(state, *inputs)
    pullback(rows)
    assert_same_bits(state.to_dict(), before)
    assert rows.tobytes() == mixer.run(state, *inputs).tobytes()
    assert_same_bits(final.to_dict(), state.to_dict())


@pytest.mark.parametrize("tokens", [40, 600])
def test_a_pullback_can_be_called_again_whatever_happens_to_the_states(mixer, tokens):
    inputs, dy, state = mixer_case(tokens)[2], normal(tokens, 5), mixer.init()
    _, final, pullback = mixer.vjp(state, *inputs)
    first = flat(pullback(dy))
    kept = {key: array.copy() for key, array in first.items()}
    mixer.run(state, *inputs)
    mixer.reset(final)
    pullback(-3 * dy, {"m": normal(5)})
    assert_same_bits(first, kept)
    assert_same_bits(flat(pullback(dy)), kept)


def test_misuse_is_named(mixer):
    inputs = mixer_case(3)[2]
    with pytest.raises(recir.UsageError, match="did you mean 'weights'"):
        mixer.vjp(None, *inputs, wrt=["weight"])
    rows, _, pullback = mixer.vjp(None, *inputs)
    with pytest.raises(recir.UsageError, match=r"dy must have the shape \[3, 5\]"):
        pullback(rows[:2])
    with pytest.raises(recir.UsageError, match="'z' is not a state tensor"):
        pullback(rows, {"z": normal(5)})


def test_the_gradient_passes_through_the_init_of_a_state_without_indices():
    sections = {"weights": {"w[i]": "w"}, "init": ["s[] = w[0] * w[1]"]}
    node = node_of({"i": 2}, ["x[i]"], ["s[] = s[] + x[0]"], "y[i] = s[]", **sections)
    node["dialect"] = "recir-1"
    rows, _, pullback = recir.compile(node).bind({"w": [2, 3]}).vjp(None, np.ones((1, 2), "f4"))
    assert pullback(np.ones_like(rows)).weights["w"].tolist() == [6, 4]


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("keyword", ["plain", "reset", "mask", "offsets"])
def test_a_pullback_refuses_inputs_that_have_changed(backend, keyword):
    node = {
        "in": ["x"],
        "index": {"c": 1},
        "inputs": ["x[c]"],
        "update": ["n[c] = n[c] + 1"],
        "readout": "y[c] = x[c] * x[c]",
    }
    x, flags = np.arange(1, 7, dtype=np.float32), np.arange(6) != 2
    expected = 2 * x * (flags if keyword == "mask" else 1)
    given = {"plain": {}, "offsets": {"offsets": [0, 2, 6]}}.get(keyword, {keyword: flags})
    rows, _, pullback = recir.compile(node, backend).bind().vjp(None, x, **given)
    x[:2], flags[:] = (2, 1), ~flags
    with pytest.raises(recir.UsageError, match="input 'x' has changed"):
        pullback(np.ones_like(rows))
    x[:2] = 1, 2
    assert pullback(np.ones_like(rows)).inputs[0].ravel().tolist() == expected.tolist()
