"""Llama and Qwen3: attention and a SwiGLU in every layer."""

from __future__ import annotations

from functools import partial

from recir.documents.families.attention import (
    FEED_FORWARD,
    NAMES,
    PROJECTIONS,
    attention,
    common_settings,
    rope_settings,
)
from recir.documents.families.network import Family, Json, Network, biases
from recir.documents.families.settings import Settings


def _transformer(net: Network, is_qwen: bool) -> None:
    net.start_layers()
    net.rmsnorm("attn_norm")
    pairing = "neox" if is_qwen else "interleaved"
    # Only some of Qwen3's layers have its window, and a GGUF file does not say which.
    attention(net, pairing, has_norms=is_qwen, may_slide=net.is_folder or not is_qwen)
    net.add_to_stream()
    net.rmsnorm("ffn_norm")
    if net.settings.count("expert_count", 0, least=0):
        net.experts("renorm")
    else:
        net.swiglu()
    net.add_to_stream()
    net.head()


def _llama_config(config: Settings) -> Json:
    biased = biases(config, "attention_bias", PROJECTIONS) + biases(
        config, "mlp_bias", FEED_FORWARD
    )
    return common_settings(config) | rope_settings(config) | {"biases": biased}


def _qwen3_config(config: Settings) -> Json:
    found = common_settings(config, vocab_size=151936, head_dim=128, max_position_embeddings=32768)
    window = config.count("sliding_window", 4096) * config.switch("use_sliding_window", False)
    first = config.count("max_window_layers", 28, least=0)
    usual = [layer >= first for layer in range(found["block_count"])]
    meanings = {"full_attention": False, "sliding_attention": True}
    slides = config.by_layer("layer_types", usual, meanings)
    if window and not config.is_null("sliding_window"):
        found |= {"attention.sliding_window": window, "sliding_layers": slides}
    return found | rope_settings(config) | {"biases": biases(config, "attention_bias", PROJECTIONS)}


LLAMA = Family(("llama",), "llama", partial(_transformer, is_qwen=False), _llama_config, NAMES)
QWEN3 = Family(("qwen3",), "qwen3", partial(_transformer, is_qwen=True), _qwen3_config, NAMES)
