"""The rules for a GGUF file that carries a document (24, 27, 30 and 38)."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from recir.documents.digest import digest
from recir.documents.outline import is_count
from recir.errors import Diagnostic, violation
from recir.formats.gguf_file import GgufSource
from recir.frontends.language.report import shown

_UINT32 = 4
_DIGEST_KEY = "paperkiln.ir_sha256"
_WITH_ATTENTION = (
    *("llama", "mistral", "qwen2", "qwen3", "gpt2", "gptneox", "gemma3"),
    *("phi3", "gemma2", "qwen2moe", "qwen3moe", "deepseek2"),
)


def gguf_faults(file: GgufSource, document: Any) -> Iterator[Diagnostic]:
    """The rules that a GGUF file breaks. `document` is its own, or what takes its place."""
    embedded = None
    with suppress(ValueError, RecursionError):
        embedded = json.loads(file.document or b"")
    architecture = file.metadata.get("general.architecture")
    yield from _version_faults(file, _member(embedded, "ir_version"))
    yield from _sharing_faults(file, _member(document, "block", "weight_index", "per_layer"))
    if _DIGEST_KEY in file.metadata and file.metadata[_DIGEST_KEY] != (found := digest(embedded)):
        text = f"is not the embedded document's digest, {found or 'which has none'}"
        yield violation(30, text, _DIGEST_KEY, section="3.1")
    if architecture in _WITH_ATTENTION:
        nodes = _member(embedded, "block", "nodes")
        ops = [_member(node, "op") for node in nodes] if isinstance(nodes, list) else []
        if "attention" not in ops and "mla_attention" not in ops:
            text = f"is {shown(architecture)}, but the embedded document has no attention"
            yield violation(38, text, "general.architecture", section="3.1")
    elif architecture not in ("paperkiln", "mamba"):
        found = "is missing" if architecture is None else f"is {shown(architecture)}"
        text = f'must be "paperkiln" or the llama.cpp architecture of the document, and {found}'
        yield violation(38, text, "general.architecture", section="3.1")


def _version_faults(file: GgufSource, version: Any) -> Iterator[Diagnostic]:
    key = "paperkiln.ir_version"
    if file.metadata_types.get(key) != _UINT32:
        found = "is of another type" if key in file.metadata else "is missing"
        yield violation(24, f"must be a uint32, and {found}", key, section="3.1")
    elif file.metadata[key] != version:
        text = f"is {file.metadata[key]}, but the embedded document's is {shown(version)}"
        yield violation(24, text, key, section="3.1")


def _sharing_faults(file: GgufSource, numbers: Any) -> Iterator[Diagnostic]:
    if not isinstance(numbers, list) or not numbers or not all(is_count(n, 0) for n in numbers):
        return
    wanted = {"general.architecture": "paperkiln", "paperkiln.block_count": max(numbers) + 1}
    for key, value in wanted.items():
        if file.metadata.get(key) != value:
            found = shown(file.metadata[key]) if key in file.metadata else "missing"
            text = f"must be {shown(value)} for this weight_index, and is {found}"
            yield violation(27, text, key, section="7.1")


def _member(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
