"""What a node of each op holds: its inputs, its attributes and their defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

EXPR_LETTERS = "xabcdefghijklmnopqrstuv"
GIVEN_VALUES = ("tokens", "pos")

# A member of an attribute that is an object has a name such as "experts.up".
TENSORS = (
    *("weight", "bias", "tied_to", "state_weight", "a", "b", "c", "d", "k_b", "v_b"),
    *("router", "selection_bias", "experts.gate", "experts.up", "experts.down"),
    *("position_bias.weight", "relative_kv.key", "relative_kv.value"),
    *("freq_factors", "freq_factors.short", "freq_factors.long"),
)
FLOATS = ("eps", "scale", "shift", "weight_offset", "den_floor")
POSITIVE_FLOATS = ("theta", "freq_scale", "attn_factor", "softcap")
CHOICES = {
    "approx": ("tanh", "none"),
    "feature_map": ("elu_plus_one",),
    "pairing": ("interleaved", "neox"),
    "rope_heads": ("all", "first"),
    "mask": ("causal", "turn_state"),
    "gate_norm": ("renorm", "raw"),
    "activation": ("silu",),
    "scoring": ("softmax", "sigmoid"),
}
LEAST = {
    **dict.fromkeys(("window", "sinks"), 0),
    **dict.fromkeys(("groups", "group", "channels", "heads", "head_dim", "n", "d_state"), 1),
    **dict.fromkeys(("kv_heads", "n_experts", "top_k"), 1),
    **dict.fromkeys(("kernel", "n_rot"), 2),
}
# What may not be `per_layer`.
STRUCTURAL = (
    *("op", "in", "out", "state", "tensor_index", "sizes", "groups", "expr"),
    *("position_bias", "relative_kv", "experts", *TENSORS),
)
_MEMBERS = {
    "position_bias": ("weight", "buckets"),
    "relative_kv": ("key", "value", "max_distance"),
    "freq_factors": ("values", "short", "long", "original_ctx"),
    "experts": ("gate", "up", "down"),
    "groups": ("n", "top"),
}

# Valid ops that recir does not run. The values of their attributes are not checked.
DECLINED = ("depth_route",)
KV_OPS = ("attention", "mla_attention")
EXACT_OPS = (
    *("embedding", "pos_embedding", "scale", "affine"),
    *("add", "sub", "mul", "mul_col", "relu", "split", "list", "append"),
)
TAKE_TENSOR_INDEX = (
    *("embedding", "pos_embedding", "linear", "scale", "rmsnorm", "layernorm", "moe_ffn"),
    *("depth_attend", "ssm_scan", "conv1d_causal", "selective_scan", "recurrence"),
)


@dataclass(frozen=True)
class Signature:
    section: str
    inputs: int  # the least
    required: tuple[str, ...] = ()
    optional: Mapping[str, Any] = field(default_factory=dict)  # to their defaults
    objects: tuple[str, ...] = ()  # the attributes that have members
    most_inputs: float | None = None  # where that is more than `inputs`

    @property
    def attributes(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)

    @property
    def has_state(self) -> bool:
        return "state" in self.required


# Every op that recir runs but `recurrence`, which the front end checks.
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
    "expr": Signature("5.19", 1, ("expr",), most_inputs=len(EXPR_LETTERS)),
    "rope": Signature(
        "5.14",
        3,
        ("heads", "head_dim", "theta", "pairing", "rope_heads"),
        {"kv_heads": None, "n_rot": None, "freq_scale": 1, "freq_factors": None, "attn_factor": 1},
        ("freq_factors",),
    ),
    "attention": Signature(
        "5.15",
        3,
        ("state", "heads", "kv_heads", "head_dim", "scale", "causal", "window", "sinks"),
        {"mask": "causal", **dict.fromkeys(("softmax", "softcap", "position_bias", "relative_kv"))},
        ("position_bias", "relative_kv"),
    ),
    "mla_attention": Signature(
        "5.20",
        4,
        (
            *("state", "heads", "kv_rank", "qk_nope", "qk_rope", "v_head_dim", "k_b", "v_b"),
            *("scale", "causal", "window", "sinks"),
        ),
    ),
    "moe_ffn": Signature(
        "5.16",
        1,
        ("router", "experts", "n_experts", "top_k", "gate_norm", "activation"),
        {"scoring": "softmax", "selection_bias": None, "groups": None, "routing": None},
        ("experts", "groups"),
    ),
    "list": Signature("5.17", 1, most_inputs=math.inf),
    "append": Signature("5.17", 2),
    "depth_attend": Signature("5.18", 1, ("weight",), {"eps": 1e-5}, most_inputs=math.inf),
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


def kv_sizes(op: str, sizes: Mapping[str, Any]) -> dict[str, int]:
    """What a `kv` slot has to declare, given its reader's attributes."""
    own = {key: sizes[key] for key in ("window", "sinks")}
    if op == "mla_attention":
        return own | {"kv_heads": 1, "head_dim": sizes["kv_rank"] + sizes["qk_rope"]}
    return own | {key: sizes[key] for key in ("kv_heads", "head_dim")}


def is_per_layer(value: Any) -> bool:
    return isinstance(value, dict) and "per_layer" in value


def varies(members: Mapping[str, Any]) -> bool:
    """Whether a node or a slot has anything that is `per_layer`."""
    return any(is_per_layer(value) for key, value in members.items() if key[:1] != "_")


def entries_of(value: Any) -> list[Any]:
    return value["per_layer"] if is_per_layer(value) else [value]


def in_application(value: Any, application: int) -> Any:
    return value["per_layer"][application] if is_per_layer(value) else value


def attributes_of(node: Mapping[str, Any], application: int) -> dict[str, Any]:
    """Every attribute of a checked node, with the defaults, as one application sees them."""
    signature, found = SIGNATURES[node["op"]], dict[str, Any]()
    for key in signature.attributes:
        value = in_application(node[key], application) if key in node else signature.optional[key]
        found |= members_of(key, value) if key in signature.objects else {key: value}
    return found


def members_of(key: str, value: Any) -> dict[str, Any]:
    """An attribute's members as attributes of their own. A list is the member "values"."""
    given = value if isinstance(value, dict) else {"values": value} if type(value) is list else {}
    members = {f"{key}.{name}": given.get(name) for name in _MEMBERS[key]}
    members[key] = None if given else value
    return {name: tuple(each) if type(each) is list else each for name, each in members.items()}
