"""Writes language.json, gradients.json and rules.json: `python tests/support/make_spec_cases.py`.

Expected values come from `scalar_model`, which shares no code with recir.
"""

import json
import math
import re
import zlib
from pathlib import Path

import numpy as np
from scalar_model import ScalarModel

FOLDER = Path(__file__).parents[2] / "spec_cases"
SIZES = {"i": 3, "j": 3, "k": 5, "m": 2, "o": 1}
TOKENS = 4
KINKS = [[0, 1, -1], [0.5, 0, 0.5], [-0.5, 1, 0], [0, 0, 2]]
TIES = [[0, 1, 1], [0.5, -1, 0.25], [-0.5, 2, 0], [1, 0, 2]]


def node(update, readout="y[i] = s[i]", inputs="x[i]", weights="", **members):
    """A node whose values and tensors are named after the declarations, which spaces separate."""
    made = {
        "op": "recurrence",
        "in": [text.partition("[")[0] for text in inputs.split()],
        "state": "slot",
        "inputs": inputs.split(),
        "weights": {text: text.partition("[")[0] for text in weights.split()},
        "update": [update] if isinstance(update, str) else update,
        "readout": readout,
        "out": "out",
    }
    used = set(re.findall(r"\w+", json.dumps([made | members])))
    return {**made, "index": {name: SIZES[name] for name in SIZES if name in used}, **members}


def table(*bodies, **members):
    """One state for each body, so that each is compared on its own."""
    updates = [f"s{n}[i] = {body}" for n, body in enumerate(bodies)]
    return node(updates, "y[i] = s0[i]", "x[i] u[i]", **members)


def driven(term, inputs="x[i] u[i]", weights="w[i]", **members):
    return node(f"s[i] = 0.5 * s[i] + {term}", inputs=inputs, weights=weights, **members)


LANGUAGE = {
    "left_associative": table("x[i] - u[i] - 3", "x[i] / u[i] / 3", "x[i] / 3 * u[i] - 1 + x[i]"),
    "products_bind_tighter": table("1 + x[i] * u[i] - 2 / x[i]", "(1 + x[i]) * (u[i] - 2)"),
    "unary_minus": table("x[i] - -u[i]", "x[i] * -u[i]", "--x[i]", "-x[i] + u[i]", "1 / -x[i] * 3"),
    "power_precedence": table("-x[i]^2", "2^3^2", "x[i]^-1", "2^-x[i]^2", "2 * 3^2", "2^-1 * 4"),
    "power_of_a_negative_base": table("(-2)^i", "(x[i] - 2)^3", "(x[i] - 2)^0.5", "0^i", "0^-i"),
    "number_forms": table("1", "2.", ".5", "1.5E+3", "15e-1", "1.e1", "3.4028235e38", "1.4e-45"),
    "pi_and_bare_indices": table("pi * i", "sum(k, k * i) / 3", "where(i - 1, i, -i)"),
    "each_function": table(
        *(f"{name}(x[i])" for name in ("exp", "tanh", "erf", "abs", "sigmoid", "relu")),
        *("log(u[i] + 2)", "sqrt(u[i] + 2)", "max(x[i], u[i])", "where(x[i], u[i], 1)"),
    ),
    "relu_gives_plus_zero": table("relu(-0)", "relu(0 / 0)", "relu(-1 / 0)", "1 / relu(-x[i] * 0)"),
    "a_sum_index_is_free_again": table("sum(j, x[j]) * sum(j, u[j] + sum(k, k)) + sum(k, x[k])"),
    "rounding_by_an_unused_let": table("x[i] * u[i]", let=["t[i] = exp(x[i])"]),
    "rounding_by_init": node("s[i] = s[i] + x[i]", init=["s[i] = 2^i"]),
    "lets_see_the_old_state_and_the_readout_the_new": node(
        ["s[i] = s[i] + x[i]", "r[i] = s[i] - was[i] + r[i] * 0.5"],
        "y[i] = s[i] * 4 - was[i] + r[i]",
        let=["was[i] = s[i] * 3"],
    ),
    "the_readout_reads_a_let_that_the_update_overwrites": node(
        "s[i] = x[i]", "y[i] = t[i] - s[i]", let=["t[i] = s[i]"]
    ),
    "init_under_other_index_names": node(
        "s[i,m] = s[i,m] * x[i]", "y[m,i] = s[i,m]", weights="w[m,i]", init=["s[j,m] = w[m,j] + j"]
    ),
    "inputs_are_row_major": node("s[m,i] = s[m,i] + x[i,m]", "y[i,m] = s[m,i] * m", "x[i,m]"),
    "empty_sections": node("s[i] = s[i] + x[i]", init=[], let=[]),
    "prose_at_any_depth": {
        **driven("w[i] * x[i]", "x[i]", _about={"exp": ["log", None]}),
        "index": {"_": "i counts channels", "i": 3, "_j": 0},
        "weights": {"_v[i]": 7, "w[i]": "w"},
    },
    "value_names_are_not_local_names": driven("x[i] - 2 * u[i]", weights="", **{"in": ["u", "x"]}),
    "constant_subscripts": table("x[0] - u[2]", "x[3] + 1", "x[i + 0] * u[i - 2]"),
}

GRADIENTS = {
    "add_sub_neg": driven("-x[i] + u[i] - w[i]"),
    "mul_div": driven("x[i] * w[i] / (2 + u[i] * s[i] * 0.1)"),
    **{f: driven(f"{f}(x[i] * w[i] + u[i])") for f in ("exp", "tanh", "erf", "sigmoid")},
    **{f: driven(f"{f}(3 + x[i] * w[i] + u[i])") for f in ("log", "sqrt")},
    "power_of_both": driven("(2 + x[i])^(u[i] * w[i])"),
    "square_of_a_negative_base": driven("(x[i] - 2)^2 + (u[i] - 2)^3 * w[i] + (x[i] - 2)^-1"),
    "square_at_zero": driven("x[i]^2 * w[i] + u[i]^1 + u[i]^0"),
    "abs_at_zero": driven("abs(x[i]) * w[i] + u[i]"),
    "relu_at_zero": driven("relu(x[i]) * w[i] + u[i]"),
    "max_ties": driven("max(x[i], u[i]) * w[i] + 3 * max(0, x[i])"),
    "min_ties": driven("min(x[i], u[i]) * w[i] + 3 * min(0, x[i])"),
    "where_ties": driven("where(x[i] - u[i], x[i] * w[i], u[i] * u[i])"),
    "a_condition_is_a_constant": driven("where(x[i], u[i], w[i])"),
    "offsets": driven("x[i + 1] * s[i - 1] + u[i - 2] * w[i + 1] + x[i + 3]"),
    "constant_subscripts": driven("x[0] * s[2] + u[i] * w[1] + w[3]"),
    "diagonals": driven("x[i,i] * w[i + 1,i] + sum(j, w[j,j - 1]) * s[i]", "x[i,i]", "w[i,j]"),
    "transposes": node(
        "s[i,j] = s[j,i] * w[i,j] + x[j,i]", "y[i] = sum(j, s[i,j] * x[i,j])", "x[i,j]", "w[j,i]"
    ),
    "broadcasts": node(
        "s[m,i] = s[m,i] * g[0] + u[m] * x[i]", "y[i,m,k] = s[m,i] + w[m]", "x[i] u[m] g[o]", "w[m]"
    ),
    "mismatched_sizes": node(
        "s[k] = s[k] * w[k] + x[k]", "y[m] = s[m] + sum(i, s[i + 3] * u[i])", "x[i] u[k]", "w[m]"
    ),
    "nested_sums": driven("sum(m, u[m] * sum(j, w[m,j] * s[j] * x[i]))", "x[i] u[m]", "w[m,j]"),
    "a_sum_that_ignores_its_index": driven("sum(k, x[i] * w[i]) + sum(o, u[i])"),
    "index_values": driven("x[i] * i + sum(k, u[k] * k) * w[i] * pi"),
    "through_init": driven("s[i] * x[i]", "x[i]", "w[i,m]", init=["s[j] = sum(m, w[j,m]^2) + j"]),
    "lets_and_swapped_states": node(
        ["s[i] = r[i] * b[i]", "r[i] = s[i] + a[i]"],
        "y[i] = s[i] * r[i] + a[i] * x[i]",
        weights="w[i]",
        let=["a[i] = x[i] * w[i] + r[i]", "b[i] = tanh(a[i] + a[i - 1])"],
    ),
    "a_history_longer_than_a_token": node(
        "s[k,i] = where(k, s[k - 1,i], x[i])", "y[i] = sum(k, w[i,k] * s[k,i])", weights="w[i,k]"
    ),
    "a_value_and_a_tensor_used_twice": {
        **driven("x[i] * w[i] + u[i - 1] * v[0,i] * x[i]", **{"in": ["x", "x"]}),
        "weights": {"w[i]": "w", "v[o,i]": "w"},
        "index": {"i": 3, "o": 1},
    },
    "unused_parts_get_zeros": driven("x[i]", let=["t[i] = u[i] * w[i]"]),
}

VALID = node("s[i] = s[i] + x[i]", index={"i": 3, "j": 3, "m": 2})
SLOT = {"name": "slot", "kind": "recurrent", "op": "recurrence", "dtype": "f32"}
TENSOR = {"name": "s", "shape": [3], "init": 0}


def refused(rule, where=None, **members):
    return {"node": VALID | members, "rule": rule} | ({"where": where} if where else {})


def refused_body(rule, body):
    """`@` marks the column."""
    text = f"s[i] = {body}"
    case = refused(rule, "update[0]", update=[text.replace("@", "")])
    return case | {"column": text.index("@") + 1}


def refused_slot(rule, **members):
    return {"node": VALID, "slot": SLOT | {"tensors": [TENSOR]} | members, "rule": rule}


RULES = {
    "unknown_key": refused(4, lets=[]),
    "another_op": refused(4, op="ssm_scan"),
    "tensor_index_of_another_kind": refused(5, tensor_index="layer"),
    "tensor_index_without_weight_index": refused(19, tensor_index="application"),
    "application_twice_in_a_name": refused("17a", weights={"w[i]": "blk.{i}.{i}.w"}),
    "index_empty": refused(31, index={}),
    "index_only_prose": refused(31, index={"_i": 3}),
    "index_size_true": refused(31, index={"i": True}),
    "index_size_negative": refused(31, index={"i": -3}),
    "index_left_open": refused(31, index={"i": None}),
    **{f"{key}_null": refused(31, **{key: None}) for key in ("init", "let", "weights")},
    "update_is_a_string": refused(31, update="s[i] = x[i]"),
    "body_is_a_number": refused(31, "let[0]", let=[1]),
    "value_name_is_a_number": refused(31, **{"in": [0]}),
    "tensor_name_empty": refused(31, weights={"w[i]": ""}),
    "input_is_an_assignment": refused(31, "inputs[0]", inputs=["x[i] = 1"]),
    "readout_named_as_a_state": refused(31, "readout", readout="s[i] = x[i]"),
    "let_named_rowmax": refused(31, "let[0]", let=["rowmax[i] = 1"]),
    "empty_body": refused_body(31, "@"),
    "ends_in_an_operator": refused_body(31, "x[i] +  @"),
    "second_equals_sign": refused_body(31, "x[i] @= 1"),
    "carriage_return": refused_body(31, "x[i] +@\r1"),
    "no_break_space": refused_body(31, "x[i] +@\u00a01"),
    "digit_of_another_script": refused_body(31, "@\u0663"),
    "lone_point": refused_body(31, "@."),
    "signed_exponent_without_digits": refused_body(31, "@2E+"),
    "negative_constant_subscript": refused_body(31, "x[@-1]"),
    "number_before_index": refused_body(31, "x[1 @+ i]"),
    "offset_with_an_exponent": refused_body(31, "x[i + @1e0]"),
    "rowmax": refused_body(31, "@rowmax(x[i])"),
    "function_read_as_a_tensor": refused_body(31, "@exp[i]"),
    "where_with_two_arguments": refused_body(31, "@where(x[i], 1)"),
    "sum_without_an_index": refused_body(31, "sum(@1, x[i])"),
    "depth_204_by_parentheses": refused_body(31, "(" * 40 + "@1" + ")" * 40),
    "depth_202_by_exponents": refused_body(31, "1^" * 99 + "@1"),
    "index_after_its_sum": refused_body(32, "sum(j, x[j]) + x[@j]"),
    "index_read_as_a_tensor": refused_body(32, "@j[i]"),
    "tensor_as_a_subscript": refused_body(32, "x[@s]"),
    "update_reads_the_readout": refused_body(32, "@y[i]"),
    "init_reads_a_let": refused(32, "init[0]", init=["s[i] = t[i]"], let=["t[i] = 1"]),
    "init_with_other_sizes": refused(33, "init[0]", init=["s[m] = 1"]),
    "init_with_another_rank": refused(33, "init[0]", init=["s[i,j] = 1"]),
    "one_tensor_with_two_counts": refused(34, weights={"w[i]": "w", "v[m]": "w"}),
    "rule_31_before_32": refused(31, "readout", let=["t[i] = no[i]"], readout="y[i] = +"),
    "rule_32_before_33": refused(32, "readout", init=["x[i] = 1"], readout="y[i] = no[i]"),
    "slot_of_another_kind": refused_slot(11, kind="kv"),
    "slot_of_another_dtype": refused_slot(13, dtype="f16"),
    "slot_without_tensors": refused_slot(13, tensors=[]),
    "slot_size_zero": refused_slot(13, tensors=[TENSOR | {"shape": [0]}]),
    "slot_init_one": refused_slot(13, tensors=[TENSOR | {"init": 1}]),
    "slot_of_another_shape": refused_slot(33, tensors=[TENSOR | {"shape": [1, 3]}]),
    "slot_tensor_twice": refused_slot(33, tensors=[TENSOR, TENSOR]),
}


def encoded(arrays):
    return {
        name: {"shape": list(array.shape), "f32": array.astype(">f4").tobytes().hex()}
        for name, array in arrays.items()
    }


def drawn(name, made):
    """The start of a case, its generator, and its weights and inputs as arrays."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))

    def shape(text):
        return [made["index"][index] for index in re.findall(r"\w+", text)[1:]]

    declared = [(text, tensor) for text, tensor in made["weights"].items() if text[0] != "_"]
    weights = {t: np.float32(rng.uniform(-1, 1, shape(text))) for text, t in reversed(declared)}
    inputs = {
        value: np.float32(rng.uniform(-1, 1, (TOKENS, math.prod(shape(text)))))
        for value, text in zip(made["in"], made["inputs"], strict=True)
    }
    if name.endswith(("_ties", "_at_zero")):
        inputs = {"x": np.float32(KINKS), "u": np.float32(TIES)}
    case = {"name": name, "node": made, "inputs": encoded(inputs), "weights": encoded(weights)}
    return case, rng, weights, inputs


def op_case(name, made):
    case, _, weights, inputs = drawn(name, made)
    rows, state = ScalarModel(made).run(weights, inputs)
    bodies = str([made.get(section) for section in ("init", "let", "update", "readout")])
    return case | {
        "expect": encoded({"out": rows}),
        "expect_state": {"slot": encoded(state)},
        "class": "ROUNDING" if re.search(r"exp|log|tanh|erf|sigmoid|\^", bodies) else "EXACT",
        "tol": 1e-5,
    }


def gradient_case(name, made):
    case, rng, weights, inputs = drawn(name, made)
    out_grad = np.float32(rng.uniform(-1, 1, ScalarModel(made).run(weights, inputs)[0].shape))
    grads = ScalarModel(made, np.float64).gradients(weights, inputs, out_grad)
    return case | encoded({"out_grad": out_grad}) | {"expect": encoded(grads), "tol": 1e-4}


def write(file, cases, head=""):
    lines = ",\n".join(f" {json.dumps(case)}" for case in cases)
    (FOLDER / file).write_text(f'{{{head}"cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    write("language.json", (op_case(*item) for item in LANGUAGE.items()), '"op": "recurrence", ')
    write("gradients.json", (gradient_case(*item) for item in GRADIENTS.items()))
    write("rules.json", ({"name": name} | case for name, case in RULES.items()))
