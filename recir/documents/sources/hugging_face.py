"""Folders as `transformers` saves them. A key that config.json lacks has its default there."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from recir.documents.outline import MAX_POSITIONS, DeclinedError
from recir.documents.sources.mamba import Mamba
from recir.documents.sources.settings import Settings
from recir.documents.sources.unread import refuse_unread
from recir.errors import UsageError
from recir.formats.source import TensorSource
from recir.frontends import language
from recir.frontends.language.report import shown

_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
_DEFAULTS = {
    "mamba": {"vocab_size": 50280, "hidden_size": 768, "state_size": 16, "num_hidden_layers": 32},
    "mamba2": {
        "vocab_size": 32768,
        "hidden_size": 4096,
        "state_size": 128,
        "num_hidden_layers": 64,
    },
}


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


def read_config(path: Path) -> Settings:
    """Refuses another architecture, before any weights are looked for."""
    values = language.read_json(path)
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold a JSON object")
    family = values.get("model_type")
    if family is None and "d_model" in values:
        raise DeclinedError(
            f"{path} is in the layout of the mamba_ssm package; recir opens that of transformers, "
            'whose repositories often end in "-hf"'
        )
    if family not in ("mamba", "mamba2"):
        found = "no model_type" if family is None else f"the model_type {shown(family)}"
        raise DeclinedError(f"{path} has {found}; recir opens mamba and mamba2 alone")
    if values.get("quantization_config") is not None:
        raise DeclinedError(f"{path} has a quantization_config; recir reads quantised GGUF alone")
    if values.get("hidden_act", "silu") not in ("silu", "swish"):
        raise DeclinedError(f"{path} has the hidden_act {shown(values['hidden_act'])}, not silu")
    return Settings(_DEFAULTS[family] | values, str(path))


def document_of(config: Settings, tensors: TensorSource) -> dict[str, Any]:
    family, width = config.get("model_type"), config.count("hidden_size")
    inner = int(min(config.number("expand", 2) * width, MAX_POSITIONS))
    own: dict[str, Any]
    if family == "mamba2":
        own = {"rank": config.count("num_heads", 128), "groups": config.count("n_groups", 8)}
        own["dt_limits"] = _dt_limits(config)
    else:
        automatic = config.get("time_step_rank", "auto") == "auto"
        own = {"rank": -(-width // 16) if automatic else config.count("time_step_rank")}
        inner = config.count("intermediate_size", inner)
    document = Mamba(
        family=family,
        vocab=config.count("vocab_size"),
        width=width,
        layers=config.count("num_hidden_layers"),
        ctx=MAX_POSITIONS,
        inner=inner,
        state=config.count("state_size"),
        taps=config.count("conv_kernel", 4),
        eps=config.number("layer_norm_epsilon", 1e-5),
        tensors=_tensor_names(config, tensors),
        stores_log_of_a=True,
        **own,
    ).document()
    # Another module of the file, such as a value head, has no part in the logits.
    own_names = (name for name in tensors.names if name.startswith((_top(tensors), "lm_head.")))
    refuse_unread(document, own_names, tensors.label, config.origin)
    return document


def refuse_adapter(folder: Path) -> None:
    if (folder / _ADAPTER).is_file():
        raise DeclinedError(
            f"{folder} has an {_ADAPTER}, and recir would run the model without that adapter; "
            "merge it into the weights, or pass the weights to run as weights="
        )


def _top(tensors: TensorSource) -> str:
    """A model that was saved without its head has no prefix."""
    return "" if "norm_f.weight" in tensors.names else "backbone."


def _tensor_names(config: Settings, tensors: TensorSource) -> dict[str, str | None]:
    is_first = config.get("model_type") == "mamba"
    top = _top(tensors)
    mixer, older = top + "layers.{i}.mixer.", f"{top}embedding.weight"
    embedding = older if older in tensors.names else f"{top}embeddings.weight"
    biased = config.switch("use_bias", False)
    return {
        "embedding": embedding,
        "norm": top + "layers.{i}.norm.weight",
        "in": f"{mixer}in_proj.weight",
        "in_bias": f"{mixer}in_proj.bias" if biased else None,
        "conv": f"{mixer}conv1d.weight",
        "conv_bias": f"{mixer}conv1d.bias" if config.switch("use_conv_bias", True) else None,
        "x": f"{mixer}x_proj.weight",
        "dt": f"{mixer}dt_proj.weight",
        "dt_bias": f"{mixer}dt_proj.bias" if is_first else f"{mixer}dt_bias",
        "a": f"{mixer}A_log",
        "d": f"{mixer}D",
        "gate_norm": f"{mixer}norm.weight",
        "out": f"{mixer}out_proj.weight",
        "out_bias": f"{mixer}out_proj.bias" if biased else None,
        "final_norm": f"{top}norm_f.weight",
        "head": "lm_head.weight",
        "tie": embedding if config.switch("tie_word_embeddings", is_first) else None,
    }


def _dt_limits(config: Settings) -> tuple[float, float]:
    given = config.get("time_step_limit", [0, math.inf])
    # transformers 4 writes a bare Infinity, and 5 wraps it to keep the JSON valid.
    limits = [
        math.inf if limit == {"__float__": "Infinity"} else limit
        for limit in (given if isinstance(given, list) else ())
    ]
    numbers = len(limits) == 2 and all(type(limit) in (int, float) for limit in limits)
    if not numbers or not 0 <= limits[0] <= limits[1]:
        raise config.unusable("time_step_limit", "a lower and an upper bound from 0 up")
    return limits[0], limits[1]
