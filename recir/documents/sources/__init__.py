"""Finds or builds the document of whatever `load_model` is given."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from recir.documents.outline import is_document
from recir.documents.sources import hugging_face, llama_cpp
from recir.documents.sources.texts import text_of_document, text_of_folder, text_of_gguf
from recir.documents.text import Text
from recir.errors import UsageError, worded
from recir.formats.gguf_file import GgufSource
from recir.formats.paths import expanded
from recir.formats.source import TensorSource
from recir.formats.tensors import open_tensors, reader_for
from recir.frontends import language


class ModelSource(NamedTuple):
    document: Any  # parsed JSON, not yet validated
    tensors: TensorSource | None = None
    is_built: bool = False  # by recir, for a model of a family that it knows
    text: Text = Text()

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
    if tensors is not None:
        tensors.require_whole()
    path = expanded(source) if isinstance(source, str | os.PathLike) else ""
    if (config := hugging_face.config_beside(path)) is not None:
        settings = hugging_face.read_config(config)
        if tensors is None:
            hugging_face.refuse_adapter(config.parent)
            tensors = open_tensors(config.parent if config.samefile(path) else path)
            tensors.require_whole()
            if isinstance(tensors, GgufSource):  # its repository often keeps the config.json
                return model_in(tensors)
        built = hugging_face.document_of(settings, tensors)
        return ModelSource(*built, is_built=True, text=text_of_folder(config.parent))
    if os.path.isdir(path) or (os.path.isfile(path) and reader_for(path) is not None):
        return model_in(open_tensors(path), tensors)
    document = _document_from(source)
    return ModelSource(document, tensors, text=text_of_document(document))


def model_in(file: TensorSource, tensors: TensorSource | None = None) -> ModelSource:
    """The model in a GGUF file. Any `tensors` are to run in place of the file's own."""
    if not isinstance(file, GgufSource):
        raise UsageError(
            f"{file.label} holds tensors, with no config.json beside them and no document; "
            + worded(
                "load a document with this file as its weights",
                "name a document, and give this file as --weights",
            )
        )
    if tensors is None or file.document is None:
        file.require_whole()
    if file.document is None:
        built = llama_cpp.document_of(file, tensors or file)
        return ModelSource(*built, is_built=True, text=text_of_gguf(file))
    document = language.parse_json(file.document, f"the document in {file.label}")
    return ModelSource(document, tensors or file, text=text_of_gguf(file, document))


def _document_from(source: Any) -> Any:
    is_file = isinstance(source, str | os.PathLike) and os.path.isfile(expanded(source))
    if is_file:
        source = expanded(source)
        with open(source, "rb") as file:
            if file.read(32).startswith((b"\x80", b"version https://git-lfs")):
                open_tensors(source)  # says what a pickle or a pointer is
    raw = language.read_json(source)
    if isinstance(raw, dict) and not is_document(raw) and ("readout" in raw or "op" in raw):
        taker = worded("`recir.compile`", "`recir run`")
        raise UsageError(f"this is a bare node, not a model; it goes to {taker}")
    return raw
