"""Qwen3.5's text model: a gated delta rule in most layers, and gated attention in the rest."""

from __future__ import annotations

import math
from functools import partial

from recir.documents.families.attention import (
    NAMES,
    PROJECTIONS,
    attention,
    common_settings,
    rope_part,
    rope_settings,
)
from recir.documents.families.mamba import decay_rate, softplus, ssm_sizes
from recir.documents.families.network import Family, Json, Network, biases
from recir.documents.families.settings import Settings
from recir.errors import UsageError

_RECURRENT = "attention.recurrent_layers"


def _qwen35(net: Network) -> None:
    settings, stored = net.settings, net.layers
    recurs = settings.by_layer(_RECURRENT, _usual(settings, stored), {True: True, False: False})
    # A GGUF file counts the layers that draft further tokens, which have no part in the logits.
    net.layers -= min(settings.count("nextn_predict_layers", 0, least=0), stored - 1)
    drafts = tuple(f"blk.{layer}." for layer in range(net.layers, stored))
    net.tensors.ignore(lambda name: name.startswith(drafts))
    net.start_layers()
    net.rmsnorm("attn_norm")
    attend = partial(attention, net, "neox", has_norms=True, is_gated=True)
    net.either(recurs, partial(_gated_delta_rule, net), attend)
    net.add_to_stream()
    net.rmsnorm("ffn_norm")
    net.swiglu()
    net.add_to_stream()
    net.head()


def _usual(settings: Settings, layers: int) -> list[bool]:
    period = settings.count("full_attention_interval", 4)
    return [(layer + 1) % period != 0 for layer in range(layers)]


def _gated_delta_rule(net: Network) -> None:
    (inner, size, heads, taps), groups = ssm_sizes(net), net.settings.count("ssm.group_count")
    if inner % heads or heads % groups:
        raise UsageError(f"the model's {heads} value heads do not divide among {groups} key heads")
    channels = 2 * groups * size + inner
    net.projections("attn_qkv_gate", "h", qkv=("attn_qkv", channels), z=("attn_gate", inner))
    net.projections("ssm_beta_alpha", "h", b=("ssm_beta", heads), dt=("ssm_alpha", heads))
    net.convolution("ssm_conv1d", "qkv", channels, taps)
    net.node("silu", "qkv", "qkv")
    net.split("qkv", q=groups * size, k=groups * size, v=inner)
    h = "g,r" if net.is_folder else "r,g"  # llama.cpp's converter reorders the value heads
    net.recurrence(
        "ssm",
        "y",
        {"g": groups, "r": heads // groups, "p": inner // heads, "n": size},
        f"q[g,n] k[g,n] v[{h},p] b[{h}] dt[{h}]",
        weights={f"A[{h}]": "ssm_a", f"bias[{h}]": "ssm_dt.bias"},
        let=[
            *(f"{x}_norm[g] = sqrt(sum(n, {x}[g,n] * {x}[g,n]) + 1e-6)" for x in "qk"),
            f"query[g,n] = q[g,n] / q_norm[g] / {math.sqrt(size)!r}",
            "key[g,n] = k[g,n] / k_norm[g]",
            f"biased[{h}] = dt[{h}] + bias[{h}]",
            *softplus(f"biased[{h}]", h),
            f"kept[{h}] = exp(delta[{h}] * {decay_rate(net, f'A[{h}]')})",
            f"seen[{h},p] = sum(n, s[{h},n,p] * key[g,n]) * kept[{h}]",
            f"fed[{h},p] = (v[{h},p] - seen[{h},p]) * sigmoid(b[{h}])",
        ],
        update=[f"s[{h},n,p] = s[{h},n,p] * kept[{h}] + key[g,n] * fed[{h},p]"],
        readout=f"y[{h},p] = sum(n, s[{h},n,p] * query[g,n])",
    )
    net.rmsnorm("ssm_norm", "y", "y", group=inner // heads, weight_offset=0)
    net.node("expr", "y z", "y", expr="x * (a * sigmoid(a))")
    net.linear("ssm_out", "y", "mixed")


def _config(config: Settings) -> Json:
    found = common_settings(
        config,
        vocab_size=248320,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=32768,
    )
    config.choice("attn_output_gate", True)
    config.choice("output_gate_type", "silu", "swish")
    key = "partial_rotary_factor"
    rotated = rope_part(config).positive(key, config.positive(key, 0.25))
    meanings = {"linear_attention": True, "full_attention": False}
    heads = config.count("linear_num_value_heads", 32)
    found |= rope_settings(config, is_partial=True)
    return found | {
        _RECURRENT: config.by_layer("layer_types", _usual(config, found["block_count"]), meanings),
        "rope.dimension_count": int(found["attention.key_length"] * rotated),
        "ssm.inner_size": heads * config.count("linear_value_head_dim", 128),
        "ssm.state_size": config.count("linear_key_head_dim", 128),
        "ssm.time_step_rank": heads,
        "ssm.group_count": config.count("linear_num_key_heads", 16),
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim", 4),
        "norms_are_offset": True,
        "biases": biases(config, "attention_bias", PROJECTIONS),
    }


_MIXER = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
QWEN35 = Family(
    ("qwen3_5", "qwen3_5_text"),
    "qwen35",
    _qwen35,
    _config,
    NAMES | {role: f"linear_attn.{name}" for role, name in _MIXER.items()},
    {"ffn_norm": "post_attention_norm"},
    prefixes=("model.language_model.", "language_model.", "model."),
)
