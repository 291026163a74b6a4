import tracemalloc

import numpy as np
import pytest
from random_nodes import random_case
from scalar_model import ScalarModel
from spec_data import assert_matches, cases

from recir import fpmode, reference
from recir.frontends import language
from recir.reference import blocks


def array(tensor):
    return np.frombuffer(bytes.fromhex(tensor["f32"]), ">f4").astype("f4").reshape(tensor["shape"])


def case_data(case):
    node = language.build(case["node"])
    weights = {w.name: array(case["weights"][w.tensor.format(i=0)]) for w in node.weights}
    return node, weights, [array(case["inputs"][x.value]) for x in node.inputs]


def bound(raw, weights):
    node = language.build(raw)
    return node, {weight.name: weights[weight.tensor] for weight in node.weights}


def from_start(node, weights, inputs, dtype=np.float32):
    return reference.run(node, weights, reference.init(node, weights, dtype), inputs, dtype)


def check_op_case(case):
    node, weights, inputs = case_data(case)
    rows, state = from_start(node, weights, inputs)
    tol = case["tol"] if case["class"] == "ROUNDING" else None
    assert_matches(rows, array(case["expect"][node.out]), tol)
    for name, tensor in case.get("expect_state", {}).get(node.slot, {}).items():
        assert_matches(state[name], array(tensor), tol)


@pytest.fixture(params=[None, 5], ids=["whole", "tiny_blocks"])
def block_size(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(blocks, "_room", lambda body: (request.param,) * 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", cases("cells.json", "edges.json", "language.json"))
def test_op_cases(case):
    check_op_case(case)


@pytest.mark.parametrize("case", cases("edges.json", "language.json"))
def test_class_of_each_case(case):
    assert (language.build(case["node"]).rounding_cause is None) == (case["class"] == "EXACT")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", cases("gradients.json"))
def test_gradient_cases(case, block_size):
    node, weights, inputs = case_data(case)
    by_input, by_weight, _ = reference.vjp(node, weights, None, inputs, array(case["out_grad"]))
    named = [(x.value, grad) for x, grad in zip(node.inputs, by_input, strict=True)]
    named += [(w.tensor, by_weight[w.name]) for w in node.weights]
    for name, tensor in case["expect"].items():
        total = sum(grad.reshape(tensor["shape"]) for owner, grad in named if owner == name)
        assert total.dtype == np.float32
        assert_matches(total, array(tensor), case["tol"])


def small_cases(count, most, **options):
    """Random cases that the scalar model runs quickly."""
    for seed in range(10_000):
        raw, weights, inputs = random_case(seed, rounding=seed % 3 == 0, **options)
        if np.prod(list(raw["index"].values())) <= most:
            yield raw, weights, [rows[:3] for rows in inputs]
            if not (count := count - 1):
                return


def test_random_nodes_match_the_scalar_model(block_size):
    for raw, weights, inputs in small_cases(80, 150):
        node, local = bound(raw, weights)
        rows, state = from_start(node, local, inputs)
        expected, final = ScalarModel(raw).run(weights, dict(zip(raw["in"], inputs, strict=True)))
        tol = 1e-5 if node.rounding_cause else None
        assert_matches(rows, expected, tol)
        for name, values in final.items():
            assert_matches(state[name], values, tol)


def test_float64_mode_matches_the_scalar_model():
    for raw, weights, inputs in small_cases(20, 60, smooth=True):
        rows, _ = from_start(*bound(raw, weights), inputs, np.float64)
        by_value = dict(zip(raw["in"], inputs, strict=True))
        assert rows.dtype == np.float64
        assert_matches(rows, ScalarModel(raw, np.float64).run(weights, by_value)[0], 1e-12)


@pytest.mark.parametrize("seed", range(60))
def test_vjp_matches_a_central_difference_along_a_random_direction(seed):
    raw, weights, inputs = random_case(seed, rounding=True, smooth=True)
    node, weights = bound(raw, weights)
    rng = np.random.default_rng(seed)
    state, dstate = ({s.name: rng.normal(size=s.shape) for s in node.states} for _ in range(2))
    dy = rng.normal(size=(len(inputs[0]), node.readout.target.numel))
    by_input, by_weight, by_state = reference.vjp(node, weights, state, inputs, dy, dstate, "f8")
    point = dict(enumerate(inputs)) | weights | state
    grads = dict(enumerate(by_input)) | by_weight | by_state
    direction = {key: rng.normal(size=grad.shape) for key, grad in grads.items()}

    def loss(distance):
        moved = {key: point[key] + distance * direction[key] for key in point}
        rows, final = reference.run(
            node, moved, moved, [moved[k] for k in range(len(inputs))], "f8"
        )
        return np.sum(rows * dy) + sum(np.sum(final[name] * dstate[name]) for name in final)

    slope = sum(np.sum(grads[key] * direction[key]) for key in grads)
    assert slope == pytest.approx((loss(1e-7) - loss(-1e-7)) / 2e-7, rel=1e-5, abs=1e-5)


def simple(update, **sizes):
    raw = {"in": ["x"], "index": sizes, "inputs": ["x[i]"], "update": [update]}
    return language.build(raw | {"let": ["t[i] = x[i] * 2"], "readout": "y[i] = s[i] + 1"})


def test_step_names_every_computed_tensor():
    values = reference.step(simple("s[i] = s[i] + t[i]", i=2), {}, {"s": [1, 2]}, [[10, 20]])
    assert {name: list(row) for name, row in values.items()} == {
        "t": [20, 40],
        "s": [21, 42],
        "y": [22, 43],
    }


def test_no_tokens():
    node, state, nothing = simple("s[i] = x[i]", i=2), {"s": np.ones(2, "f4")}, np.zeros((0, 2))
    rows, final = reference.run(node, {}, state, [nothing])
    assert rows.shape == (0, 2) and list(final["s"]) == [1, 1] and final["s"] is not state["s"]
    by_input, _, by_state = reference.vjp(node, {}, state, [nothing], nothing, {"s": [3, 4]})
    assert by_input[0].shape == (0, 2) and list(by_state["s"]) == [3, 4]


def test_an_unselected_infinite_branch_has_no_gradient():
    node = simple("s[i] = where(x[i], log(x[i]), x[i])", i=2)
    assert reference.vjp(node, {}, None, [[[0, 4]]], [[1, 1]])[0][0].tolist() == [[1, 0.25]]


def test_large_nested_sums_need_little_memory():
    node = simple("s[i] = sum(j, sum(k, x[i] + (j - j) * k))", i=8, j=1024, k=1024)
    tracemalloc.start()
    try:
        values = reference.step(node, {}, {"s": np.zeros(8)}, [np.arange(8)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert list(values["s"]) == [k * 2**20 for k in range(8)]
    assert peak < 4 << 20


def test_flush_to_zero_left_on_changes_nothing_and_is_given_back():
    torch = pytest.importorskip("torch")
    wanted = ("subnormals", "literals_round_once")
    chosen = [param.values[0] for param in cases("edges.json") if param.id in wanted]
    assert fpmode.is_ieee()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no flush-to-zero")
    try:
        for case in chosen:
            check_op_case(case)
        assert not fpmode.is_ieee()
    finally:
        torch.set_flush_denormal(False)
