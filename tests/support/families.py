"""A tiny random model of each family: as transformers runs it, as a folder and as a GGUF file."""

import json

import gguf
import numpy as np
from model_files import write_model
from safetensors.numpy import load_file, save_file

IDS = [5, 0, 39, 17, 17, 2, 8, 30, 1, 22, 9]
SIZES = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
DENSE = SIZES | HEADS | {"intermediate_size": 48}
MAMBA = {"mamba_d_state": 4, "mamba_d_conv": 3}
MAMBA2 = MAMBA | {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_chunk_size": 4}
FACTORS = {
    "embedding_multiplier": 2.5,
    "lm_head_multiplier": 0.5,
    "key_multiplier": 0.7,
    "attention_in_multiplier": 1.3,
    "attention_out_multiplier": 0.9,
    "ssm_in_multiplier": 1.2,
    "ssm_out_multiplier": 0.8,
    "mlp_multipliers": [0.6, 1.4],
    "ssm_multipliers": [0.4, 0.5, 1.5, 2.0, 0.3],
}
GRANITE = {
    **DENSE,
    **MAMBA2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "shared_intermediate_size": 24,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}

# By name: the class in transformers, its settings, and llama.cpp's architecture if that can run it.
MODELS = {
    "llama": ("Llama", DENSE | {"tie_word_embeddings": True}, "llama"),
    "llama3": (
        "Llama",
        DENSE | {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
        "llama",
    ),
    "linear": (
        "Llama",
        DENSE | {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}},
        "llama",
    ),
    "qwen3": (
        "Qwen3",
        DENSE | {"head_dim": 16, "rope_parameters": SCALED | {"rope_type": "yarn"}},
        "qwen3",
    ),
    "sliding": (
        "Qwen3",
        DENSE
        | {"head_dim": 8, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
        None,
    ),
    "falcon_mamba": ("FalconMamba", SIZES | {"state_size": 4, "mixer_rms_eps": 0.01}, None),
    "rwkv4": ("Rwkv", SIZES | {"num_hidden_layers": 3, "rescale_every": 1}, None),
    "lfm2": (
        "Lfm2",
        DENSE
        | {"num_hidden_layers": 5, "full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False},
        "lfm2",
    ),
    "granite": ("GraniteMoeHybrid", GRANITE | {"num_local_experts": 4}, "granitehybrid"),
    "granite_dense": (
        "GraniteMoeHybrid",
        GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
        "granitehybrid",
    ),
    "falcon_h1": (
        "FalconH1",
        {**DENSE, **MAMBA2, **FACTORS, "mamba_d_ssm": 48, "head_dim": 16}
        | {"mamba_rms_norm": True, "mamba_norm_before_gate": False},
        "falcon-h1",
    ),
    "falcon_h1_plain": (
        "FalconH1",
        DENSE | MAMBA2 | {"mamba_d_ssm": 48, "head_dim": 8},
        "falcon-h1",
    ),
    "falcon_h1_biased": (
        "FalconH1",
        {**DENSE, **MAMBA2, **FACTORS, "mamba_d_ssm": 48, "mamba_rms_norm": True}
        | dict.fromkeys(("mamba_proj_bias", "projectors_bias", "attention_bias", "mlp_bias"), True),
        None,
    ),
    "jamba": (
        "Jamba",
        {**DENSE, **MAMBA, "num_hidden_layers": 4, "num_experts": 4}
        | {"attn_layer_period": 3, "attn_layer_offset": 1},
        "jamba",
    ),
    "qwen35": (
        "Qwen3_5",
        {**DENSE, "num_hidden_layers": 4, "head_dim": 32}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 6},
        "qwen35",
    ),
}


def random_model(name):
    import torch
    import transformers

    kind, settings, _ = MODELS[name]
    config = getattr(transformers, f"{kind}{'Text' * (kind == 'Qwen3_5')}Config")
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForCausalLM")(config(**json.loads(json.dumps(settings))))
    for parameter in model.eval().requires_grad_(False).parameters():  # many start as ones or zeros
        parameter += 0.15 * torch.randn_like(parameter)
    for name, parameter in model.named_parameters():
        if "linear_attn.conv1d" in name:  # versions of llama.cpp differ in the norm of a tiny key
            parameter *= 4
    return model


def logits_of(model, ids=IDS):
    import torch

    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def write_rwkv7(folder, width=64, head=32, layers=3, rank=8):
    """As flash-linear-attention saves it, since transformers has no RWKV-7."""
    rng, tensors = np.random.default_rng(0), {}

    def add(name, *shape, mean=0):
        spread = 0.3 if len(shape) != 2 else shape[1] ** -0.5
        tensors[name] = (mean + spread * rng.uniform(-1.7, 1.7, shape)).astype(np.float32)

    norms = ["norm", "layers.0.pre_norm"]
    add("model.embeddings.weight", 40, width), add("lm_head.weight", 40, width)
    for layer in range(layers):
        norms += (f"layers.{layer}.{name}" for name in ("attn_norm", "ffn_norm", "attn.g_norm"))
        attn, ffn = f"model.layers.{layer}.attn.", f"model.layers.{layer}.ffn."
        for key in "rwkvag":
            add(f"{attn}x_{key}", 1, 1, width, mean=0.5)
        for key in "rkvo":
            add(f"{attn}{key}_proj.weight", width, width)
        for key in "wag" + "v" * bool(layer):
            add(f"{attn}{key}_lora.lora.0.weight", rank, width)
            add(f"{attn}{key}_lora.lora.2.weight", width, rank)
            if key != "g":
                add(f"{attn}{key}_lora.lora.2.bias", width)
        add(f"{attn}k_k", width, mean=1), add(f"{attn}k_a", width, mean=1)
        add(f"{attn}r_k", width // head, head), add(f"{ffn}x_k", width, mean=0.5)
        add(f"{ffn}key.weight", 96, width), add(f"{ffn}value.weight", width, 96)
    for name in norms:
        add(f"model.{name}.weight", width, mean=1), add(f"model.{name}.bias", width)
    config = {"model_type": "rwkv7", "vocab_size": 40, "hidden_size": width, "head_dim": head}
    config |= {"num_hidden_layers": layers, "intermediate_size": 96, "norm_eps": 64e-5 / head}
    config |= {f"{key}_low_rank_dim": rank for key in ("decay", "gate", "a", "v")}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def convert(folder, architecture, path):
    """Does to a folder what llama.cpp's converter does. The names are the gguf package's."""
    config = json.loads((folder / "config.json").read_text())
    tensors, keys = load_file(folder / "model.safetensors"), _keys(config)
    keys |= _CONVERTERS[architecture](config, tensors) or {}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stored = gguf.get_tensor_name_map(kind, config["num_hidden_layers"]), {}
    for name, values in tensors.items():
        name = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias")) or name
        values = values[:, 0] if "conv" in name and values.ndim == 3 else values
        values = -np.exp(values) if name.endswith("ssm_a") else values
        if "mamba_n_groups" in config and name.endswith(("ssm_a", "ssm_d", "ssm_norm.weight")):
            values = values.reshape(config["mamba_n_groups"] if "norm" in name else len(values), -1)
        stored[name] = np.ascontiguousarray(values, np.float32)
    keys = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return write_model(path, architecture, keys | {"tokenizer.ggml.model": "none"}, stored)


def _keys(config):
    rope = config.get("rope_parameters", {})
    copied = {
        "vocab_size": "vocab_size",
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "ssm.state_size": "mamba_d_state",
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.group_count": "mamba_n_groups",
        "ssm.time_step_rank": "mamba_n_heads",
    }
    keys = {key: config.get(name) for key, name in copied.items()}
    keys |= {"context_length": 64, "rope.freq_base": rope.get("rope_theta")}
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return keys


def _llama(config, tensors):
    """The two halves of each head of q and k become interleaved pairs."""
    size = config["hidden_size"] // config["num_attention_heads"]
    for name, values in tensors.items():
        if "q_proj" in name or "k_proj" in name:
            halves = values.reshape(-1, 2, size // 2, *values.shape[1:])
            tensors[name] = halves.swapaxes(1, 2).reshape(values.shape)
    if config["rope_parameters"]["rope_type"] == "llama3":
        import transformers

        rates = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"]
        plain = config["rope_parameters"]["rope_theta"] ** -(np.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = plain / rates(transformers.LlamaConfig(**config))[0].numpy()


def _kv_heads(config, attends):
    return {"attention.head_count_kv": [config["num_key_value_heads"] * each for each in attends]}


def _lfm2(config, tensors):
    keys = _kv_heads(config, [kind != "conv" for kind in config["layer_types"]])
    return keys | {"shortconv.l_cache": 3, "attention.layer_norm_rms_epsilon": config["norm_eps"]}


def _granite(config, tensors):
    _llama(config, tensors)
    experts = config["num_local_experts"]
    for name in [name for name in tensors if name.endswith("put_linear.weight")]:
        layer, suffix = name.split(".")[2], "_exps" if "moe" in name else "_shexp" * bool(experts)
        keys = ("gate", "up") if "input" in name else ("down",)
        for key, part in zip(keys, np.split(tensors.pop(name), len(keys), -2), strict=True):
            tensors[f"blk.{layer}.ffn_{key}{suffix}.weight"] = part
    attends = [kind in ("attention", "full_attention") for kind in config["layer_types"]]
    return _kv_heads(config, attends) | {
        "ssm.inner_size": 2 * config["hidden_size"],
        "feed_forward_length": config[
            "intermediate_size" if experts else "shared_intermediate_size"
        ],
        "expert_count": experts,
        "expert_used_count": experts and config["num_experts_per_tok"],
        "expert_shared_feed_forward_length": config["shared_intermediate_size"],
        "rope.scaling.finetuned": config["position_embedding_type"] == "rope",
        "embedding_scale": config["embedding_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "attention.scale": config["attention_multiplier"],
        "logit_scale": config["logits_scaling"],
    }


def _falcon_h1(config, tensors):
    def of(key):
        return config[f"{key}_multiplier"]

    inner, shared = config["mamba_d_ssm"], config["mamba_n_groups"] * config["mamba_d_state"]
    bands = np.repeat(config["ssm_multipliers"], (inner, inner, shared, shared, 4))
    factors = dict(zip(("gate_proj", "down_proj"), config["mlp_multipliers"], strict=True))
    factors |= dict.fromkeys(("q_proj", "v_proj"), of("attention_in"))
    factors |= {"k_proj": of("key") * of("attention_in"), "o_proj": of("attention_out")}
    factors |= {"in_proj": of("ssm_in") * bands[:, None], "out_proj": of("ssm_out")}
    factors |= {"lm_head": of("lm_head"), "embed_tokens": of("embedding")}
    for name in list(tensors):
        values = tensors.pop(name) * factors.get(name.split(".")[-2], 1)
        tensors[f"blk.{name.split('.')[2]}.ffn_norm" if "pre_ff" in name else name] = values
    return {"ssm.inner_size": inner}


def _jamba(config, tensors):
    layers, experts = range(config["num_hidden_layers"]), range(config["num_experts"])
    for layer, key in ((layer, key) for layer in layers[1::2] for key in ("gate", "up", "down")):
        names = (
            f"model.layers.{layer}.feed_forward.experts.{n}.{key}_proj.weight" for n in experts
        )
        tensors[f"blk.{layer}.ffn_{key}_exps.weight"] = np.stack([*map(tensors.pop, names)])
    period, offset = config["attn_layer_period"], config["attn_layer_offset"]
    return _kv_heads(config, [layer % period == offset for layer in layers]) | {
        "ssm.inner_size": 2 * config["hidden_size"],
        "ssm.time_step_rank": config["mamba_dt_rank"],
        "expert_count": len(experts),
        "expert_used_count": config["num_experts_per_tok"],
    }


def _qwen35(config, tensors):
    """A norm's weight gains its 1, and the value heads of one key head move apart."""
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size, inner = config["linear_key_head_dim"], heads * config["linear_value_head_dim"]

    def tiled(values):
        by_head = values.reshape(groups, heads // groups, -1)
        return by_head.swapaxes(0, 1).reshape(values.shape)

    for name in list(tensors):
        values = tensors.pop(name)
        if name.endswith("norm.weight"):
            values = values + ("linear_attn" not in name)
        elif "qkv" in name or "conv1d" in name:
            values = np.concatenate([values[:-inner], tiled(values[-inner:])])
        elif "linear_attn" in name:
            values = tiled(values.T).T if "out_proj" in name else tiled(values)
        name = name.replace("language_model.", "")
        if "post_attention" in name:
            name = f"blk.{name.split('.')[2]}.post_attention_norm.weight"
        tensors[name] = values
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
        "full_attention_interval": 4,
        "rope.dimension_count": config["head_dim"] // 4,
        "rope.dimension_sections": [2, 1, 1, 0],
    }


def _rwkv7(config, tensors):
    for layer in range(config["num_hidden_layers"]):
        ours, theirs = f"model.layers.{layer}.", f"blk.{layer}."
        mixes = [tensors.pop(f"{ours}attn.x_{key}") for key in "rwkvag"]
        tensors[f"{theirs}time_mix_lerp_fused.weight"] = np.stack(mixes)
        renamed = {f"attn.{key}": f"time_mix_{key}.weight" for key in ("k_k", "k_a", "r_k")}
        renamed |= {"ffn.x_k": "channel_mix_lerp_k.weight"}
        renamed |= {f"ffn.{key}.weight": f"channel_mix_{key}.weight" for key in ("key", "value")}
        for key in ("receptance", "key", "value", "output"):
            renamed[f"attn.{key[0]}_proj.weight"] = f"time_mix_{key}.weight"
        for kind in ("weight", "bias"):
            norms = {
                "attn_norm": "attn_norm",
                "ffn_norm": "attn_norm_2",
                "attn.g_norm": "time_mix_ln",
            }
            renamed |= {f"{old}.{kind}": f"{new}.{kind}" for old, new in norms.items()}
        for number, part in enumerate(("2.bias", "0.weight", "2.weight")):
            renamed |= {
                f"attn.{k}_lora.lora.{part}": f"time_mix_{k}{number}.weight" for k in "wavg"
            }
        for old, new in renamed.items():
            if (values := tensors.pop(ours + old, None)) is not None:
                tensors[theirs + new] = values.ravel() if "r_k" in old else values
    for number in range(3):
        tensors[f"blk.0.time_mix_v{number}.weight"] = tensors[f"blk.0.time_mix_a{number}.weight"]
    ranks = ("decay", "iclr", "value_residual_mix", "gate")
    return {f"attention.{key}_lora_rank": config["a_low_rank_dim"] for key in ranks} | {
        "attention.layer_norm_epsilon": config["norm_eps"],
        "attention.head_count": 0,
        "attention.key_length": None,
        "attention.value_length": None,
        "wkv.head_size": config["head_dim"],
    }


_CONVERTERS = {
    "llama": _llama,
    "qwen3": lambda config, tensors: None,
    "lfm2": _lfm2,
    "granitehybrid": _granite,
    "falcon-h1": _falcon_h1,
    "jamba": _jamba,
    "qwen35": _qwen35,
    "rwkv7": _rwkv7,
}
