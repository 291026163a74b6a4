"""GGUF files as llama.cpp's converter writes them. It has already made A of A_log."""

from __future__ import annotations

from typing import Any

from recir.documents.outline import DeclinedError
from recir.documents.sources.mamba import Mamba
from recir.documents.sources.settings import Settings
from recir.documents.sources.unread import refuse_unread
from recir.errors import UsageError
from recir.formats.gguf_file import DOCUMENT_KEY, GgufSource
from recir.formats.source import TensorSource
from recir.frontends.language.report import shown

_TENSORS = {
    "embedding": "token_embd.weight",
    "norm": "blk.{i}.attn_norm.weight",
    "in": "blk.{i}.ssm_in.weight",
    "conv": "blk.{i}.ssm_conv1d.weight",
    "x": "blk.{i}.ssm_x.weight",
    "dt": "blk.{i}.ssm_dt.weight",
    "dt_bias": "blk.{i}.ssm_dt.bias",
    "a": "blk.{i}.ssm_a",
    "d": "blk.{i}.ssm_d",
    "gate_norm": "blk.{i}.ssm_norm.weight",
    "out": "blk.{i}.ssm_out.weight",
    "final_norm": "output_norm.weight",
    "head": "output.weight",
    "tie": "token_embd.weight",
}
_BIASES = {
    "in_bias": "blk.{i}.ssm_in.bias",
    "conv_bias": "blk.{i}.ssm_conv1d.bias",
    "out_bias": "blk.{i}.ssm_out.bias",
}


def document_of(file: GgufSource, tensors: TensorSource) -> dict[str, Any]:
    family = file.metadata.get("general.architecture")
    if family not in ("mamba", "mamba2"):
        found = "no architecture" if family is None else f"the architecture {shown(family)}"
        raise DeclinedError(
            f"{file.label} has {found} and no {DOCUMENT_KEY!r} document; "
            "recir builds one for mamba and mamba2 alone"
        )
    settings, embedding = Settings(file.metadata, file.label, f"{family}."), _TENSORS["embedding"]
    if embedding not in file.names or len(file.shape(embedding)) != 2:
        raise UsageError(f"{file.label} lacks the matrix {embedding!r}")
    biases = {
        role: name if name.format(i=0) in file.names else None for role, name in _BIASES.items()
    }
    document = Mamba(
        family=family,
        vocab=file.shape(embedding)[0],
        width=settings.count("embedding_length"),
        layers=settings.count("block_count"),
        ctx=settings.count("context_length"),
        inner=settings.count("ssm.inner_size"),
        state=settings.count("ssm.state_size"),
        taps=settings.count("ssm.conv_kernel"),
        rank=settings.count("ssm.time_step_rank"),
        eps=settings.number("attention.layer_norm_rms_epsilon"),
        tensors={**_TENSORS, **biases},
        stores_log_of_a=False,
        groups=settings.count("ssm.group_count") if family == "mamba2" else 1,
        normalises_selection=settings.switch("ssm.dt_b_c_rms", False),
    ).document()
    refuse_unread(document, tensors.names, tensors.label, "the file's metadata")
    return document
