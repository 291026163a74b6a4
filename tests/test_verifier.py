"""A fault is planted in one pass, and the verifier names that pass."""

from dataclasses import replace

import pytest
from nodes import node_of

import recir
from recir import frontend
from recir.engine.listings import STAGE_NAMES
from recir.passes import pipeline
from recir.passes.choices import Choices
from recir.passes.planner import Planner
from recir.passes.verify import PassError

NODE = node_of(
    {"i": 100},
    ["x[i]"],
    ["s[i] = s[i - 1] * b[i - 1] + a[i + 1]"],
    "y[i] = s[i + 1]",
    let=["a[i] = exp(x[i])", "b[i] = a[i - 1] * 2"],
)


def forwards(plan):
    return replace(plan, nests=tuple(replace(nest, reverse=False) for nest in plan.nests))


def overlapping(plan):
    return replace(plan, scratch=dict.fromkeys(plan.scratch, min(plan.scratch.values())))


def last_nest_first(plan):
    return replace(plan, nests=plan.nests[::-1])


def fused_anyway(plan):
    first, second, *rest = plan.nests
    return replace(plan, nests=(replace(first, body=first.body + second.body), *rest))


def without_a_let(plan):
    return replace(plan, program=plan.program.changed(plan.program.statements[1:]))


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("unroll", forwards, "the loop over i must run backwards for s'"),
        ("scratch", overlapping, "a and b overlap in the scratch"),
        ("jam", last_nest_first, "b runs before a"),
        ("fusion", fused_anyway, "a and b may not share a loop over i"),
        ("dead", without_a_let, "b reads a before it is written"),
    ],
)
def test_a_planted_fault_is_named_with_its_pass(monkeypatch, name, fault, message):
    assert Planner(frontend.build(NODE), Choices()).step.nests
    for group in ("STATEMENT_PASSES", "LOOP_PASSES"):
        spoiled = [
            each._replace(run=lambda plan, run=each.run: fault(run(plan)))
            if each.name == name
            else each
            for each in getattr(pipeline, group)
        ]
        monkeypatch.setattr(f"recir.passes.planner.{group}", spoiled)
    with pytest.raises(PassError, match=f"after the pass '{name}': {message}"):
        assert Planner(frontend.build(NODE), Choices()).step


def test_there_is_a_dump_after_each_pass():
    rec = recir.compile(NODE)
    dumps = {name: rec.source("run", after=name) for name in STAGE_NAMES}
    assert all("exp" in text for text in dumps.values())
    assert "lanes i" in dumps["lanes"] and "lanes i" not in dumps["hoist"]
    assert "for i, in vectors" in dumps["fusion"] and "in the scratch" in dumps["scratch"]
    with pytest.raises(recir.UsageError, match="there are: lower, merge"):
        rec.source("run", after="nothing")
