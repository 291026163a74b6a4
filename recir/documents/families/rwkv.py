"""RWKV-4, as transformers saves it, and RWKV-7, as flash-linear-attention and llama.cpp do."""

from __future__ import annotations

import math
from typing import Any

from recir.documents.families.network import Family, Json, Network
from recir.documents.families.settings import Settings
from recir.documents.outline import MAX_POSITIONS
from recir.errors import UsageError

_EPS = "attention.layer_norm_epsilon"
_MIXES = "rwkvag"  # in the order in which RWKV-7 stores them together


def _layernorm(net: Network, stem: str, eps: Any, out: str = "h") -> None:
    tensors = {kind: net.tensor(f"{stem}.{kind}") for kind in ("weight", "bias")}
    net.node("layernorm", "x", out, **tensors, eps=eps)


def _token_shift(net: Network, stem: str, names: str, start: str, end: str) -> None:
    """For each name, a point between `h` and its value at the token before, `last`."""
    net.recurrence(
        stem,
        "last",
        {"c": net.width},
        "h[c]",
        let=["before[c] = held[c]"],
        update=["held[c] = h[c]"],
        readout="y[c] = before[c]",
    )
    net.node("sub", f"{end} {start}", "change")
    for name in names:
        net.node("scale", "change", "part", weight=net.tensor(f"{stem}_lerp_{name}.weight"))
        net.node("add", f"{start} part", f"x{name}")


def _channel_mix(net: Network) -> None:
    net.linear("channel_mix_key", "xk", "hidden")
    net.node("expr", "hidden", "hidden", expr="relu(x) * relu(x)")
    net.linear("channel_mix_value", "hidden", "mixed")


def _project(net: Network) -> None:
    for stem in ("receptance", "key", "value"):
        net.linear(f"time_mix_{stem}", f"x{stem[0]}", stem[0])


def _rwkv4(net: Network) -> None:
    """transformers halves the stream after every few layers, which weighs on a norm's eps alone."""
    eps, period = net.settings.number(_EPS), net.settings.get("rescale_every_n_layers")
    gains = [4.0 ** min(layer // period if period else 0, 60) for layer in range(net.layers + 1)]
    by_layer = {"per_layer": [eps * gain for gain in gains[:-1]]}
    _layernorm(net, "token_embd_norm", eps, "x")
    net.start_layers()
    _layernorm(net, "attn_norm", by_layer)
    _token_shift(net, "time_mix", "kvr", "last", "h")
    _project(net)
    net.recurrence(
        "wkv",
        "y",
        {"c": net.settings.count("wkv.size")},
        "r[c] k[c] v[c]",
        weights={"decay[c]": "time_mix_decay.weight", "first[c]": "time_mix_first.weight"},
        init=["top[c] = -1e38"],
        let=[
            "own[c] = k[c] + first[c]",
            "older[c] = exp(top[c] - max(top[c], own[c]))",
            "newer[c] = exp(own[c] - max(top[c], own[c]))",
            "mean[c] = (older[c] * num[c] + newer[c] * v[c]) / (older[c] * den[c] + newer[c])",
            "faded[c] = top[c] - exp(decay[c])",
            "kept[c] = exp(faded[c] - max(faded[c], k[c]))",
            "fed[c] = exp(k[c] - max(faded[c], k[c]))",
        ],
        update=[
            "num[c] = kept[c] * num[c] + fed[c] * v[c]",
            "den[c] = kept[c] * den[c] + fed[c]",
            "top[c] = max(faded[c], k[c])",
        ],
        readout="y[c] = sigmoid(r[c]) * mean[c]",
    )
    net.linear("time_mix_output", "y", "mixed")
    net.add_to_stream()
    _layernorm(net, "attn_norm_2", by_layer)
    _token_shift(net, "channel_mix", "kr", "last", "h")
    _channel_mix(net)
    net.linear("channel_mix_receptance", "xr", "r")
    net.node("expr", "x r mixed", "x", expr="x + sigmoid(a) * b")
    net.start_head()
    _layernorm(net, "output_norm", 1e-5 * gains[-1])
    net.logits()


def _sizes(config: Settings, vocab: int, width: int, layers: int, eps: str) -> Json:
    return {
        "vocab_size": config.count("vocab_size", vocab),
        "embedding_length": config.count("hidden_size", width),
        "block_count": config.layers("num_hidden_layers", layers),
        "context_length": MAX_POSITIONS,
        _EPS: config.number(eps, 1e-5),
        "tied": config.switch("tie_word_embeddings", False),
    }


def _rwkv4_config(config: Settings) -> Json:
    found = _sizes(config, vocab=50277, width=4096, layers=32, eps="layer_norm_epsilon")
    return found | {
        "wkv.size": config.count("attention_hidden_size", found["embedding_length"]),
        "rescale_every_n_layers": config.count("rescale_every", 6, least=0),
    }


_PROJECTIONS = ("receptance", "key", "value")
_RWKV4_NAMES = {
    "token_embd": "embeddings",
    "token_embd_norm": "blocks.0.pre_ln",
    "output_norm": "ln_out",
    "output": "head",
    "attn_norm": "ln1",
    "attn_norm_2": "ln2",
    **{f"time_mix_{key}.weight": f"attention.time_{key}" for key in ("decay", "first")},
    **{f"time_mix_{key}": f"attention.{key}" for key in (*_PROJECTIONS, "output")},
    **{f"time_mix_lerp_{key[0]}.weight": f"attention.time_mix_{key}" for key in _PROJECTIONS},
    **{f"channel_mix_{key}": f"feed_forward.{key}" for key in _PROJECTIONS},
    **{f"channel_mix_lerp_{key[0]}.weight": f"feed_forward.time_mix_{key}" for key in _PROJECTIONS},
}
RWKV4 = Family(
    ("rwkv",), None, _rwkv4, _rwkv4_config, _RWKV4_NAMES, prefixes=("rwkv.",), layer="blocks.{i}."
)


def _rwkv7(net: Network) -> None:
    def low_rank(name: str, out: str, activation: str | None = None) -> None:
        net.linear(f"time_mix_{name}1", f"x{name}", "low")
        if activation:
            net.node("expr", "low", "low", expr=f"{activation}(x)")
        bias = None if name == "g" else net.tensor(f"time_mix_{name}0.weight")
        net.node("linear", "low", out, weight=net.tensor(f"time_mix_{name}2.weight"), bias=bias)

    def towards_first_value() -> None:
        low_rank("v", "share")
        net.node("expr", "v first share", "v", expr="x + (a - x) * sigmoid(b)")

    eps, size = net.settings.number(_EPS), net.settings.count("wkv.head_size")
    if net.width % size:
        raise UsageError(f"the model's {net.width} channels do not divide into heads of {size}")
    # The first layer has no use for these, and llama.cpp's converter fills them in all the same.
    net.tensors.ignore(lambda name: name.startswith(_UNUSED))
    _layernorm(net, "token_embd_norm", eps, "x")
    net.start_layers()
    _layernorm(net, "attn_norm", eps)
    _token_shift(net, "time_mix", _MIXES, "h", "last")
    _project(net)
    is_first = [layer == 0 for layer in range(net.layers)]
    net.either(is_first, lambda: net.node("expr", "v", "first", expr="x"), towards_first_value)
    low_rank("w", "w", "tanh")
    low_rank("a", "a")
    low_rank("g", "g", "sigmoid")
    gains = {f"{key}[h,n]": f"time_mix_{key}.weight" for key in ("k_k", "k_a", "r_k")}
    spread = f"sum(p, centred[h,p] * centred[h,p]) / {size}"
    net.recurrence(
        "wkv",
        "y",
        {"h": net.width // size, "n": size, "p": size},
        "r[h,n] w[h,n] k[h,n] v[h,p] a[h,n] g[h,p]",
        weights=gains | {"gain[h,p]": "time_mix_ln.weight", "bias[h,p]": "time_mix_ln.bias"},
        let=[
            f"kept[h,n] = exp(-{math.exp(-0.5)!r} * sigmoid(w[h,n]))",
            "rate[h,n] = sigmoid(a[h,n])",
            "raw[h,n] = k[h,n] * k_k[h,n]",
            "length[h] = max(sqrt(sum(n, raw[h,n] * raw[h,n])), 1e-12)",
            "unit[h,n] = raw[h,n] / length[h]",
            "erased[h,n] = unit[h,n] * rate[h,n]",
            "key[h,n] = k[h,n] * (1 + (rate[h,n] - 1) * k_a[h,n])",
            "seen[h,p] = sum(n, s[h,n,p] * unit[h,n])",
            "next[h,n,p] = s[h,n,p] * kept[h,n] - erased[h,n] * seen[h,p] + key[h,n] * v[h,p]",
            "read[h,p] = sum(n, next[h,n,p] * r[h,n])",
            f"mean[h] = sum(p, read[h,p]) / {size}",
            "centred[h,p] = read[h,p] - mean[h]",
            f"deviation[h] = sqrt({spread} + {size * eps if net.is_folder else 64e-5!r})",
            "bonus[h] = sum(n, r[h,n] * key[h,n] * r_k[h,n])",
        ],
        update=["s[h,n,p] = next[h,n,p]"],
        readout="y[h,p] = (centred[h,p] / deviation[h] * gain[h,p] + bias[h,p] "
        "+ bonus[h] * v[h,p]) * g[h,p]",
    )
    net.linear("time_mix_output", "y", "mixed")
    net.add_to_stream()
    _layernorm(net, "attn_norm_2", eps)
    _token_shift(net, "channel_mix", "k", "h", "last")
    _channel_mix(net)
    net.add_to_stream()
    net.start_head()
    _layernorm(net, "output_norm", eps)
    net.logits()


def _rwkv7_config(config: Settings) -> Json:
    found = _sizes(config, vocab=32000, width=2048, layers=24, eps="norm_eps")
    width, heads = found["embedding_length"], config.get("num_heads")
    config.choice("hidden_act", "sqrelu")
    config.choice("value_dim", width, [width] * found["block_count"])
    config.refuse_unread({"attn": None, "norm_first": True, "norm_bias": True})
    size = config.count("head_dim", width // config.count("num_heads") if heads else 64)
    return found | {"wkv.head_size": size}


_UNUSED = (*(f"blk.0.time_mix_v{n}." for n in range(3)), "model.layers.0.attn.v_lora.")
_RWKV7_NAMES = {
    "token_embd": "embeddings",
    "token_embd_norm": "layers.0.pre_norm",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm_2": "ffn_norm",
    "time_mix_ln": "attn.g_norm",
    **{f"time_mix_{key}": f"attn.{key[0]}_proj" for key in (*_PROJECTIONS, "output")},
    **{f"time_mix_{key}.weight": f"attn.{key}" for key in ("k_k", "k_a", "r_k")},
    **{
        f"time_mix_lerp_{key}.weight": f"attn.x_{key}|attn.x_x:{n}/6"
        for n, key in enumerate(_MIXES)
    },
    **{
        f"time_mix_{key}{n}.weight": f"attn.{key}_lora.lora.{part}"
        for key in "wavg"
        for n, part in enumerate(("2.bias", "0.weight", "2.weight"))
    },
    "channel_mix_lerp_k.weight": "ffn.x_k",
    **{f"channel_mix_{key}": f"ffn.{key}" for key in ("key", "value")},
}
_FUSED = {
    f"time_mix_lerp_{key}.weight": f"time_mix_lerp_fused.weight:{n}/6"
    for n, key in enumerate(_MIXES)
}
RWKV7 = Family(("rwkv7",), "rwkv7", _rwkv7, _rwkv7_config, _RWKV7_NAMES, _FUSED)
