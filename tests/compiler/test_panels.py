"""Large products give the reference's bits, however their weights are cut into panels."""

import numpy as np
import pytest
from agreement import by_run, by_step, same_bits, same_results
from fuzz.data import draw, stored
from nodes import node_of, product_node

import recir
from recir.api.internal import core_of
from recir.codegen.numba.target import host
from recir.compiler import pipeline
from recir.compiler.choices import Choices
from recir.compiler.kernel import code
from recir.compiler.kernel.lowering import lower
from recir.compiler.machine import Machine
from recir.compiler.planner import Planner
from recir.compiler.schedule.transformations import narrowed
from recir.frontends import language

HALVED = recir.Schedule(registers=8, vector_width=8)  # too wide for a tile on any CPU


def check(node, kind, folder):
    rng, rec = np.random.default_rng(0), recir.compile(node, schedule=HALVED)
    given, values = stored({"W": draw(rng, rec.weights[0].shape)}, kind, folder)
    layer, xs = rec.bind(given), draw(rng, (3, 20, node["index"]["j"]))
    reference = recir.compile(node, "reference").bind(values)
    same_bits(layer.weights["W"], values["W"].reshape(layer.weights["W"].shape))
    same_results(by_step(layer, [xs[0]]), by_run(reference, [xs[0]]))
    same_results(by_run(layer, [xs[0]]), by_run(reference, [xs[0]]))
    same_results(by_run(layer, [xs], 3), by_run(reference, [xs], 3))
    return core_of(rec).engine.kernels.planner.step


@pytest.mark.parametrize(
    ("rows", "kind"), [(257, "F32"), (289, "Q8_0"), (321, "F16"), (383, "BF16"), (384, "Q8_0")]
)
def test_half_panels_with_any_rest(rows, kind, tmp_path):
    columns = 64 * -(-host().caches[0] // 2**16)  # so that the matrix overflows the first cache
    step = check(product_node(rows, columns) | {"_quiet": ["W"]}, kind, tmp_path)
    assert 2 * step.layouts["W@0"].block == step.choices.blocks(rows).width


def test_a_gradient_transposes_across_half_panels():
    """It reads too little of the weight for a second packing."""
    update = ["s[i] = s[i] / 2 + sum(j, W[5,i,j] * x[j])"]
    node = product_node(200, 40) | {"update": update, "weights": {"W[n,i,j]": "W"}}
    node["index"]["n"], rng = 70, np.random.default_rng(0)
    weights, xs, ys = {"W": draw(rng, (70, 200, 40))}, draw(rng, (1, 40)), draw(rng, (1, 200))
    layer = recir.compile(node, schedule=HALVED).bind(weights)
    *_, pullback = layer.vjp(None, xs)
    (actual,) = pullback(ys).inputs
    np.testing.assert_allclose(actual, ys @ weights["W"][5], atol=1e-4)


@pytest.mark.parametrize("size", [31, 32])
def test_narrowed_vectors_keep_the_direction_of_a_shift_in_place(size, monkeypatch):
    def narrowing(program, nests, choices):
        return tuple(narrowed(nest, 8) if nest.reverse else nest for nest in nests)

    monkeypatch.setattr(pipeline, "unroll_and_jam", narrowing)
    node = node_of({"k": size}, ["x[k]"], ["s[k] = s[k - 8] / 2 + x[k]"], "y[k] = s[k]")
    xs = draw(np.random.default_rng(0), (3, size))
    rec = recir.compile(node, schedule=recir.Schedule(registers=8), cache=False)
    assert any(nest.width < nest.step for nest in core_of(rec).engine.kernels.planner.step.nests)
    same_results(
        by_step(rec.bind({}), [xs]), by_run(recir.compile(node, "reference").bind({}), [xs])
    )


STACK = node_of(
    {"e": 5, "f": 128, "c": 96},
    ["x[c]", "n[]"],
    ["s[f] = sum(c, W[at(n[]),f,c] * x[c])"],
    "y[f] = s[f]",
    weights={"W[e,f,c]": "W"},
    dialect="recir-1",
)


@pytest.mark.parametrize("stored", ["F32", "F16", "Q8_0"])
@pytest.mark.parametrize("machine", [Machine(), Machine(vector_width=8, register_file=16)])
def test_a_matrix_from_a_stack_is_read_by_whole_loads_with_no_test_in_the_loop(stored, machine):
    planner = Planner(language.build(STACK), Choices(machine))
    planner = planner.storing({} if stored == "F32" else {"W": stored})
    for plan in (planner.step, planner.run):
        body = lower(plan).function.body
        assert not {"gather", "load_part"} & {each.op for each in code.instructions(body)}
        (branch,) = (item for item in code.walk(body) if isinstance(item, code.If))
        ops = {each.op for each in code.instructions(branch.body)}
        assert {"load", "accumulate"} <= ops and "select" not in ops


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_pick_outside_the_stack_is_a_matrix_of_zeros(dtype):
    rng = np.random.default_rng(0)
    weights = {"W": rng.standard_normal((5, 128, 96)).astype(dtype)}
    picks = np.array([0, 4, 5, -1, 2.5, np.nan, 1e30, -np.inf, 7], np.float32)[:, None]
    inputs = [draw(rng, (len(picks), 96)), picks]
    inputs[0][-1, 3] = np.inf
    expected = by_run(recir.compile(STACK, "reference").bind(weights), inputs)
    layer = recir.compile(STACK, schedule=HALVED).bind(weights)
    same_results(by_step(layer, inputs), expected)
    same_results(by_run(layer, inputs), expected)
