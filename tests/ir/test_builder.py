"""Nodes that are built, composed and printed."""

import json
import math
import pickle
import random

import numpy as np
import pytest
from dialect_forms import FORMS, dialect_node
from fuzz.families import FAMILIES
from nodes import assert_prints_back

import recir
from recir import ir
from recir.frontends import language
from recir.frontends.language.vocabulary import EXTENDED
from recir.ir.composition import Member, Span, compose
from recir.ir.functions import literal, tanh


@pytest.mark.parametrize("family", FAMILIES)
def test_a_printed_node_of_the_fuzzer_parses_back(family):
    for seed in range(12):
        raw = FAMILIES[family](random.Random(seed), rounding=True, special=seed % 2).build()
        assert_prints_back(language.build(raw))


def test_printed_cells_and_forms_parse_back():
    cells = [recir.cells.get(name) for name in recir.cells.names()]
    for raw in [*cells, *(form.node for form in FORMS.values())]:
        assert_prints_back(language.build(raw))


@pytest.mark.parametrize(
    "body",
    [
        "x[i] - (x[i] - 1) - 2 / (x[i] * 3) * (4 / x[i])",
        "(-x[i]) ^ 2 + -x[i] ^ 2 + (x[i] ^ 2) ^ 3 + x[i] ^ -2 ^ 3 + -(x[i] * 2) - --x[i]",
        "1e-45 + 3.4028235e+38 + 0.33333334 + 16777216 + inf + -0 + 0 / 0",
        "x[3 - i] + x[-i - 1] + x[-2] + x[-(i / 2) - 3] + x[3*((i + 1) / 2) + i % 3]",
        "x[0 - at(x[0]) + at(x[1])] + x[at(x[1]) - at(x[0])]",
        " + ".join(["x[i]"] * 5000),
    ],
    ids=range(6),
)
def test_text_has_only_the_parentheses_and_digits_that_it_needs(body):
    raw = dialect_node({"i": 4}, "x[i]", f"y[i] = {body}")
    assert assert_prints_back(language.build(raw))["readout"] == raw["readout"]


def summed(body):
    """The running sum along the input of `body` of each element, which decays over the tokens."""
    builder = ir.Builder()
    c = builder.index("c", 3)
    x, decay = builder.input("x", [c], "xs"), builder.weight("a", [], "decay")
    scan = builder.scan(c)
    total, h = scan.state("total"), builder.state("h")
    scan.init("total", [], literal(-0.5))
    scan.update("total", [], total() + body(x(c)))
    builder.update("h", [c], decay() * h(c) + total.steps(c))
    builder.output("y", [c], h(c), "out/0")
    return builder.node(prose={"_note": "built"})


def test_a_built_node_runs_and_is_saved_as_json(tmp_path):
    layer = recir.compile(summed(lambda x: -2 * x), "reference").bind({"decay": 0.5})
    layer.save(tmp_path / "layer")
    xs = np.float32([[1, 2, 3], [4, 5, 6]])
    first, second = np.cumsum(-2 * xs, 1) - 0.5
    for each in (
        layer,
        pickle.loads(pickle.dumps(layer)),
        recir.load_checkpoint(tmp_path / "layer")[0],
    ):
        assert each.run(each.init(), xs).tolist() == [[*first], [*(0.5 * first + second)]]
        assert each.recurrence.outputs[0].name == "out/0"
        assert json.loads(json.dumps(each.recurrence.node))["_note"] == "built"


@pytest.mark.parametrize("value", [-1.5, -0.0, math.nan, -math.inf, 1e-45, 0.1])
def test_any_number_can_be_printed(value):
    assert_prints_back(summed(lambda x: value * x))


def repeated(count, step):
    def body(x):
        for _ in range(count):
            x = step(x)
        return x

    return summed(body)


def test_a_built_node_is_held_to_the_limits_of_its_text():
    recir.compile(repeated(39, tanh), "reference")
    with pytest.raises(recir.SpecError, match="nesting"):
        recir.compile(repeated(40, tanh), "reference")
    with pytest.raises(recir.LimitError, match="operations"):
        recir.compile(repeated(21, lambda x: x * x), "reference")
    far = ir.Subscript(ir.Index("c_3", 3)).times(2**60)
    with pytest.raises(recir.LimitError, match=r"2\^60"):
        recir.compile(summed(lambda x: ir.Ref("x")(far)), "reference")
    builder = ir.Builder()
    wide = builder.index("c", 2**25)
    builder.output("y", [wide], builder.input("x", [wide], "xs")(wide))
    with pytest.raises(recir.LimitError, match="values"):
        recir.compile(builder.node(), "reference")


def test_names_are_distinct_identifiers_that_are_not_reserved():
    builder = ir.Builder()
    labels = [*EXTENDED.reserved, "a", "a", "a_2", "_a", "", "0", "/conv/out:0", "é"]
    names = [builder.name(label) for label in labels]
    assert len(set(names) - EXTENDED.reserved) == len(labels)
    assert all(name.isidentifier() and name.isascii() and name[0] != "_" for name in names)
    assert builder.name("gate") == "gate"


def test_a_graph_of_nodes_gives_the_bits_of_its_members():
    """Both inputs of the whole are read twice, and a row is both read and given out."""
    pair = dialect_node(
        {"i": 3}, "p[i]", "y[i] = s[i] - q[i]", update=["s[i] = s[i] + p[i] * q[i]"]
    )
    pair |= {"in": ["p", "q"], "inputs": ["p[i]", "q[i]"]}
    halves = dialect_node({"a": 1, "b": 3}, "x[a,b]", ["u[b] = x[0,b] * 3", "v[b] = x[0,2 - b]"])
    nodes = [pair, halves, pair, pair]
    sources = [(1, 0), (1,), (Span(1, 2), Span(0)), (0, Span(2))]
    members = [Member(language.build(n), s, {}) for n, s in zip(nodes, sources, strict=True)]
    assert_prints_back(whole := compose(members, [3, 0, 3]))
    layer = recir.compile(whole, "reference").bind()
    assert [each.value for each in layer.recurrence.inputs] == ["q", "p"]

    def run(node, *xs):
        alone = recir.compile(node, "reference").bind()
        return alone.run(alone.init(), *xs)

    q, p = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
    first = run(pair, p, q)
    last = run(pair, q, run(pair, run(halves, p)[:, 2:5], first))
    assert np.array_equal(layer.run(layer.init(), q, p), np.hstack([last, first, last]))


def test_lookups_that_cancel_once_two_inputs_are_one_still_see_nan():
    node = dialect_node({"i": 1}, "p[i]", "y[i] = one[at(p[0]) - at(q[0])]", let=["one[i] = 1"])
    node |= {"in": ["x", "x"], "inputs": ["p[i]", "q[i]"]}
    copy = dialect_node({"i": 1}, "x[i]", "y[i] = x[i]")
    layer = recir.chain(recir.compile(each, "reference").bind() for each in (copy, node))
    assert layer.run(layer.init(), np.float32([[5], [np.nan]])).tolist() == [[1], [0]]
