"""Finds or builds the document of whatever `load_model` is given."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from recir.documents.outline import is_document
from recir.documents.sources import hugging_face, llama_cpp
from recir.errors import UsageError
from recir.formats.gguf_file import GgufSource
from recir.formats.paths import expanded
from recir.formats.source import TensorSource
from recir.formats.tensors import open_tensors, reader_for
from recir.frontends import language


class ModelSource(NamedTuple):
    document: Any  # parsed JSON, not yet judged
    tensors: TensorSource | None = None

    @property
    def carrier(self) -> GgufSource | None:
        """The file of the tensors, if it carries a document and so has rules of its own."""
        file = self.tensors
        return file if isinstance(file, GgufSource) and file.document is not None else None


def is_model_source(path: str | os.PathLike[str]) -> bool:
    """Whether a path holds no document, and `load_model` would build one for it."""
    path = expanded(path)
    if os.path.isdir(path) or hugging_face.config_beside(path) is not None:
        return True
    is_gguf = os.path.isfile(path) and reader_for(path) is GgufSource
    return is_gguf and GgufSource(path).document is None


def open_model(source: Any, weights: Any = None) -> ModelSource:
    tensors = None if weights is None else open_tensors(weights)
    path = expanded(source) if isinstance(source, str | os.PathLike) else ""
    if (config := hugging_face.config_beside(path)) is not None:
        settings = hugging_face.read_config(config)
        if tensors is None:
            hugging_face.refuse_adapter(config.parent)
            tensors = open_tensors(config.parent if config.samefile(path) else path)
        document = hugging_face.document_of(settings, tensors)
    elif os.path.isdir(path) or (os.path.isfile(path) and reader_for(path) is not None):
        file = open_tensors(path)
        document, tensors = document_in(file, tensors), tensors or file
    else:
        document = _document_from(source)
    if tensors is not None:
        tensors.require_whole()
    return ModelSource(document, tensors)


def document_in(file: TensorSource, tensors: TensorSource | None = None) -> Any:
    """`tensors` are those that are to run in place of the file's own."""
    if not isinstance(file, GgufSource):
        raise UsageError(
            f"{file.label} holds tensors, with no config.json beside them and no document; "
            "load a document with this file as its weights"
        )
    if file.document is not None:
        return language.parse_json(file.document, f"the document in {file.label}")
    file.require_whole()
    return llama_cpp.document_of(file, tensors or file)


def _document_from(source: Any) -> Any:
    is_file = isinstance(source, str | os.PathLike) and os.path.isfile(expanded(source))
    if is_file:
        source = expanded(source)
        with open(source, "rb") as file:
            if file.read(32).startswith((b"\x80", b"version https://git-lfs")):
                open_tensors(source)  # says what a pickle or a pointer is
    raw = language.read_json(source)
    if isinstance(raw, dict) and not is_document(raw) and ("readout" in raw or "op" in raw):
        raise UsageError("this is a bare node, not a model; it goes to `recir.compile`")
    return raw
