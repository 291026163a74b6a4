"""The parts of a document's JSON that bear on its recurrences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from recir.documents.signatures import in_application
from recir.errors import LimitError, SpecError, UsageError, violation, worded

MAX_POSITIONS = 1 << 47  # what a model's state can count


class MalformedDocumentError(UsageError):
    """JSON whose recurrences cannot be found. No rule that recir knows covers it."""


class DeclinedError(LimitError, UsageError):
    """A model that may be valid, and needs something that recir lacks."""


class Placed(NamedTuple):
    """A node or a slot, and where it stands, such as `block.nodes[3]`."""

    place: str
    raw: dict[str, Any]
    # In which applications a node with a slot runs, if not in all. Only recir's own families say.
    applied: tuple[bool, ...] = ()

    def runs_in(self, application: int) -> bool:
        if self.applied:
            return self.applied[application]
        return in_application(self.raw.get("apply", True), application)

    @property
    def is_recurrence(self) -> bool:
        return self.raw.get("op") == "recurrence"

    @property
    def inputs(self) -> list[str]:
        return self._names("in")

    @property
    def outputs(self) -> list[str]:
        return self._names("out")

    def _names(self, key: str) -> list[str]:
        value = self.raw.get(key)
        return [n for n in (value if isinstance(value, list) else [value]) if isinstance(n, str)]

    @property
    def bare(self) -> dict[str, Any]:
        """The node without the key that has a meaning in a block alone."""
        return {key: value for key, value in self.raw.items() if key != "tensor_index"}


@dataclass(frozen=True)
class Outline:
    embed: list[Placed]
    block: list[Placed]
    head: list[Placed]
    slots: list[Placed]
    repeat: int
    model_width: Any
    has_weight_index: bool
    weight_index: Any  # the list under "per_layer", not yet checked

    @property
    def recurrences(self) -> list[Placed]:
        return [node for node in self.block if node.is_recurrence]

    def follows_weight_index(self, node: Placed) -> bool:
        return self.has_weight_index and node.raw.get("tensor_index") != "application"

    def tensor_number(self, node: Placed, application: int) -> int:
        """What fills `{i}` in the node's tensor names."""
        return self.weight_index[application] if self.follows_weight_index(node) else application


def is_document(raw: Any) -> bool:
    """Whether parsed JSON is meant as a whole model and not as a bare node."""
    return isinstance(raw, dict) and "op" not in raw and ("ir_version" in raw or "block" in raw)


def is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def outline_of(raw: Any, is_built: bool = False) -> Outline:
    """Reads a document's sections.

    If recir built the document (`is_built`), a node with a slot may have `apply`.
    """
    if not is_document(raw):
        raise MalformedDocumentError(
            'this is not a model document, an object with "ir_version" and "block"; '
            f"a bare node goes to {worded('`recir.compile`', '`recir run`')}"
        )
    version = raw.get("ir_version")
    if not is_count(version, least=0) or version > 1:
        found = f"is {version!r:.40}" if "ir_version" in raw else "is missing"
        raise SpecError(violation(2, f"must be 0 or 1, and {found}", "ir_version"))
    block, model = raw.get("block"), raw.get("model")
    if not isinstance(block, dict) or "nodes" not in block:
        raise MalformedDocumentError('the document needs a "block" object with "nodes"')
    if not is_count(block.get("repeat")):
        raise MalformedDocumentError(
            f"block.repeat must be a positive integer, not {block.get('repeat')!r:.40}"
        )
    weight_index = block.get("weight_index")
    return Outline(
        embed=_objects(raw, "embed", "nodes"),
        block=[_built(node) if is_built else node for node in _objects(raw, "block", "nodes")],
        head=_objects(raw, "head", "nodes"),
        slots=_objects(raw, "block", "state"),
        repeat=block["repeat"],
        model_width=model.get("d") if isinstance(model, dict) else None,
        has_weight_index="weight_index" in block,
        weight_index=weight_index.get("per_layer") if isinstance(weight_index, dict) else None,
    )


def _built(node: Placed) -> Placed:
    if not node.raw.keys() >= {"state", "apply"}:
        return node
    raw = dict(node.raw)
    return Placed(node.place, raw, tuple(raw.pop("apply")["per_layer"]))


def _objects(raw: dict[str, Any], section: str, key: str) -> list[Placed]:
    part = raw.get(section, {})
    items = part.get(key, []) if isinstance(part, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise MalformedDocumentError(f"{section}.{key} must be a list of objects")
    return [Placed(f"{section}.{key}[{n}]", item) for n, item in enumerate(items)]
