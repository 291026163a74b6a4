"""What a node of each op holds: its inputs, its attributes and their defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

EXPR_LETTERS = "xabcdefghijklmnopqrstuv"
GIVEN_VALUES = ("tokens", "pos")

TENSORS = ("weight", "bias", "tied_to", "state_weight", "a", "b", "c", "d")
FLOATS = ("eps", "scale", "shift", "weight_offset", "den_floor")
CHOICES = {"approx": ("tanh", "none"), "feature_map": ("elu_plus_one",)}
LEAST = {
    **dict.fromkeys(("groups", "group", "channels", "heads", "head_dim", "n", "d_state"), 1),
    "kernel": 2,
}
# What may not be `per_layer`.
STRUCTURAL = (
    *("op", "in", "out", "state", "tensor_index", "sizes", "groups", "expr"),
    *("position_bias", "relative_kv", "freq_factors", "router", "experts", *TENSORS),
)

# Valid ops that recir does not run. The values of their attributes are not judged.
DECLINED = (
    *("attention", "mla_attention", "rope", "moe_ffn"),
    *("depth_route", "depth_attend", "list", "append"),
)
ATTENTION_ATTRIBUTES = (
    *("state", "heads", "kv_heads", "head_dim", "scale", "causal", "window", "sinks"),
    *("mask", "softmax", "softcap", "position_bias", "relative_kv"),
)
EXACT_OPS = (
    *("embedding", "pos_embedding", "scale", "affine"),
    *("add", "sub", "mul", "mul_col", "relu", "split"),
)
TAKE_TENSOR_INDEX = (
    *("embedding", "pos_embedding", "linear", "scale", "rmsnorm", "layernorm", "moe_ffn"),
    *("depth_attend", "ssm_scan", "conv1d_causal", "selective_scan", "recurrence"),
)


@dataclass(frozen=True)
class Signature:
    section: str
    inputs: int  # for `expr`, the most
    required: tuple[str, ...] = ()
    optional: Mapping[str, Any] = field(default_factory=dict)  # to their defaults

    @property
    def attributes(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)

    @property
    def has_state(self) -> bool:
        return "state" in self.required


# Every op that recir runs but `recurrence`, which the front end judges.
SIGNATURES = {
    "embedding": Signature("5.1", 1, ("weight",), {"state_weight": None}),
    "pos_embedding": Signature("5.2", 2, ("weight",)),
    "linear": Signature("5.3", 1, ("weight",), {"bias": None, "tied_to": None}),
    "scale": Signature("5.4", 1, ("weight",), {"bias": None}),
    "split": Signature("5.5", 1, ("sizes",), {"groups": 1}),
    "rmsnorm": Signature("5.6", 1, ("weight", "eps"), {"group": None, "weight_offset": 0}),
    "layernorm": Signature("5.7", 1, ("weight", "bias", "eps")),
    "gelu": Signature("5.8", 1, ("approx",)),
    **dict.fromkeys(("relu", "sigmoid", "silu"), Signature("5", 1)),
    **dict.fromkeys(("add", "sub", "mul"), Signature("5.10", 2)),
    "affine": Signature("5", 1, ("scale", "shift")),
    "mul_col": Signature("5.12", 2),
    "rms_row": Signature("5", 1, ("eps",)),
    "expr": Signature("5.19", len(EXPR_LETTERS), ("expr",)),
    "linear_attention": Signature(
        "6.4", 3, ("state", "heads", "head_dim", "feature_map", "den_floor", "causal")
    ),
    "ssm_scan": Signature("6.5", 1, ("state", "n", "a", "b", "c", "d")),
    "conv1d_causal": Signature("6.6", 1, ("state", "channels", "kernel", "weight"), {"bias": None}),
    "selective_scan": Signature(
        "6.7", 4, ("state", "channels", "d_state", "a"), {"d": None, "dt_softplus": True}
    ),
}


def slot_shapes(op: str, sizes: Mapping[str, Any]) -> dict[str, list[int]]:
    """The tensors of a fixed recurrent op's slot, given the op's attributes."""
    if op == "linear_attention":
        return {name: [sizes["heads"], sizes["head_dim"]] for name in ("num", "den")}
    if op == "ssm_scan":
        return {"s": [sizes["n"]]}
    if op == "conv1d_causal":
        return {"x": [sizes["kernel"] - 1, sizes["channels"]]}
    return {"s": [sizes["channels"], sizes["d_state"]]}


def is_per_layer(value: Any) -> bool:
    return isinstance(value, dict) and "per_layer" in value


def in_application(value: Any, application: int) -> Any:
    return value["per_layer"][application] if is_per_layer(value) else value


def attributes_of(node: Mapping[str, Any], application: int) -> dict[str, Any]:
    """Every attribute of a checked node, with the defaults, as one application sees them."""
    signature = SIGNATURES[node["op"]]
    return {
        key: in_application(node[key], application) if key in node else signature.optional[key]
        for key in signature.attributes
    }
