import copy
import json
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_nodes import random_case
from scalar_model import strtof
from spec_data import cases

from recir import ir
from recir.errors import RecirError, SpecError
from recir.frontends import language
from recir.frontends.language.literals import float32_bits

NODE = {
    "in": ["xs"],
    "index": {"i": 4, "j": 4},
    "inputs": ["x[i]"],
    "weights": {"Mix[i,j]": "blk.{i}.mix", "start[i]": "start"},
    "init": ["h[i] = start[i]"],
    "let": ["mixed[i] = sum(j, Mix[i,j] * h[j])"],
    "update": ["h[i] = mixed[i] + x[i]"],
    "readout": "y[i] = h[i] - h[i - 1]",
}


def errors(**members):
    return [found for found in language.diagnose(NODE | members) if found.severity == "error"]


def body(text):
    return language.build(NODE | {"readout": f"y[i] = {text}"}).readout.body


@pytest.mark.parametrize("case", cases("refusals.json", "rules.json"))
def test_refusals(case):
    if "slot" in case:
        first = language.slot_diagnostics(language.build(case["node"]), case["slot"])[0]
    else:
        first = language.diagnose(case["node"])[0]
        with pytest.raises(SpecError) as raised:
            language.build(case["node"])
        assert raised.value.diagnostic == first
    assert first.severity == "error"
    assert first.message.startswith(f"IR_SPEC {first.section} (rule {case['rule']}): ")
    assert first.where == case.get("where", first.where)
    assert first.column == case.get("column", first.column)


def test_a_message_has_the_place_a_suggestion_and_a_caret():
    (found,) = errors(update=["h[i] =\tmixd[i] + x[i]"])
    assert found.message == (
        'IR_SPEC 6.10 (rule 32): update[0], column 8: nothing declares "mixd"; '
        'did you mean "mixed"?\n'
        "    h[i] = mixd[i] + x[i]\n"
        "           ^"
    )


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("H[i]", 'did you mean "h"'),
        ("xs[i]", 'did you mean "x"'),
        ("sigmod(x[i])", 'did you mean "sigmoid"'),
        ("pow(x[i], 2)", "a ^ b"),
        ("x[i] ** 2", "a ^ b"),
        ("2exp(1)", '"2e" is malformed'),
        ("x(i)", "x[...]"),
        ("Mix", "Mix[i,j]"),
        ("Mix[i][i]", "one pair of brackets"),
        ("x[I]", 'did you mean "i"'),
        ("x[i] > 0", "where(c, a, b)"),
    ],
)
def test_suggestions(text, hint):
    (found,) = errors(readout=f"y[i] = {text}")
    assert hint in found.message


def test_a_caret_in_a_long_body_shows_a_window():
    (found,) = errors(readout="y[i] = " + "x[i] + " * 500 + "$" + " + 1" * 500)
    _, text, caret = found.message.split("\n")
    assert found.column == 3508 and len(text) < 120 and text[len(caret) - 1] == "$"


def test_every_independent_fault_is_reported_lowest_rule_first():
    found = errors(
        init=["x[i] = 1"],
        let=["mixed[i] = no[i] + max(1) + x[j]"],
        readout="y[i] = (",
        weights={"a[i]": "{i}{i}", "b[i]": "t", "c[i,j]": "t"},
        colour="red",
    )
    assert [(each.rule, each.where) for each in found] == [
        (4, None),
        ("17a", "weights[0]"),
        (31, "readout"),
        (31, "let[0]"),
        (32, "let[0]"),
        (32, "let[0]"),
        (33, "init[0]"),
        (34, "weights[2]"),
    ]


@pytest.mark.parametrize(
    "members",
    [
        {"let": ["mixed[i] = 1 +"]},
        {"let": ["mixed[0] = 1"]},
        {"let": "mixed[i] = 1"},
        {"weights": None},
        {"index": None},
        {"index": {"i": 4, "j": 0}},
        {"update": []},
        {"let": ["mixed[k] = x[k] * k"]},
        {"op": "linear", "weight": "w"},
    ],
)
def test_one_fault_is_reported_once(members):
    assert len(errors(**members)) == 1


def test_tensor_index_needs_a_weight_index():
    raw = NODE | {"tensor_index": "application"}
    assert language.build(raw, weight_index=True).by_application
    assert language.diagnose(raw, weight_index=True) == []
    assert [found.rule for found in language.diagnose(raw)] == [19]


def test_one_value_cannot_have_two_widths():
    assert [e.rule for e in errors(**{"in": ["xs", "xs"]}, inputs=["x[i]", "z[i,j]"])] == [34]


def test_a_slot_may_list_its_tensors_in_any_order():
    node = language.build(NODE | {"update": ["h[i] = x[i]", "c[i,j] = 1"]})
    tensors = [
        {"name": "c", "shape": (4, 4), "init": 0},
        {"name": "h", "shape": [4], "init": "body"},
    ]
    slot = {"kind": "recurrent", "op": "recurrence", "dtype": "f32", "tensors": tensors}
    assert language.slot_diagnostics(node, slot) == []


def test_a_negative_number_is_a_negation():
    assert body("-2") is ir.Op("neg", ir.Const.of(2))


def test_offsets_are_clamped():
    assert body(f"x[i - {'9' * 5000}]").subscripts[0].offset == -(2**30)
    assert body(f"x[{'0' * 5000}3]").subscripts == (ir.Subscript(None, 3),)


@pytest.mark.parametrize(
    ("opening", "closing", "most"),
    [("(", ")", 39), ("abs(", ")", 39), ("-", "", 196), ("2^", "", 98), ("(1+", ")*2", 39)],
)
def test_depth_200_is_the_deepest(opening, closing, most):
    assert errors(readout=f"y[i] = {opening * most}1{closing * most}") == []
    (found,) = errors(readout=f"y[i] = {opening * (most + 1)}1{closing * (most + 1)}")
    assert found.rule == 31


def c_bits(text):
    return struct.unpack("<I", struct.pack("<f", strtof(text)))[0]


@given(
    st.from_regex(
        r"([0-9]{1,45}\.?[0-9]{0,45}|\.[0-9]{1,60})([eE][+-]?[0-9]{1,2})?", fullmatch=True
    )
)
def test_numbers_round_as_strtof_does(text):
    assert float32_bits(text) == c_bits(text)


def test_numbers_at_and_beside_a_tie_round_as_strtof_does():
    rng = random.Random(0)
    for bits in [0, 1, 0x7FFFFF, 0xFFFFFF, *(rng.randrange(0x7F7FFFFF) for _ in range(300))]:
        with localcontext(prec=400):
            tie = sum(Decimal(float(x)) for x in np.uint32([bits, bits + 1]).view("f4")) / 2
            for text in (f"{tie * (1 + Decimal(side) / 10**200):e}" for side in (-1, 0, 1)):
                assert float32_bits(text) == c_bits(text), text


@pytest.mark.parametrize(
    "text", ["1e-9999999", "0e" + "9" * 5000, "0." + "0" * 9000 + "1e9001", "1" * 9000 + "e-8999"]
)
def test_extreme_numbers(text):
    assert float32_bits(text) == c_bits(text)


def test_the_fingerprint_ignores_prose_spacing_and_member_order():
    other = dict(reversed(NODE.items())) | {
        "_about": "the same",
        "op": "recurrence",
        "index": {"j": 4, "_": 0, "i": 4},
        "weights": {"start[ i ]": "start", "Mix[i, j]": "blk.{i}.mix"},
        "readout": "y[i]=(h[i])-h[i-01]",
    }
    assert language.fingerprint(language.build(other)) == language.fingerprint(language.build(NODE))


def test_the_fingerprint_tells_nodes_apart():
    changes = [
        {},
        {"readout": "y[i] = h[i - 1] - h[i]"},
        {"readout": "y[i] = h[i] - h[i + 1]"},
        {"readout": "y[i] = h[i] + h[i - 1]"},
        {"index": {"i": 4, "j": 5}},
        {"init": []},
        {"init": ["h[i] = 1"]},
        {"init": ["h[i] = 1.0000001"]},
        {"weights": {"Mix[j,i]": "blk.{i}.mix", "start[i]": "start"}},
        {"weights": {"Mix[i,j]": "mix", "start[i]": "start"}},
    ]
    assert len({language.fingerprint(language.build(NODE | c)) for c in changes}) == len(changes)


def test_threads_share_the_parser():
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda k: body("x[i] + " * 100 + str(k)), range(40)))
    assert [total.args[1].value for total in sums] == list(range(40))


PIECES = [*"[](),=+-*/^.eij019 \t\n_$\0\ud800\u00e9", "sum", "pi", "exp(", "{i}", "9" * 50, "[i]"]
VALUES = [None, True, 0, -1, 2.0, 10**30, 10**5000, "", "i", "x[i]", [], {}, [[]], {"i": 1}, b"x"]


def mutate_text(rng, text):
    at = rng.randint(0, len(text))
    return text[:at] + rng.choice(["", *PIECES]) + text[at + rng.choice((0, 1, 1, 4)) :]


def mutate(rng, container):
    key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    value, roll = container[key], rng.random()
    if isinstance(value, dict | list) and value and roll < 0.8:
        mutate(rng, value)
    elif isinstance(value, str) and roll < 0.8:
        container[key] = mutate_text(rng, value)
    elif isinstance(key, str) and roll < 0.87:
        container[mutate_text(rng, key)] = container.pop(key)
    elif roll < 0.96:
        container[key] = copy.deepcopy(rng.choice(VALUES))
    else:
        del container[key]


def exercise(source, shapes, slot):
    raw = language.read_json(source)
    for found in language.diagnose(raw):
        found.message.encode()
    language.infer_sizes(raw, shapes)
    node = language.build(raw)
    language.fingerprint(node)
    language.slot_diagnostics(node, slot)


def test_mutated_nodes_give_a_result_or_a_recir_error():
    accepted = 0
    for seed in range(1500):
        rng = random.Random(seed)
        raw, weights, _ = random_case(seed % 50, rounding=True, smooth=True)
        slot = {
            "name": "s",
            "kind": "recurrent",
            "tensors": [{"name": "s", "shape": [1], "init": 0}],
        }
        text = mutate_text(rng, json.dumps(raw))
        for _ in range(rng.randint(1, 2)):
            mutate(rng, raw)
            mutate(rng, slot)
        try:
            exercise(text if seed % 4 == 0 else raw, weights, slot)
            accepted += 1
        except RecirError as error:
            str(error).encode()
    assert 100 < accepted < 1000
