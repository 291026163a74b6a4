import pytest
from spec_data import cases

from recir.frontends import language

NODE = {
    "in": ["k", "v"],
    "index": {"d": 4, "e": 6},
    "inputs": ["k[d]", "v[e]"],
    "weights": {"W[d,e]": "w"},
    "update": ["S[d,e] = W[d,e] * S[d,e] + k[d] * v[e]"],
    "readout": "y[e] = sum(d, S[d,e])",
}


def warnings(term="0", **members):
    raw = NODE | {"readout": f"{NODE['readout']} + {term}"} | members
    found = language.diagnose(raw)
    language.build(raw)
    assert all((each.severity, each.rule) == ("warning", None) for each in found)
    return found


@pytest.mark.parametrize("case", cases("cells.json"))
def test_real_cells_are_quiet(case):
    assert language.diagnose(case["node"]) == []


@pytest.mark.parametrize(
    ("term", "text"),
    [
        ("sum(d, S[e,d])", 'the index "e" has size 6, but dimension d of S[d,e] has 4'),
        ("sum(d, v[d])", "only a part is read"),
        ("sum(d, v[e])", 'do not depend on its index "d"'),
        ("S[4,e]", "always out of range"),
        ("v[e + 6]", "always out of range"),
        ("v[e - 6]", "always out of range"),
        ("k[e - 1]", "the excess reads as 0"),
        ("where(e - 4.5, 1, k[e])", "the excess reads as 0"),
        ("where(e - 3.5, k[e], 1)", "the excess reads as 0"),
        ("where(v[e], 1, k[e])", "the excess reads as 0"),
        ("k[e] + k[e - 5]", "the excess reads as 0"),
        ("k[e] + k[e - 3]", "the excess reads as 0"),
        ("v[e] ^ 0.5", "ten times as long as sqrt(x)"),
        ("(1 + v[e]) ^ -0.5", "ten times as long as 1 / sqrt(x)"),
        ("v[e] ^ 3", "ten times as long as x * x * x"),
    ],
)
def test_slips(term, text):
    found = warnings(term)
    assert len(found) == 1 + term.startswith("k[e] + k")
    assert all(text in each.message and each.where == "readout" for each in found)


@pytest.mark.parametrize(
    "term",
    [
        "v[e - 1] + v[e + 5]",
        "sum(d, v[d + 2])",
        "sum(d, v[d + 1] - v[d])",
        "S[3,e]",
        "where(e - 3.5, 1, k[e])",
        "where(e, where(5 - e, k[e - 1], 0), 0)",
        "sum(d, where(abs(d - e), 0, k[e]))",
        "where(e - 3.5, k[e - 4], k[e])",
        "sum(d, where(d - 1.5, k[d - 2], v[d]))",
        "2 * k[e] + k[e - 4]",
        "sum(d, v[d]) + v[4] * v[5]",
        "v[e] ^ 2 + v[e] ^ 0.3 + W[0,e] ^ 0.5 + e ^ 3",
    ],
)
def test_deliberate_reads_are_quiet(term):
    assert warnings(term) == []


def test_a_split_may_be_spread_over_bodies():
    members = {"index": {"d": 4, "e": 6, "r": 2}, "let": ["head[r] = v[r]"]}
    assert len(warnings("head[0]", **members)) == 1
    assert warnings("head[0] + sum(d, v[d + 2])", **members) == []


def test_a_power_that_is_worked_out_once_is_quiet():
    members = {"init": ["S[d,e] = W[d,e] ^ 3"], "let": ["t[e] = W[0,e] + 1"]}
    assert warnings("t[e] ^ 0.5", **members) == []


def test_a_warning_points_at_its_read():
    (found,) = warnings("S[4,e]")
    assert found.column == 25 and found.message.endswith("S[4,e]\n" + " " * 28 + "^")


def test_unused_names():
    found = warnings(
        **{"in": ["k", "v", "u"]},
        index={"d": 4, "e": 6, "n": 2},
        inputs=["k[d]", "v[e]", "u[e]"],
        weights={"W[d,e]": "w", "b[e]": "b"},
        let=["t[e] = 1"],
        update=[*NODE["update"], "count[e] = count[e] + 1"],
    )
    assert [(each.where, each.message.split('"')[1]) for each in found] == [
        ("index", "n"),
        ("inputs[2]", "u"),
        ("weights[1]", "b"),
        ("let[0]", "t"),
        ("update[1]", "count"),
    ]


@pytest.mark.parametrize(
    ("quiet", "left"), [(True, 0), (["S", "k"], 0), (["S"], 1), ("e", 1), ([[]], 2), (False, 2)]
)
def test_the_prose_key_silences(quiet, left):
    assert len(warnings("S[4,e] + k[e]", _quiet=quiet)) == left


@pytest.mark.parametrize(
    ("stored", "warns"),
    [
        ((4, 6, 20), False),
        ((24, 20), False),
        ((480,), False),
        ((4, 1, 6, 20, 1), False),
        ((24, 4, 5), False),
        ((20, 24), True),
        ((6, 4, 20), True),
        ((8, 60), True),
    ],
)
def test_stored_shapes(stored, warns):
    raw = NODE | {"index": {"d": 4, "e": 6, "n": 20}, "weights": {"W[d,e]": "w", "U[d,e,n]": "u"}}
    node, shapes = language.build(raw), {"W": (4, 6), "U": stored}
    found = language.stored_shape_warnings(node, shapes, raw)
    assert [str(list(stored)) in each.message for each in found] == [True] * warns
    assert language.stored_shape_warnings(node, shapes, raw | {"_quiet": ["U"]}) == []
