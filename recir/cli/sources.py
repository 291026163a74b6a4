"""What the NODE argument names: a cell, a node or a document."""

from __future__ import annotations

import difflib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recir import cells, documents, frontend
from recir.conformance.refusals import is_document_refusal, refused_document
from recir.errors import UsageError
from recir.formats.tensors import reader_for
from recir.frontend.limits import MAX_JSON_BYTES


@dataclass(frozen=True)
class Source:
    name: str
    content: Any = None  # parsed JSON, or the path of a GGUF file
    is_cell: bool = False

    @property
    def is_document(self) -> bool:
        return isinstance(self.content, Path) or documents.is_document(self.content)


def open_source(argument: str) -> Source:
    """A file comes before a cell of the same name."""
    path = Path(argument)
    if argument == "-":
        text = sys.stdin.buffer.read(MAX_JSON_BYTES + 1)
        return _of_json("stdin", frontend.parse_json(text, "stdin"))
    if argument in cells.names() and not os.path.isfile(path):
        return Source(argument, is_cell=True)
    if not os.path.exists(path):
        close = difflib.get_close_matches(argument, cells.names(), 1)
        hint = f"did you mean '{close[0]}'?" if close else "`recir cells` lists the cells"
        raise UsageError(f"{argument!r} is neither a file nor a cell; {hint}")
    if path.is_file() and reader_for(path) is not None:
        return Source(path.stem, path)
    return _of_json(path.stem.removesuffix(".ir"), frontend.read_json(path))


def _of_json(name: str, raw: Any) -> Source:
    if is_document_refusal(raw):
        raw = refused_document(raw)
    if not isinstance(raw, dict):  # a string would be read once more, as a path
        frontend.build(raw)
    if "cases" in raw:
        raise UsageError(f"{name} holds cases, not a node; `recir conformance` runs them")
    return Source(name, raw)
