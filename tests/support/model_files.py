"""Writes whole models as their files: with a document, or as llama.cpp's converter would."""

import json
import re

import gguf
import numpy as np

_ROLES = {
    "norm": "attn_norm",
    "mixer.in_proj": "ssm_in",
    "mixer.conv1d": "ssm_conv1d",
    "mixer.x_proj": "ssm_x",
    "mixer.dt_proj": "ssm_dt",
    "mixer.norm": "ssm_norm",
    "mixer.out_proj": "ssm_out",
}
_OTHERS = {
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
    "mixer.dt_bias": "ssm_dt.bias",
    "backbone.embeddings.weight": "token_embd.weight",
    "backbone.norm_f.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}


def write_model(path, architecture, keys, tensors, stored="F32"):
    """An integer key is a uint32. `stored` is the type of the matrices that can have it."""
    writer = gguf.GGUFWriter(path, architecture)
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in keys.items():
        adders[type(value)](key, value)
    for name, values in tensors.items():
        narrow = values.ndim == 2 and values.shape[1] % 32 == 0 and "norm" not in name
        kind = gguf.GGMLQuantizationType[stored if narrow else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_document(path, document, tensors, architecture="paperkiln", **keys):
    """A key that is None is left out."""
    numbers = document["block"].get("weight_index", {}).get("per_layer")
    count = max(numbers) + 1 if numbers else document["block"]["repeat"]
    keys = {"ir": json.dumps(document), "ir_version": 1, "block_count": count, **keys}
    keys = {f"paperkiln.{key}": value for key, value in keys.items() if value is not None}
    return write_model(path, architecture, keys, tensors)


def write_converted(path, model, stored="F32", more=()):
    """A Mamba, Falcon Mamba or Mamba-2 of transformers, and `more` tensors by name."""
    config, tensors = model.config, dict(more)
    family = "mamba2" if config.model_type == "mamba2" else "mamba"
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        layer, rest = re.fullmatch(r"(?:backbone\.layers\.(\d+)\.)?(.*)", name).groups()
        role, _, kind = rest.rpartition(".")
        stem = _OTHERS.get(rest) or f"{_ROLES[role]}.{kind}"
        if stem in ("ssm_a", "ssm_d") and family == "mamba2":
            values = values[:, None]
        elif stem == "ssm_norm.weight":
            values = values.reshape(config.n_groups, -1)
        elif stem == "ssm_conv1d.weight":
            values = values[:, 0]
        stored_name = stem if layer is None else f"blk.{layer}.{stem}"
        tensors[stored_name] = -np.exp(values) if stem == "ssm_a" else values
    keys = {
        "context_length": 2**20,
        "embedding_length": config.hidden_size,
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "block_count": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "ssm.conv_kernel": config.conv_kernel,
        "ssm.inner_size": config.expand * config.hidden_size,
        "ssm.state_size": config.state_size,
        "attention.layer_norm_rms_epsilon": config.layer_norm_epsilon,
    }
    if family == "mamba2":
        keys |= {"ssm.time_step_rank": config.num_heads, "ssm.group_count": config.n_groups}
    else:
        keys["ssm.time_step_rank"] = config.time_step_rank
        keys["ssm.dt_b_c_rms"] = config.model_type == "falcon_mamba"
    keys = {f"{family}.{key}": value for key, value in keys.items()}
    return write_model(path, family, keys | {"tokenizer.ggml.model": "none"}, tensors, stored)
