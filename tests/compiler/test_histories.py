"""States that shift are held in rings, whatever their spelling, and still look as declared."""

import numpy as np
import pytest
from nodes import node_of

import recir
from recir.compiler.choices import Choices
from recir.compiler.planner import Planner
from recir.frontends import language

INDEX = {"k": 40, "c": 5, "o": 1, "w": 42, "two": 2}
SPELLINGS = {
    "newest first": {"update": ["p[k,c] = where(k, p[k - 1,c], x[c])"]},
    "oldest first": {"update": ["p[k,c] = where(k - 38, x[c], p[k + 1,c])"]},
    "through a let": {
        "let": ["u[k,c] = where(k, p[k - 1,c], x[c])"],
        "update": ["p[k,c] = u[k,c]"],
    },
    "through a longer let": {
        "let": ["u[w,c] = where(w - 39, x[c], p[w,c])"],
        "update": ["p[k,c] = u[k + 1,c]"],
    },
    "by three places": {"update": ["p[k,c] = where(k - 2, p[k - 3,c], x[k] * x[c])"]},
    "with feedback": {"update": ["p[k,c] = where(k, p[k - 1,c], x[c] + 0.5 * p[39,c])"]},
    "with quick feedback": {"update": ["p[k,c] = where(k, p[k - 1,c], x[c] - 0.5 * p[1,c])"]},
    "a few taps, oldest first": {
        "update": ["p[k,c] = where(k - 38, x[c], p[k + 1,c])"],
        "readout": "y[c] = p[0,c] + sum(two, p[two + 20,c])",
    },
    "two in one tensor": {
        "update": ["p[k,c] = where(k, where(abs(k - 20), p[k - 1,c], -x[c]), x[c])"],
        "readout": "y[c] = p[19,c] + p[39,c]",
    },
}


def history(update, readout="y[c] = sum(k, p[k,c] * k)", **sections):
    return node_of(INDEX, ["x[c]"], update, readout, **sections)


def planner_of(node):
    return Planner(language.build(node), Choices())


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_token_writes_only_the_rows_that_come_in(name):
    program = planner_of(history(**SPELLINGS[name])).step.program
    assert all(program.buffers[state].ring for state in program.updates)
    assert all(s.points <= 15 for s in program.statements if s.over is None)


@pytest.mark.parametrize("name", SPELLINGS)
def test_rows_and_states_are_the_references_while_the_origin_wraps(name):
    xs = np.random.default_rng(0).standard_normal((700, 5), np.float32)
    found = []
    for backend in ("reference", "numba"):
        layer = recir.compile(history(**SPELLINGS[name]), backend=backend).bind()
        state = layer.init({"p": xs[:40]})
        rows = [layer.run(state, xs[:301]), [layer.step(state, x) for x in xs[301:350]]]
        state = state.copy()
        rows.append(layer.run(state, xs[350:]))
        found.append((np.concatenate(rows).tobytes(), state.to_dict()["p"].tobytes()))
    assert found[0] == found[1]


@pytest.mark.parametrize(("tap", "lanes"), [(39, True), (1, False)])
def test_tokens_are_lanes_unless_the_feedback_is_quick(tap, lanes):
    update = [f"p[k] = where(k, p[k - 1], x[0] + 0.5 * p[{tap}])"]
    plan = planner_of(node_of(INDEX, ["x[o]"], update, "y[o] = p[39]")).run
    assert (plan.program.writers["p.new"].lane == plan.tokens) == lanes
    assert not lanes or plan.tokens.size <= 40


def test_wide_rows_are_kept_once_if_only_a_few_are_read():
    rings = [planner_of(history(**SPELLINGS[name])).states.parts[0].ring for name in SPELLINGS]
    assert [ring.doubled for ring in rings] == [True] * 7 + [False] * 2


def test_a_shift_that_scales_is_no_history():
    program = planner_of(history(["p[k,c] = where(k, 0.5 * p[k - 1,c], x[c])"])).step.program
    assert not any(buffer.ring for buffer in program.buffers.values())
