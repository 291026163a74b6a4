"""Opening a model document and binding its recurrences."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from recir.api.arguments import unknown_name, whole_number
from recir.api.entry import compile
from recir.api.internal import bind_beside
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.documents.outline import MalformedDocumentError, Outline, outline_of
from recir.documents.rules import findings
from recir.errors import Diagnostic, LimitError, SpecError, UsageError, worded
from recir.formats.gguf_file import DOCUMENT_KEY, GgufSource, open_gguf
from recir.formats.paths import expanded
from recir.formats.source import TensorSource
from recir.formats.tensors import open_tensors, reader_for, stored_names
from recir.frontends import language


class UnknownSlotError(UsageError, KeyError):
    __str__ = UsageError.__str__  # KeyError would put the message in quotes


class Document(Mapping[str, Recurrence]):
    """A model's recurrences by slot name, in the order in which they run. See `recir.load`."""

    def __init__(
        self, outline: Outline, tensors: TensorSource | None, compile_options: dict[str, Any]
    ) -> None:
        self._outline, self._tensors = outline, tensors
        self._nodes = {node.raw["state"]: node for node in outline.recurrences}
        self._recurrences = {
            slot: compile(node.bare, **compile_options) for slot, node in self._nodes.items()
        }

    @property
    def repeat(self) -> int:
        """How many applications of the block there are."""
        return self._outline.repeat

    @property
    def has_weights(self) -> bool:
        """Whether it was loaded with tensors, so that `bind` needs none."""
        return self._tensors is not None

    def bind(
        self,
        slot: str,
        application: int = 0,
        weights: Any = None,
        *,
        prefix: str = "",
        rename: Any = None,
    ) -> Layer:
        """The layer of one application. `weights` takes the place of the document's own tensors."""
        recurrence = self[slot]
        application = whole_number(application, "application", 0)
        if application >= self.repeat:
            raise UsageError(
                f"there is no application {application}: the block runs {self.repeat} times, "
                "counted from 0"
            )
        tensors = self._tensors if weights is None else weights
        if tensors is None and recurrence.weights:
            raise UsageError(
                f"slot {slot!r} needs weights, and a JSON document holds none; "
                + worded("pass weights= to `recir.load` or to `bind`", "give --weights FILE")
            )
        number = self._outline.tensor_number(self._nodes[slot], application)
        every = [weight.tensor for each in self.values() for weight in each.weights]
        read = set(stored_names(every, number, prefix, rename).values())
        return bind_beside(recurrence, tensors, number, prefix, rename, read)

    def __getitem__(self, slot: str) -> Recurrence:
        if not isinstance(slot, str) or slot not in self._recurrences:
            raise UnknownSlotError(str(unknown_name(slot, "the slot of a recurrence", self)))
        return self._recurrences[slot]

    def __iter__(self) -> Iterator[str]:
        return iter(self._recurrences)

    def __len__(self) -> int:
        return len(self._recurrences)

    def __repr__(self) -> str:
        return f"<Document with recurrences {list(self)}, repeat {self.repeat}>"


def load(path: Any, weights: Any = None, **compile_options: Any) -> Document:
    """Opens an .ir.json, a GGUF file with a document, a dict or JSON text; raises its first fault.

    `weights` is a mapping or a weight file; a document that such a file holds is ignored.
    `compile_options` are those of `recir.compile`. Other ops are neither run nor checked.
    """
    outline, tensors = _open(path, weights)
    for finding in findings(outline, tensors):
        if finding.severity == "error":
            raise LimitError(finding.message) if finding.rule is None else SpecError(finding)
    return Document(outline, tensors, compile_options)


def diagnose(source: Any, weights: Any = None) -> list[Diagnostic]:
    """What `recir.check` is to a node. An error without a rule is a limit or malformed JSON."""
    try:
        return findings(*_open(source, weights))
    except SpecError as error:
        return [error.diagnostic]
    except (LimitError, MalformedDocumentError) as error:
        return [Diagnostic("error", None, None, None, None, str(error))]


def _open(source: Any, weights: Any) -> tuple[Outline, TensorSource | None]:
    is_file = isinstance(source, str | os.PathLike) and os.path.isfile(expanded(source))
    source = expanded(source) if is_file else source
    reader = reader_for(source) if is_file else None
    if reader is None:
        raw = language.read_json(source)
    elif reader is GgufSource:
        file = open_gguf(source)
        if file.document is None:
            raise UsageError(
                f"{file.label} has no {DOCUMENT_KEY!r} string, and so no document; "
                + worded(
                    "use `recir.load_model`, or load an .ir.json with this file as its weights",
                    "name an .ir.json file, and give this one as --weights",
                )
            )
        raw = language.parse_json(file.document, f"the document in {file.label}")
        weights = file if weights is None else weights
    else:
        raise UsageError(
            f"{source} is a {reader.format} file, which holds tensors and no document; "
            + worded(
                "a checkpoint goes to `recir.load_checkpoint`",
                "name the cell, node or document that reads them, and give this file as --weights",
            )
        )
    return outline_of(raw), None if weights is None else open_tensors(weights)
