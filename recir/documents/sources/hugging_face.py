"""Folders as `transformers` saves them. A key that config.json lacks has its default there."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from recir.documents.families import BY_MODEL_TYPE
from recir.documents.families.naming import NamedTensors
from recir.documents.families.network import Family, Network
from recir.documents.families.settings import Settings
from recir.documents.outline import DeclinedError
from recir.errors import UsageError, worded
from recir.formats.source import TensorSource
from recir.frontends import language
from recir.frontends.language.report import shown

_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
# A family that does not read one of these settings is right only if it has this value.
_NEUTRAL = {
    **dict.fromkeys(("sliding_window", "clip_qkv", "per_layer_config", "attention_chunk_size")),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping")),
    **dict.fromkeys(("alibi", "rope_interleaved", "use_bidirectional_attention"), False),
    **dict.fromkeys(("is_causal", "mamba_use_mlp"), True),
    "partial_rotary_factor": 1,
}


class Config(NamedTuple):
    model_type: str
    family: Family
    settings: Settings  # by llama.cpp's keys


def config_beside(path: str) -> Path | None:
    """The config.json of a folder, given the folder, that file, or its safetensors weights."""
    if os.path.isdir(path):
        config = Path(path, _CONFIG)
    elif os.path.isfile(path) and path.endswith((".safetensors", ".safetensors.index.json")):
        config = Path(path).with_name(_CONFIG)
    elif os.path.basename(path) == _CONFIG:
        config = Path(path)
    else:
        return None
    return config if os.path.isfile(config) else None


def read_object(path: Path) -> dict[str, Any]:
    values = language.read_json(path)
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return values


def read_config(path: Path) -> Config:
    """Refuses what recir does not implement, before any weights are looked for."""
    values = read_object(path)
    name = values.get("model_type")
    if name is None and "d_model" in values:
        raise DeclinedError(
            f"{path} is in the layout of the mamba_ssm package; recir opens that of transformers, "
            'whose repositories often end in "-hf"'
        )
    if not isinstance(name, str) or name not in BY_MODEL_TYPE:
        found = "no model_type" if name is None else f"the model_type {shown(name)}"
        raise DeclinedError(f"{path} has {found}; recir opens {', '.join(BY_MODEL_TYPE)}")
    if values.get("quantization_config") is not None:
        raise DeclinedError(f"{path} has a quantization_config; recir reads quantised GGUF alone")
    if isinstance(text := values.get("text_config"), dict):  # of a model that takes images too
        values = text | {key: values[key] for key in values.keys() & {"tie_word_embeddings"}}
    config, family = Settings(values, str(path)), BY_MODEL_TYPE[name]
    settings = Settings(family.read_config(config), str(path))
    config.refuse_unread(_NEUTRAL, hidden_act=("silu", "swish"))
    return Config(name, family, settings)


def document_of(config: Config, file: TensorSource) -> tuple[dict[str, Any], TensorSource]:
    """The document, and the tensors that it names."""
    name, family, settings = config
    # A model that was saved without its head has no prefix.
    prefix = next(
        (prefix for prefix in family.prefixes if any(n.startswith(prefix) for n in file.names)), ""
    )
    tensors = NamedTensors(file, family.folder_names, prefix, family.layer)
    net = Network(settings, tensors, is_folder=True)
    family.define(net)
    # Another module, such as a value head, has no part in the logits. Nor has a cached table.
    own = prefix, f"{family.folder_names['output']}."
    tensors.ignore(lambda each: not each.startswith(own) or each.endswith("rotary_emb.inv_freq"))
    tensors.refuse_unread(f"the {name} of {net.layers} layers in {settings.origin}")
    return net.document(name, settings.count("vocab_size")), tensors


def refuse_adapter(folder: Path) -> None:
    if (folder / _ADAPTER).is_file():
        raise DeclinedError(
            f"{folder} has an {_ADAPTER}, and recir would run the model without that adapter; "
            "merge it into the weights, or "
            + worded("pass the weights to run as weights=", "name those to run with --weights")
        )
