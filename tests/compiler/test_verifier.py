"""A fault is planted in one pass, and the verifier names that pass."""

from dataclasses import replace

import numpy as np
import pytest
from nodes import node_of

import recir
from recir.compiler import pipeline
from recir.compiler.choices import Choices
from recir.compiler.plan import Extent, Order, Range, map_loops, walk
from recir.compiler.planner import Planner
from recir.compiler.state import partition
from recir.compiler.verify import verify
from recir.errors import CompilerError
from recir.frontends import language
from recir.runtime.dumps import STAGE_NAMES

NODE = node_of(
    {"i": 100},
    ["x[i]"],
    ["s[i] = s[i - 1] * b[i - 1] + a[i + 1]"],
    "y[i] = s[i + 1]",
    let=["a[i] = exp(x[i])", "b[i] = a[i - 1] * 2"],
)


def forwards(plan):
    return replace(plan, nests=tuple(replace(nest, order=Order.FORWARD) for nest in plan.nests))


def overlapping(plan):
    return replace(plan, scratch=dict.fromkeys(plan.scratch, min(plan.scratch.values())))


def last_nest_first(plan):
    return replace(plan, nests=plan.nests[::-1])


def fused_anyway(plan):
    first, second, *rest = plan.nests
    return replace(plan, nests=(replace(first, body=first.body + second.body), *rest))


def without_a_let(plan):
    return replace(plan, program=plan.program.changed(plan.program.statements[1:]))


def with_layout(name, **fields):
    def fault(plan):
        return replace(plan, layouts=plan.layouts | {name: replace(plan.layouts[name], **fields)})

    return fault


def writing_past_the_end(plan):
    shorter = replace(plan.program.buffers["a"], shape=(99,))
    return replace(plan, program=plan.program.changed(plan.program.statements, [shorter]))


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("unroll", forwards, "the loop over i must run backwards for s'"),
        ("scratch", overlapping, "a and b overlap in the scratch"),
        ("jam", last_nest_first, "b runs before a"),
        ("fusion", fused_anyway, "a and b may not share a loop over i"),
        ("dead", without_a_let, "b reads a before it is written"),
        ("dead", writing_past_the_end, r"a\[i\] is written out of bounds"),
        ("arrange", with_layout("a", size=99), "a reaches past the end of its memory"),
        ("arrange", with_layout("a", blocked=0, block=32), "dimension 0 of a is contracted"),
        ("arrange", with_layout("a", blocked=0, block=32, block_stride=16), "two elements of a"),
    ],
)
def test_a_planted_fault_is_named_with_its_pass(monkeypatch, name, fault, message):
    assert Planner(language.build(NODE), Choices()).step.nests
    for group in ("STATEMENT_PASSES", "LOOP_PASSES"):
        spoiled = [
            each._replace(run=lambda plan, run=each.run: fault(run(plan)))
            if each.name == name
            else each
            for each in getattr(pipeline, group)
        ]
        monkeypatch.setattr(f"recir.compiler.planner.{group}", spoiled)
    with pytest.raises(CompilerError, match=f"after the pass '{name}': {message}"):
        assert Planner(language.build(NODE), Choices()).step


@pytest.mark.parametrize(
    ("axis", "ranges"),
    [
        ("i", [Range(0, 64, 64)]),
        ("i", [Range(0, 64, 64), Range(48, 100, 64)]),
        ("i", [Range(0, 100, 64)]),
        ("i", [Range(0, 60, 64), Range(60, 100, 48)]),
        ("i", [Range(0, 100, 50, (Range(0, 48, 16),))]),
        ("i", [Range(0, Extent(), 4)]),
        ("#t", [Range(0, 32)]),
        ("#t", [Range(0, Extent(4))]),
        ("#t", [Range(0, Extent(3)), Range(Extent(3), Extent(2)), Range(Extent(2), Extent())]),
    ],
)
def test_ranges_that_miss_or_repeat_a_value_are_found(axis, ranges):
    def change(loop, _):
        return replace(loop, ranges=tuple(ranges)) if loop.along.name == axis else loop

    plan = Planner(language.build(NODE), Choices()).run
    with pytest.raises(CompilerError, match=f"the loop over {axis} do not take each value once"):
        verify(replace(plan, nests=map_loops(plan.nests, change)), "peel")


def test_a_ring_has_room_before_it_for_the_widest_vector_of_tokens():
    update = ["h[k] = where(k, h[k - 1], sum(j, x[j] * x[j]))"]
    node = node_of({"k": 50, "j": 3, "i": 1}, ["x[j]"], update, "y[i] = sum(k, h[k])")
    plan = Planner(language.build(node), Choices(registers=8, time_block=256)).run
    assert max(loop.width for _, path in walk(plan.nests) for loop in path) > 128
    with pytest.raises(CompilerError, match="may start before the ring of h"):
        verify(with_layout("h", lead=64)(plan), "arrange")


def test_a_short_ring_is_found_and_a_plainer_plan_stands_in(monkeypatch):
    def short(*args, real=partition.ring_for):
        return replace(ring := real(*args), capacity=ring.length + 2)

    monkeypatch.setattr(partition, "ring_for", short)
    delay = node_of(
        {"k": 50, "i": 1}, ["x[i]"], ["h[k] = where(k, h[k - 1], x[0])"], "y[i] = h[49]"
    )
    layer, x = recir.compile(delay, cache=False).bind(), np.arange(1, 201.0)[:, None]
    with pytest.warns(recir.RecirWarning, match="the ring of h is too short"):
        assert layer.run(layer.init(), x).ravel().tolist() == [0] * 49 + [*range(1, 152)]


def test_there_is_a_dump_after_each_pass():
    rec = recir.compile(NODE)
    dumps = {name: rec.source("run", after=name) for name in STAGE_NAMES}
    assert all("exp" in text for text in dumps.values())
    assert "lanes i" in dumps["lanes"] and "lanes i" not in dumps["hoist"]
    assert "for token in 0:n:" in dumps["fusion"] and "in the scratch" in dumps["scratch"]
    with pytest.raises(recir.UsageError, match="there are: lower, "):
        rec.source("run", after="nothing")
