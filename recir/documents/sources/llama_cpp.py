"""GGUF files as llama.cpp's converter writes them."""

from __future__ import annotations

from typing import Any

from recir.documents.families import BY_ARCHITECTURE
from recir.documents.families.naming import NamedTensors
from recir.documents.families.network import Network
from recir.documents.families.settings import Settings
from recir.documents.outline import DeclinedError
from recir.errors import UsageError
from recir.formats.gguf_file import DOCUMENT_KEY, GgufSource
from recir.formats.source import TensorSource
from recir.frontends.language.report import shown

_EMBEDDING = "token_embd.weight"
_FUSED_EXPERTS = {
    f"ffn_{key}_exps.weight": f"ffn_{key}_exps.weight|ffn_gate_up_exps.weight:{half}/2"
    for half, key in enumerate(("gate", "up"))
}
# A family that does not read one of these settings is right only if it has this value.
_NEUTRAL = {
    **dict.fromkeys(("attention.clamp_kqv", "attention.max_alibi_bias", "rope.scaling.alpha"), 0),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 0),
    **dict.fromkeys(("rope.scaling.yarn_log_multiplier", "nextn_predict_layers"), 0),
    **dict.fromkeys(("rope.scaling.yarn_ext_factor", "rope.scaling.yarn_attn_factor")),
    "attention.sliding_window": 0,
    "attention.sliding_window_pattern": None,
    "attention.causal": True,
}
_FACTORS = (
    *("logit_scale", "embedding_scale", "residual_scale"),
    *("expert_weights_scale", "expert_group_count", "expert_gating_func"),
)


def document_of(file: GgufSource, given: TensorSource) -> tuple[dict[str, Any], TensorSource]:
    """The document, and the tensors that it names. `given` are to run in place of the file's."""
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in BY_ARCHITECTURE:
        found = "no architecture" if name is None else f"the architecture {shown(name)}"
        raise DeclinedError(
            f"{file.label} has {found} and no {DOCUMENT_KEY!r} document; "
            f"recir builds one for {', '.join(BY_ARCHITECTURE)}"
        )
    if _EMBEDDING not in file.names or len(file.shape(_EMBEDDING)) != 2:
        raise UsageError(f"{file.label} lacks the matrix {_EMBEDDING!r}")
    # This key has no architecture in its name. It says that the weights are stored rotated.
    Settings(file.metadata, file.label).refuse_unread({"prism.hadamard.version": None})
    family, settings = BY_ARCHITECTURE[name], Settings(file.metadata, file.label, f"{name}.")
    tensors = NamedTensors(given, {**_FUSED_EXPERTS, **family.gguf_names}, "", "blk.{i}.")
    net = Network(settings, tensors, is_folder=False)
    family.define(net)
    settings.refuse_unread(_NEUTRAL, **dict.fromkeys(_FACTORS, (0, 1)))
    tensors.refuse_unread(f"the {name} of {net.layers} layers in the file's metadata")
    return net.document(name, file.shape(_EMBEDDING)[0]), tensors
