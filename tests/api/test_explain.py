import json

import pytest
from nodes import DECAY, example, node_of

import recir
from recir.api.explain import facts, nest_title
from recir.api.profile import nest_shares


def test_class_state_reads_and_costs():
    found = facts(recir.compile(DECAY))
    assert (found["class"], found["cause"]) == ("EXACT", None)
    assert [(r["where"], r["sees"]) for r in found["state_reads"]] == [
        ("update[0]", "before"),
        ("readout", "after"),
    ]
    assert found["operations_per_token"] == 6 * 2 + 6
    assert sum(found["bytes_per_token"].values()) == 4 * (9 + 9 + 6 + 6 + 6)


@pytest.mark.parametrize(
    ("cell", "phrases"),
    [
        ("retention", ["ROUNDING: update[0] uses ^", "is computed once, in bind"]),
        ("gated_delta_rule", ["the lane index is e", "Sd is inlined", "S is updated in place"]),
        (
            "mamba2",
            ["lifted out of the loop over p, n", "fused over h", "up to 24 threads, along h"],
        ),
        ("lstm", ["it overwrites h[j]", "parallel over tokens", "shares each load of a weight"]),
        ("sliding_window_attention", ["V is a history: its origin moves"]),
        ("biquad_cascade", ["a batch takes its lanes from its streams"]),
    ],
)
def test_the_schedule_in_words(cell, phrases):
    text = recir.compile(recir.cells.get(cell)).explain()
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert "@" not in text


def test_a_neighbour_read_is_named_as_the_obstacle():
    node = node_of({"i": 200}, ["x[i]"], ["s[i] = x[i]"], "y[i] = s[i + 1]")
    assert "y is not fused with s': it reads s'[i + 1]" in recir.compile(node).explain()


def test_what_prevents_an_update_in_place_is_named():
    for size, way in ((20, "a second buffer"), (200, "turns in 2 slots")):
        node = node_of({"i": size}, ["x[i]"], ["s[i] = s[i - 1] + s[i + 1] + x[i]"], "y[i] = s[i]")
        assert f"{way}: its update reads s[i + 1]" in recir.compile(node).explain()


@pytest.mark.parametrize("cell", recir.cells.names())
def test_every_cell_can_be_explained_as_json(cell):
    assert json.loads(json.dumps(facts(recir.compile(recir.cells.get(cell)))))["step"]["loops"]


def test_a_profile_names_each_nest():
    layer, inputs = example("lstm")
    nests, shares = zip(*nest_shares(layer, layer.init(), *(x[0] for x in inputs)), strict=True)
    assert ["let[0]" in nest_title(nest) for nest in nests] == [True, False]
    assert sum(shares) == pytest.approx(1) and min(shares) > 0
