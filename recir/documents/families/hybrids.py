"""LFM2, Granite's hybrid, Falcon-H1 and Jamba, which mix attention with a recurrence."""

from __future__ import annotations

from functools import partial

from recir.documents.families.attention import (
    FEED_FORWARD,
    NAMES,
    PROJECTIONS,
    attending_layers,
    attention,
    common_settings,
    kv_heads_by_layer,
    rope_settings,
)
from recir.documents.families.mamba import dt_limits, dt_rank, mamba, mamba2, mixer_names
from recir.documents.families.network import EPS, Family, Json, Network, biases
from recir.documents.families.settings import Settings

_PARTS = ("gate", "up", "down")


def _lfm2(net: Network) -> None:
    def short_convolution() -> None:
        net.linear("shortconv.in_proj", "h", "projected")
        net.split("projected", B=net.width, C=net.width, u=net.width)
        net.node("mul", "B u", "u")
        net.convolution("shortconv.conv", "u", net.width, net.settings.count("shortconv.l_cache"))
        net.node("mul", "C u", "y")
        net.linear("shortconv.out_proj", "y", "mixed")

    net.start_layers()
    net.rmsnorm("attn_norm")
    attend = partial(attention, net, "neox", has_norms=True, may_slide=True)
    net.either(attending_layers(net), attend, short_convolution)
    net.add_to_stream()
    net.rmsnorm("ffn_norm")
    net.swiglu()
    net.add_to_stream()
    net.head()


def _lfm2_config(config: Settings) -> Json:
    found = common_settings(
        config,
        vocab_size=65536,
        hidden_size=2560,
        num_key_value_heads=8,
        max_position_embeddings=128000,
        tie_word_embeddings=True,
    )
    layers = range(found["block_count"])
    if not isinstance(listed := config.get("full_attn_idxs", layers), list | range):
        raise config.unusable("full_attn_idxs", "a list of layers")
    meanings = {"full_attention": True, "conv": False}
    attends = config.by_layer("layer_types", [layer in listed for layer in layers], meanings)
    found |= kv_heads_by_layer(found, attends) | rope_settings(config, 1e6)
    return found | {
        EPS: config.number("norm_eps", 1e-5),
        "shortconv.l_cache": config.count("conv_L_cache", 3),
        "tied": config.switch("tie_embedding", found["tied"]),
        "biases": biases(
            config, "conv_bias", "shortconv.in_proj shortconv.conv shortconv.out_proj"
        ),
    }


_LFM2_NAMES = NAMES | {
    "output_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{key}_norm": f"self_attn.{key}_layernorm" for key in "qk"},
    **{f"shortconv.{key}": f"conv.{key}" for key in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    **{f"ffn_{key}": f"feed_forward.w{n}" for key, n in zip(_PARTS, "132", strict=True)},
}
LFM2 = Family(
    ("lfm2",), "lfm2", _lfm2, _lfm2_config, _LFM2_NAMES, {"output_norm": "token_embd_norm"}
)


def _granite(net: Network) -> None:
    settings = net.settings
    residual = settings.number("residual_scale", 0) or 1
    pairing = "interleaved" if settings.switch("rope.scaling.finetuned", True) else None
    net.scaled("x", settings.number("embedding_scale", 0) or 1)
    net.start_layers()
    net.rmsnorm("attn_norm")
    net.either(attending_layers(net), partial(attention, net, pairing), partial(mamba2, net))
    net.add_to_stream(residual)
    net.rmsnorm("ffn_norm")
    if settings.count("expert_count", 0, least=0):
        net.experts("renorm")
        if net.is_folder or net.has("ffn_up_shexp.weight"):
            net.swiglu("_shexp", "shared")
            net.node("add", "mixed shared", "mixed")
    else:
        net.swiglu()
    net.add_to_stream(residual)
    net.head(1 / (settings.number("logit_scale", 0) or 1))


def _granite_config(config: Settings) -> Json:
    found = common_settings(config)
    meanings = {
        "attention": True,
        "full_attention": True,
        "mamba": False,
        "linear_attention": False,
    }
    attends = config.by_layer("layer_types", [False] * found["block_count"], meanings)
    experts = config.count("num_local_experts", 8, least=0)
    found |= (
        kv_heads_by_layer(found, attends) | rope_settings(config) | _mamba2_settings(config, found)
    )
    return found | {
        "rope.scaling.finetuned": config.get("position_embedding_type") == "rope",
        "embedding_scale": config.positive("embedding_multiplier", 1),
        "residual_scale": config.positive("residual_multiplier", 1),
        "attention.scale": config.positive("attention_multiplier", 1),
        "logit_scale": config.positive("logits_scaling", 1),
        "expert_count": experts,
        "expert_used_count": experts and config.count("num_experts_per_tok", 2),
        "biases": _mamba_biases(config) + biases(config, "attention_bias", PROJECTIONS),
    }


def _mamba2_settings(config: Settings, found: Json) -> Json:
    return {
        "ssm.inner_size": config.count("mamba_expand", 2) * found["embedding_length"],
        "ssm.state_size": config.count("mamba_d_state", 256),
        "ssm.conv_kernel": config.count("mamba_d_conv", 4),
        "ssm.time_step_rank": config.count("mamba_n_heads", 128),
        "ssm.group_count": config.count("mamba_n_groups", 1),
        "ssm.dt_limits": dt_limits(config),
    }


def _mamba_biases(config: Settings, projections: str = "ssm_in ssm_out") -> list[str]:
    convolution = biases(config, "mamba_conv_bias", "ssm_conv1d", True)
    return convolution + biases(config, "mamba_proj_bias", projections)


def _fused(suffix: str, gate_and_up: list[str], down: list[str]) -> dict[str, str]:
    """The names of a SwiGLU whose gate and up are the two halves of one tensor."""
    halves = ([f"{name}:{half}/2" for name in gate_and_up] for half in (0, 1))
    pairs = zip(_PARTS, (*halves, down), strict=True)
    return {f"ffn_{key}{suffix}.weight": "|".join(names) for key, names in pairs}


_SHARED = ["shared_mlp.input_linear.weight"], ["shared_mlp.output_linear.weight"]
_GRANITE_NAMES = {
    **NAMES,
    **mixer_names("mamba"),
    **_fused("", *_SHARED),
    **_fused("_shexp", *_SHARED),
    **_fused(
        "_exps",
        ["block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"],
        ["block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"],
    ),
    "ffn_gate_inp": "block_sparse_moe.router.layer|block_sparse_moe.router",
}
GRANITE = Family(("granitemoehybrid",), "granitehybrid", _granite, _granite_config, _GRANITE_NAMES)

# llama.cpp's converter multiplies these into the weights.
_FALCON_FACTORS = (
    "embedding",
    "lm_head",
    "key",
    "attention_in",
    "attention_out",
    "ssm_in",
    "ssm_out",
)


def _falcon_h1(net: Network) -> None:
    """Each layer has both mixers, side by side."""
    factors = dict.fromkeys((*_FALCON_FACTORS, "gate", "down"), 1)
    factors |= net.settings.get("factors") if net.is_folder else {}
    net.scaled("x", factors["embedding"])
    net.start_layers()
    net.rmsnorm("attn_norm")
    norm = net.settings.get("ssm.norm") if net.is_folder else "after" * net.has("ssm_norm.weight")
    mamba2(net, net.scaled("h", factors["ssm_in"], "fed"), norm)
    value = net.scaled("h", factors["attention_in"], "fed")
    attention(net, "neox", value=value, out="attended", key_factor=factors["key"])
    net.scaled("mixed", factors["ssm_out"])
    net.scaled("attended", factors["attention_out"])
    net.node("add", "mixed attended", "mixed")
    net.add_to_stream()
    net.rmsnorm("ffn_norm")
    net.swiglu(gate_factor=factors["gate"])
    net.add_to_stream(factors["down"])
    net.head(factors["lm_head"])


def _falcon_h1_config(config: Settings) -> Json:
    found = common_settings(
        config,
        vocab_size=128000,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
    )
    found |= rope_settings(config) | _mamba2_settings(config, found)
    factors = {key: config.number(f"{key}_multiplier", 1) for key in _FALCON_FACTORS}
    factors["gate"], factors["down"] = config.numbers("mlp_multipliers", 2)
    place = "before" if config.switch("mamba_norm_before_gate", True) else "after"
    return found | {
        "ssm.inner_size": config.count("mamba_d_ssm", found["ssm.inner_size"]),
        "ssm.factors": config.numbers("ssm_multipliers", 5),
        "ssm.norm": place if config.switch("mamba_rms_norm", False) else None,
        "factors": factors,
        "biases": _mamba_biases(config, "ssm_in")
        + biases(config, "projectors_bias", "ssm_out")
        + biases(config, "attention_bias", PROJECTIONS)
        + biases(config, "mlp_bias", FEED_FORWARD),
    }


_FALCON_NAMES = {
    **NAMES,
    **mixer_names("mamba"),
    **{f"ffn_{key}": f"feed_forward.{key}_proj" for key in _PARTS},
    "ffn_norm": "pre_ff_layernorm",
    "output_norm": "final_layernorm",
}
FALCON_H1 = Family(
    ("falcon_h1",),
    "falcon-h1",
    _falcon_h1,
    _falcon_h1_config,
    _FALCON_NAMES,
    {"ffn_norm.weight": "ffn_norm|ffn_norm.weight"},
)


def _jamba(net: Network) -> None:
    def normalise(value: str) -> None:
        net.rmsnorm(f"ssm_{value.lower()}_norm", value, value)

    net.start_layers()
    net.rmsnorm("attn_norm")
    net.either(attending_layers(net), partial(attention, net, None), partial(mamba, net, normalise))
    net.add_to_stream()
    net.rmsnorm("ffn_norm")
    routed = [net.tensors.has("ffn_gate_inp.weight", layer) for layer in range(net.layers)]
    routed = net.settings.get("routed_layers") if net.is_folder else routed
    net.either(routed, partial(net.experts, "raw"), net.swiglu)
    net.add_to_stream()
    net.head()


def _jamba_config(config: Settings) -> Json:
    found = common_settings(
        config, vocab_size=65536, num_key_value_heads=8, max_position_embeddings=262144
    )

    def periodic(kind: str, period: int, offset: int) -> list[bool]:
        period = config.count(f"{kind}_layer_period", period)
        offset = config.count(f"{kind}_layer_offset", offset, least=0)
        return [layer % period == offset for layer in range(found["block_count"])]

    experts, width = config.count("num_experts", 16), found["embedding_length"]
    found |= kv_heads_by_layer(found, periodic("attn", 8, 4))
    return found | {
        "ssm.inner_size": config.count("mamba_expand", 2) * width,
        "ssm.state_size": config.count("mamba_d_state", 16),
        "ssm.conv_kernel": config.count("mamba_d_conv", 4),
        "ssm.time_step_rank": dt_rank(config, "mamba_dt_rank", width),
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", 2),
        "routed_layers": [flag and experts > 1 for flag in periodic("expert", 2, 1)],
        "biases": _mamba_biases(config),
    }


_JAMBA_NAMES = _FALCON_NAMES | {
    "ffn_gate_inp": "feed_forward.router",
    **{
        f"ffn_{key}_exps.weight": f"feed_forward.experts.*.{key}_proj.weight"
        f"|feed_forward.experts.{fused}"
        for key, fused in zip(
            _PARTS, ("gate_up_proj:0/2", "gate_up_proj:1/2", "down_proj"), strict=True
        )
    },
}
JAMBA = Family(("jamba",), "jamba", _jamba, _jamba_config, _JAMBA_NAMES)
