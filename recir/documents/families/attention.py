"""The attention block, and the settings of its heads and rotary positions."""

from __future__ import annotations

import math
from typing import Any

from recir.documents.families.network import EPS, Json, Network
from recir.documents.families.settings import Settings

# The names that most of transformers' models have.
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{key}": f"self_attn.{key}_proj" for key in "qkv"},
    **{f"attn_{key}_norm": f"self_attn.{key}_norm" for key in "qk"},
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{key}": f"mlp.{key}_proj" for key in ("gate", "up", "down")},
}
PROJECTIONS = "attn_q attn_k attn_v attn_output"
FEED_FORWARD = "ffn_gate ffn_up ffn_down"
_KV_HEADS = "attention.head_count_kv"
_LARGEST_HEAD = 1 << 16
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def attention(
    net: Network,
    pairing: str | None,
    *,
    value: str = "h",
    out: str = "mixed",
    has_norms: bool = False,
    is_gated: bool = False,
    may_slide: bool = False,
    key_factor: float = 1,
) -> None:
    """Adds an attention block.

    `pairing` is rope's in a GGUF file, or None for no rope. A folder's is always neox.
    """
    settings = net.settings
    heads = settings.count("attention.head_count")
    size = settings.count("attention.key_length", net.width // heads)
    settings.choice("attention.value_length", size)
    sizes = {"heads": heads, "kv_heads": _kv_heads(net, heads), "head_dim": size}
    queries, shared = heads * size * (2 if is_gated else 1), sizes["kv_heads"] * size
    parts = {"q": ("attn_q", queries), "k": ("attn_k", shared), "v": ("attn_v", shared)}
    net.projections("attn_qkv", value, **parts)
    net.scaled("k", key_factor)
    if is_gated:
        net.split("q", groups=heads, q=size, gate=size)
    for name in "qk" if has_norms else "":
        net.rmsnorm(f"attn_{name}_norm", name, name, group=size)
    if pairing is not None:
        style = {"pairing": "neox" if net.is_folder else pairing, "rope_heads": "all"}
        net.node("rope", "q k pos", ["q", "k"], **sizes, **style, **_rotation(net, size))
    window: Any = settings.count("attention.sliding_window", 0, least=0) if may_slide else 0
    if net.is_folder and (slides := settings.get("sliding_layers")):
        window = {"per_layer": [window * flag for flag in slides]}
    sizes |= {"window": window, "sinks": 0}
    scale = settings.number("attention.scale", 0) or 1 / math.sqrt(size)
    net.slot("kv", "kv", **sizes, max_len=net.ctx)
    net.node("attention", "q k v", "attended", state="kv", **sizes, scale=scale, causal=True)
    if is_gated:
        net.node("expr", "attended gate", "attended", expr="x * sigmoid(a)")
    net.linear("attn_output", "attended", out)


def attending_layers(net: Network) -> list[bool]:
    """A hybrid has no kv heads in its other layers."""
    counts = net.settings.get(_KV_HEADS)
    if not isinstance(counts, list):
        return [counts != 0] * net.layers
    most = _kv_heads(net, 1)
    return net.settings.by_layer(_KV_HEADS, [True] * net.layers, {0: False, most: True})


def _kv_heads(net: Network, heads: int) -> int:
    counts = net.settings.get(_KV_HEADS)
    if not isinstance(counts, list):
        return net.settings.count(_KV_HEADS, heads)
    if len(used := set(counts) - {0}) > 1:
        raise net.settings.declined(_KV_HEADS)
    return next(iter(used), heads)


def _rotation(net: Network, size: int) -> Json:
    settings = net.settings
    rotated = settings.count("rope.dimension_count", size)
    if rotated > _LARGEST_HEAD:
        raise settings.unusable("rope.dimension_count", f"at most {_LARGEST_HEAD}")
    theta = settings.positive("rope.freq_base", 10000)
    found: Json = {"theta": theta, "n_rot": rotated}
    gain = settings.number("rope.scaling.attn_factor", 1)
    kind = settings.choice(
        "rope.scaling.type", "linear", "none", "yarn", *["llama3"] * net.is_folder
    )
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0)) or 1
    if kind == "linear" and factor != 1:
        found["freq_scale"] = 1 / factor
    elif kind in ("yarn", "llama3"):
        if theta <= 1:
            raise settings.unusable("rope.freq_base", "above 1")
        kept = (_yarn if kind == "yarn" else _llama3)(net, theta, rotated)
        shares = (min(1, max(0, share)) for share in kept)
        found["freq_factors"] = [1 / ((1 - share) / factor + share) for share in shares]
        if kind == "yarn" and not settings.get("rope.scaling.has_own_gain"):
            gain *= 1 + 0.1 * math.log(max(factor, 1))
    if "freq_factors" not in found and net.has("rope_freqs.weight"):
        found["freq_factors"] = net.tensor("rope_freqs.weight")
    return found if gain == 1 else found | {"attn_factor": gain}


def _yarn(net: Network, theta: float, rotated: int) -> list[float]:
    """YaRN's weight of the unscaled frequency for each pair, a linear ramp not yet clamped."""
    original = net.settings.count("rope.scaling.original_context_length", net.ctx)

    def pair_with_rotations(key: str, default: int) -> float:
        turns = net.settings.positive(f"rope.scaling.yarn_{key}", default)
        return rotated * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))

    first = max(math.floor(pair_with_rotations("beta_fast", 32)), 0)
    last = min(math.ceil(pair_with_rotations("beta_slow", 1)), rotated - 1)
    if last < first:  # transformers and llama.cpp disagree about what that means
        raise net.settings.declined("rope.scaling.original_context_length")
    return [1 - (pair - first) / max(last - first, 0.001) for pair in range(rotated // 2)]


def _llama3(net: Network, theta: float, rotated: int) -> list[float]:
    """Llama 3's weight for each pair's frequency, from its rotations in the original context."""
    original = net.settings.count("rope.scaling.original_context_length")
    low, high = net.settings.get("rope.scaling.turns")
    turns = (
        original / (2 * math.pi * theta ** (2 * pair / rotated)) for pair in range(rotated // 2)
    )
    return [(count - low) / max(high - low, 1e-9) for count in turns]


def common_settings(config: Settings, **defaults: Any) -> Json:
    """Reads the sizes of a model with attention. `defaults` has those that differ from Llama's."""

    def count(key: str, default: int) -> int:
        return config.count(key, defaults.get(key, default))

    width, heads = count("hidden_size", 4096), count("num_attention_heads", 32)
    return {
        "vocab_size": count("vocab_size", 32000),
        "embedding_length": width,
        "block_count": config.layers("num_hidden_layers", 32),
        "context_length": count("max_position_embeddings", 2048),
        "attention.head_count": heads,
        _KV_HEADS: count("num_key_value_heads", heads),
        "attention.key_length": count("head_dim", width // heads),
        EPS: config.number("rms_norm_eps", defaults.get("rms_norm_eps", 1e-6)),
        "tied": config.switch("tie_word_embeddings", defaults.get("tie_word_embeddings", False)),
    }


def kv_heads_by_layer(found: Json, attends: list[bool]) -> Json:
    """The setting that tells which layers of a hybrid attend."""
    return {_KV_HEADS: [found[_KV_HEADS] * flag for flag in attends]}


def rope_settings(config: Settings, theta: float = 10000, is_partial: bool = False) -> Json:
    rope = rope_part(config)
    rope.refuse_unread(dict.fromkeys(("full_attention", "sliding_attention")))  # ropes by layer
    if not is_partial:
        rope.choice("partial_rotary_factor", 1)
    kind = rope.choice("type" if rope.get("rope_type") is None else "rope_type", *_ROPE_TYPES)
    found: Json = {
        "rope.freq_base": rope.positive("rope_theta", config.positive("rope_theta", theta))
    }
    if kind == "default":
        return found
    scaling = {"type": kind, "factor": rope.positive("factor")}
    if kind != "linear":
        key, usual = "original_max_position_embeddings", config.get("max_position_embeddings")
        holder = rope if config.get(key) is None else config  # as transformers prefers
        scaling["original_context_length"] = holder.count(key, usual)
    if kind == "llama3":
        scaling["turns"] = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if kind == "yarn":
        rope.refuse_unread({"mscale": None, "mscale_all_dim": None, "truncate": True})
        scaling["yarn_beta_fast"] = rope.positive("beta_fast", 32)
        scaling["yarn_beta_slow"] = rope.positive("beta_slow", 1)
        if rope.get("attention_factor") is not None:
            scaling |= {"attn_factor": rope.positive("attention_factor"), "has_own_gain": True}
    return found | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def rope_part(config: Settings) -> Settings:
    """transformers 4 calls it rope_scaling, and has rope_theta outside it."""
    return config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
