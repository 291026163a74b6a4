"""Writes spec_cases/documents/. Run it from the top of the project."""

import json
from pathlib import Path

import gguf
import numpy as np
from command_line import tensor
from model_files import write_document
from plain_documents import run_document, run_node
from sample_documents import DELETE, drawn, edited, every_op, node, per_layer, slot, small

FOLDER = Path("spec_cases/documents")
ROUNDING = {"class": "ROUNDING", "tol": 1e-5}
ODD = np.float32([[0.0, -0.0, np.nan, np.inf, -np.inf, 1e-45], [-1e-40, 3e38, 1, -1, 0.1, -2.5]])


def op_cases():
    shapes = {"x": (4, 6), "a": (4, 6), "b": (4, 6), "B": (4, 2), "C": (4, 2), "column": (4, 1)}
    inputs = drawn(shapes, 1, seed=1) | {"odd": ODD, "tokens": [4, 0, 4, 2], "pos": [3, 4, 0, 1]}
    inputs |= {"large": 60 * inputs["a"], "reversed": ODD[::-1]}
    shapes = {"W": (5, 6), "S": (6, 6), "g": 6, "h": 6, "two": 2, "one": 1, "K": (6, 2), "o": 5}
    weights = drawn(shapes, 1, seed=2) | {"A": -np.linspace(0.1, 2, 12, dtype="f4").reshape(6, 2)}
    scan = {"state": "s", "channels": 6, "d_state": 2, "a": "A"}
    attention = {"heads": 3, "head_dim": 2, "feature_map": "elu_plus_one", "causal": True}
    exact = {
        "embedding_repeats_a_row": node("embedding", "tokens", "y", weight="W"),
        "positions_in_any_order": node("pos_embedding", "x pos", "y", weight="W"),
        "scale_keeps_minus_zero": node("scale", "odd", "y", weight="g"),
        "scale_then_bias": node("scale", "x", "y", weight="g", bias="h"),
        "affine_adds_a_zero_shift": node("affine", "odd", "y", scale=1, shift=0),
        "affine_minus_zero_shift": node("affine", "odd", "y", scale=-1, shift=-0.0),
        # As a double it is the midpoint of two float32 values, and its digits are just above it.
        "affine_rounds_twice": node("affine", "x", "y", scale=1 + 2.0**-24, shift=1e-42),
        **{f"{op}_odd_values": node(op, "odd reversed", "y") for op in ("add", "sub", "mul")},
        "add_to_itself": node("add", "x x", "x"),
        "mul_col": node("mul_col", "x column", "y"),
        "relu_of_nan": node("relu", "odd", "y"),
        "split": node("split", "odd", ["p", "q", "r"], sizes=[1, 3, 2]),
        "split_groups": node("split", "x", ["p", "q"], sizes=[1, 1], groups=3),
    }
    rounding = {
        "linear": node("linear", "x", "y", weight="W", bias="o"),
        "linear_tied": node("linear", "x", "y", weight="absent", tied_to="W"),
        "linear_prefers_its_own": node("linear", "x", "y", weight="W", tied_to="S"),
        "rmsnorm_groups": node(
            "rmsnorm", "x", "y", weight="two", eps=0.01, group=2, weight_offset=1
        ),
        "layernorm": node("layernorm", "x", "y", weight="g", bias="h", eps=0.01),
        "rms_row": node("rms_row", "x", "y", eps=0.01),
        **{f"gelu_{kind}": node("gelu", "large", "y", approx=kind) for kind in ("tanh", "none")},
        **{op: node(op, "large", "y") for op in ("sigmoid", "silu")},
        "expr_nested_rows": node("expr", "x a", "y", expr="rowsum (x*rowmax(a - rowmean(x)))-x^2"),
        "expr_constant": node("expr", "x", "y", expr="rowsum(2) + pi"),
        "expr_e_is_a_letter": node("expr", "x x x x x a", "y", expr="1e1*e + 2.e-1 - e"),
        "attention_floor": node(
            "linear_attention", "x a b", "y", state="s", den_floor=2, **attention
        ),
        "ssm_scan": node("ssm_scan", "x", "y", state="s", n=6, a="S", b="g", c="h", d="one"),
        "conv_two_taps": node(
            "conv1d_causal", "x", "y", state="s", channels=6, kernel=2, weight="K"
        ),
        "scan_large_steps": node("selective_scan", "x large B C", "y", d="g", **scan),
        "scan_plain_steps": node("selective_scan", "x a B C", "y", dt_softplus=False, **scan),
    }
    for name, raw in (exact | rounding).items():
        values = {key: inputs[key] for key in raw["in"]}
        given = {key: rows if type(rows) is list else tensor(rows) for key, rows in values.items()}
        with np.errstate(all="ignore"):
            state = run_node(raw, values, weights)
        outs = raw["out"] if raw["op"] == "split" else [raw["out"]]
        used = [value for key, value in raw.items() if key not in ("out", "state")]
        yield {
            "name": name,
            "node": raw,
            "inputs": given,
            "weights": {key: tensor(array) for key, array in weights.items() if key in used},
            "expect": {out: tensor(values[out]) for out in outs},
            **({"expect_state": {"s": encoded(state)}} if state else {}),
            **({"class": "EXACT"} if name in exact else ROUNDING),
        }


NORM, CONV, MIX, SPLIT, EXPR = (f"block/nodes/{number}" for number in range(5))
SLOT, HEAD = "block/state/0", "head/nodes/0"
ATTENTION = node("linear_attention", "h h h", "h", state="conv", heads=2, head_dim=3, den_floor=0)
ATTENTION |= {"feature_map": "elu_plus_one", "causal": True}
# By name: the rule, its section, and the edits of `small` that break it.
REFUSALS = {
    "unknown_section_key": (1, "3.2", {"head/repeat": 1}),
    "no_family_hint": (1, "3.2", {"family_hint": DELETE}),
    "dtype_f16": (1, "3.2", {"model/dtype": "f16"}),
    "bos_is_text": (1, "3.2", {"tokenizer": {"bos": "<s>"}}),
    "eps_is_text": (1, "3.2", {f"{NORM}/eps": "1e-5"}),
    "unknown_slot_key": (1, "3.2", {f"{SLOT}/window": 4}),
    "vocab_is_a_float": (3, "3.3", {"model/vocab": 11.0}),
    "repeat_differs": (3, "3.3", {"block/repeat": 2}),
    "apply_with_state": (4, "3.5", {f"{CONV}/apply": True}),
    "tensor_index_on_split": (4, "3.5", {f"{SPLIT}/tensor_index": "application"}),
    "feature_map": (5, "6.4", {CONV: ATTENTION | {"feature_map": "relu"}}),
    "per_layer_too_short": (6, "3.8", {f"{NORM}/eps": per_layer(1, 2)}),
    "per_layer_tensor": (6, "3.8", {f"{NORM}/weight": per_layer("a", "b", "c")}),
    "per_layer_slot_op": (6, "3.8", {f"{SLOT}/op": per_layer("a", "b", "c")}),
    "two_outputs": (7, "3.5", {f"{MIX}/out": ["p", "q"]}),
    "no_inputs": (7, "3.5", {f"{MIX}/in": []}),
    "no_eps": (8, "3.5", {f"{NORM}/eps": DELETE}),
    "expr_letter": (9, "5.19", {f"{EXPR}/expr": "x + c"}),
    "expr_subscript": (9, "5.19", {f"{EXPR}/expr": "x[0]"}),
    "expr_dialect": (9, "5.19", {f"{EXPR}/expr": "sin(x)"}),
    "expr_too_deep": (9, "5.19", {f"{EXPR}/expr": "(" * 40 + "x" + ")" * 40}),
    "sizes_and_outputs": (10, "5.5", {f"{SPLIT}/sizes": [4, 4, 4]}),
    "group_zero": (10, "5.6", {f"{NORM}/group": per_layer(6, 6, 0)}),
    "slot_undeclared": (11, "6.1", {"block/state": []}),
    "slot_unread": (11, "6.1", {"block/state/1": slot("more", "ssm_scan", s=[1])}),
    "slot_shape": (13, "6.3", {f"{SLOT}/tensors/0/shape": [3, 6]}),
    "slot_shape_in_one_layer": (13, "6.3", {f"{CONV}/kernel": per_layer(3, 3, 4)}),
    "slot_init_body": (13, "6.3", {f"{SLOT}/tensors/0/init": "body"}),
    "not_causal": (14, "6.4", {CONV: ATTENTION | {"causal": False}}),
    "number_in_head": ("17a", "3.7", {f"{HEAD}/weight": "{i}.head"}),
    "reads_pos": ("17a", "3.5", {f"{MIX}/in": ["pos"]}),
    "writes_tokens": ("17a", "3.5", {f"{NORM}/out": "tokens"}),
    "tensor_index_in_head": (19, "7.2", {f"{HEAD}/tensor_index": "application"}),
    "tensor_of_a_later_layer": (25, "3.7", {"block/repeat": 4, "model/n_layers": 4}),
    "no_tie": (25, "3.7", {f"{HEAD}/tied_to": DELETE}),
    "weight_index_and_block_count": (27, "7.1", {"block/weight_index": per_layer(0, 1, 0)}),
    "read_before_apply": (36, "3.5", {f"{MIX}/apply": per_layer(False, True, True)}),
    "no_logits": (36, "3.4", {f"{HEAD}/out": "y"}),
    "split_width": (37, "5.5", {f"{SPLIT}/groups": 2}),
    "unequal_widths": (37, "5.19", {f"{SPLIT}/sizes": [5, 7]}),
    "group_does_not_divide": (37, "5.6", {f"{NORM}/group": 4}),
    "apply_is_a_number": (43, "3.8", {f"{MIX}/apply": 1}),
}


def refusal_cases():
    for name, (rule, section, edits) in REFUSALS.items():
        case = {"name": name, "rule": rule, "section": section, "gguf": "models/small/small.gguf"}
        yield case | {"doc": edited(small()[0], edits)}


def model_case(name, document, tensors):
    prompts = []
    for ids in ([3], [1, 10, 0, 0, 7]):
        continuation = [2, 9, 9, 4]
        rows = run_document(document, tensors, ids + continuation[:-1])[0][len(ids) - 1 :]
        rows = rows.astype(np.float64)
        logprobs = rows[range(4), continuation] - np.log(np.exp(rows).sum(1))
        expected = {"logprobs": logprobs.tolist(), "argmax": (rows[:, 1:].argmax(1) + 1).tolist()}
        prompts.append({"ids": ids, "continuation": continuation, **expected})
    return {"model": f"models/{name}", **ROUNDING, "banned": [0], "prompts": prompts}


def trace_case():
    document, tensors = small()
    steps_and_sequences = [
        ({"method": "forward", "ids": [5, 1, 8]}, [5, 1, 8]),
        ({"method": "snapshot", "tag": "three"}, [5, 1, 8]),
        ({"method": "truncate", "n": 1}, [5]),
        ({"method": "forward", "ids": [2]}, [5, 2]),
        ({"method": "restore", "tag": "three"}, [5, 1, 8]),
        ({"method": "forward", "ids": [0, 4]}, [5, 1, 8, 0, 4]),
        ({"method": "restore", "tag": "three"}, [5, 1, 8]),
    ]
    steps, expect = [step for step, _ in steps_and_sequences], []
    for step, ids in steps_and_sequences:
        logits, slots = run_document(document, tensors, ids)
        expect.append({"len": len(ids)})
        if step["method"] != "snapshot":
            expect[-1] |= {"recurrent": {"conv": list(map(encoded, slots["conv"]))}, "kv_rows": {}}
        if "ids" in step:
            expect[-1]["logits"] = tensor(logits[-len(step["ids"]) :])
    return {"model": "models/small", "evict": None, **ROUNDING, "steps": steps, "expect": expect}


def stored_type_cases():
    """The values are worked out here, from the layout of each type."""
    codes = np.arange(-128, 128, 8).astype(np.int8)
    nibbles = np.arange(16, dtype=np.uint8)
    scale, halves = np.float16(-0.0123), np.float16([6e-8, -0.0, 65504, np.inf])
    bits = np.uint16([0x3F80, 0x8000, 0x0001, 0x7F7F])
    fours = np.concatenate([nibbles, 15 - nibbles]).astype(np.float32) - 8
    for name, parts, values in [
        ("F16", [halves], halves.astype(np.float32)),
        ("BF16", [bits], (bits.astype(np.uint32) << 16).view(np.float32)),
        ("Q8_0", [scale, codes], np.float32(scale) * codes),
        ("Q4_0", [scale, nibbles | (15 - nibbles) << 4], np.float32(scale) * fours),
    ]:
        kind = {"type": name, "ggml_type": int(gguf.GGMLQuantizationType[name])}
        data = {"rows": 1, "n": len(values), "bytes": b"".join(p.tobytes() for p in parts).hex()}
        yield {"name": name.lower(), **kind, **data, "expect": tensor(values[None])}


def encoded(tensors):
    return {name: tensor(values) for name, values in tensors.items()}


def write_cases(name, cases):
    lines = ",\n".join(json.dumps(case) for case in cases)
    (FOLDER / name).write_text(f'{{"cases": [\n{lines}\n]}}\n')


def main():
    models = {"small": small(), "every_op": every_op()}
    for name, (document, tensors) in models.items():
        (folder := FOLDER / "models" / name).mkdir(parents=True, exist_ok=True)
        write_document(folder / f"{name}.gguf", document, tensors)
    write_cases("ops.json", op_cases())
    write_cases("refusals.json", refusal_cases())
    write_cases("models.json", ({"name": n, **model_case(n, *m)} for n, m in models.items()))
    write_cases("traces.json", [{"name": "cut_and_restore", **trace_case()}])
    write_cases("accepted.json", ({"name": n, "gguf": f"models/{n}/{n}.gguf"} for n in models))
    write_cases("stored_types.json", stored_type_cases())


if __name__ == "__main__":
    main()
