import pickle

import numpy as np
import pytest
from dialect_forms import FORMS, data_for, dialect_node
from nodes import DECAY, DECAY_WEIGHTS, assert_prints_back, node_of
from spec_data import assert_matches

import recir
from recir.api.internal import core_of, stored_weights
from recir.formats.stored import as_stored

BACKENDS = ["reference", "numba"]


def bound(node, backend="reference", **options):
    rec = recir.compile(node, backend, **options)
    return rec.bind(data_for(rec)[0])


def one_after_another(layers, xs):
    for layer in layers:
        widths = {each.value: each.numel for each in layer.recurrence.inputs}
        values = dict(zip(widths, np.split(xs, np.cumsum(list(widths.values())), -1), strict=False))
        xs = layer.run(layer.init(), *(values[each.value] for each in layer.recurrence.inputs))
    return xs


# Its names are reserved in the dialect, look like a number's exponent, or are a chain's own.
AWKWARD = node_of(
    {"size": 10, "e5": 1},
    ["sin[size]"],
    ["inf[size] = l0_y[size] + inf[size - 1]", "at[e5] = at[0] + 1e-1"],
    "e[size] = inf[size] * 1.e-1 + sin[size + 99999999999999999999999] + 1e5 / 2E5",
    let=["l0_y[size] = sin[size] * at[0]"],
    init=["at[e5] = 2"],
)
MIXER = dialect_node(
    {"i": 15, "j": 13}, "x[j]", "y[i] = sum(j, W[i,j] * x[j])", ["W[i,j]"], names={"y": "mixed"}
)
TWO_VALUES = node_of(
    {"a": 2, "b": 3, "c": 7}, ["p[a,b]", "q[c]"], ["s[c] = s[c] + q[c]"], "y[c] = s[c] * p[1,2]"
)
SAME_VALUE_TWICE = node_of(
    {"a": 2, "b": 5, "c": 10}, ["p[a,b]", "q[c]"], ["s[c] = q[c]"], "y[a,b] = p[a,b] * s[b]"
) | {"in": ["x", "x"]}
SEVERAL = FORMS["several_outputs"].node
WIDER = SEVERAL | {"readout": [*SEVERAL["readout"], "d[c] = -0 * abs(x[0,c])"]}
CHAINS = {
    "one": [FORMS["both_ways"].node],
    "parts_to_one_input": [SEVERAL, AWKWARD, AWKWARD, SAME_VALUE_TWICE],
    "reshaped_into_inner_recurrences": [WIDER, MIXER, FORMS["both_ways"].node],
    "parts_to_two_inputs": [WIDER, TWO_VALUES, FORMS["tiles_and_repeats"].node],
    "signs_of_zero": [WIDER, dialect_node({"i": 13}, "x[i]", "y[i] = x[i]")],
    "a_repeated_index": [
        FORMS["padded_pooling"].node,
        dialect_node({"c": 3, "d": 3}, "x[c,c]", "y[c,d] = x[d,c]"),
    ],
    "scalars": [FORMS["scalars"].node, FORMS["modulated_delay"].node, FORMS["scalars"].node],
    "ending_in_parts": [FORMS["gather_by_argmax"].node, SEVERAL],
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_gives_the_bits_of_its_layers_in_turn(name, backend):
    layers = [bound(node) for node in CHAINS[name]]
    xs = data_for(layers[0].recurrence, tokens=6)[1]
    whole = recir.chain(bound(node, backend) for node in CHAINS[name])
    tol = None if backend == "reference" or whole.recurrence.exact else 1e-5
    assert_matches(whole.run(whole.init(), xs), one_after_another(layers, xs), tol)
    assert whole.recurrence.outputs == layers[-1].recurrence.outputs
    assert_prints_back(core_of(whole).node)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_chain_of_cells_is_an_ordinary_layer(backend, tmp_path):
    cells = (recir.cells.get(cell, input_size=5, hidden_size=5) for cell in ("lstm", "gru"))
    layers = [bound(cell, backend) for cell in cells]
    xs = data_for(layers[0].recurrence, tokens=6)[1]
    expected = one_after_another([*layers, layers[0]], xs)
    whole = recir.chain([recir.chain(layers), layers[0]])
    state = whole.init()
    assert_matches(whole.run(state, xs[:3]), expected[:3])
    whole.save(tmp_path / "chain.safetensors", state)
    for layer, resumed in (
        recir.load_checkpoint(tmp_path / "chain.safetensors", backend=backend),
        pickle.loads(pickle.dumps((whole, state))),
    ):
        assert_matches(np.stack([layer.step(resumed, x) for x in xs[3:]]), expected[3:])


def test_gradients_pass_through_a_chain():
    first, second = bound(WIDER), bound(MIXER)
    xs = data_for(first.recurrence)[1]
    middle, _, pull_first = first.vjp(None, xs)
    rows, _, pull_second = second.vjp(None, middle)
    expected = pull_second(rows)
    found = recir.chain([first, second]).vjp(None, xs)[2](rows)
    assert_matches(found.weights["1.W"], expected.weights["W"], 1e-6)
    assert_matches(found.inputs[0], pull_first(expected.inputs[0]).inputs[0], 1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_keep_their_names_application_and_stored_type(backend):
    narrow = {"blk.3.decay": np.float16([0.5, 1, 2]), "start": DECAY_WEIGHTS["start"]}
    first = recir.compile(DECAY, backend).bind(narrow, application=3)
    square = bound(FORMS["gather_by_argmax"].node, backend)
    whole = recir.chain([first, square, square])
    assert list(whole.weights) == ["0.blk.3.decay", "0.start", "1.W"]
    ours, theirs = stored_weights(whole)["0.blk.3.decay"], stored_weights(first)["blk.3.decay"]
    assert as_stored(ours, "").type == as_stored(theirs, "").type
    assert [each.value for each in whole.recurrence.inputs] == DECAY["in"]
    assert whole.init().to_dict()["l0_s"].tolist() == [[4, 4, 4], [4, 4, 4]]


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda layer: [], "at least one"),
        (lambda layer: layer, "a list of layers, not Layer"),
        (lambda layer: [layer, layer.recurrence], "item 1 is a Recurrence, not a Layer; `bind`"),
        (
            lambda layer: [layer, layer],
            'layer 0 gives rows of width 15, but layer 1 takes 13 for "xs"',
        ),
        (lambda layer: [layer, bound(TWO_VALUES)], 'takes 6 for "v0" \\+ 7 for "v1"'),
        (lambda layer: [layer, bound(MIXER, dtype="float64")], "layer 1 has 'float64'"),
    ],
)
def test_refusals(make, text):
    with pytest.raises(recir.UsageError, match=text):
        recir.chain(make(bound(MIXER)))


@pytest.mark.parametrize("cell, tensor", [("ema", "alpha"), ("kalman", "R")])
def test_other_weights_have_to_meet_the_preconditions_of_the_layers(cell, tensor):
    weights, _ = recir.cells.example_data(cell)
    layer = recir.compile(recir.cells.get(cell), "reference").bind(weights)
    both = recir.chain([recir.chain([layer])])
    weights = dict(both.weights)
    both.recurrence.bind(weights)
    name = f"0.0.{tensor}"
    with pytest.raises(recir.UsageError, match=f"the tensor '{name}'"):
        both.recurrence.bind(weights | {name: -weights[name]})
    if cell == "kalman":  # a precondition that reads other weights beside its own
        silent = {key: np.zeros_like(weights[key]) for key in ("0.0.H", name)}
        with pytest.raises(recir.UsageError, match="invert"):
            both.recurrence.bind(weights | silent)
