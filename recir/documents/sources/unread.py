"""Refuses a model whose file holds tensors that the document built for it would leave out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from recir.documents.signatures import TENSORS
from recir.errors import UsageError

_LAYER = re.compile(r"(?<=\.)(0|[1-9][0-9]{0,17})(?=\.)")
_MOST_LISTED = 5


def refuse_unread(document: dict[str, Any], names: Iterable[str], label: str, origin: str) -> None:
    """`names` are the model's own tensors in `label`, and `origin` gives its sizes."""
    read, layers = set(_tensor_names(document)), document["block"]["repeat"]

    def is_read(name: str) -> bool:
        layer = _LAYER.search(name)
        if layer is None:
            return name in read
        return int(layer[0]) < layers and _LAYER.sub("{i}", name, count=1) in read

    if unread := [name for name in names if not is_read(name)]:
        more = f" and {len(unread) - _MOST_LISTED} more" if len(unread) > _MOST_LISTED else ""
        raise UsageError(
            f"{label} holds {', '.join(map(repr, unread[:_MOST_LISTED]))}{more}, which the "
            f"{document['family_hint']} of {layers} layers in {origin} does not read, so only a "
            "part of the model would run; correct its settings, or if that is meant, pass only "
            "the tensors to run as weights="
        )


def _tensor_names(document: dict[str, Any]) -> Iterator[str]:
    for section in ("embed", "block", "head"):
        for node in document[section]["nodes"]:
            yield from node.get("weights", {}).values()
            yield from (node[key] for key in (*TENSORS, "tied_to") if node.get(key))
