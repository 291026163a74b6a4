"""Validates a document as a whole model, and says whether recir runs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from recir.documents import rules
from recir.documents.checks import slots
from recir.documents.checks.gguf_rules import gguf_faults
from recir.documents.checks.nodes import node_faults
from recir.documents.checks.structure import structure_faults
from recir.documents.outline import DeclinedError, MalformedDocumentError, Outline, outline_of
from recir.documents.signatures import DECLINED
from recir.documents.sources import ModelSource
from recir.documents.steps import Unrolled, unroll
from recir.errors import Diagnostic, LimitError, SpecError


@dataclass(frozen=True)
class Validation:
    errors: list[Diagnostic]  # lowest rule first; one without a rule is a limit
    declined: str | None = None
    unrolled: Unrolled | None = None

    def runnable(self) -> Unrolled:
        """Raises the first fault, or the reason to decline."""
        for error in self.errors:
            raise LimitError(error.message) if error.rule is None else SpecError(error)
        if self.declined is not None:
            raise DeclinedError(self.declined)
        assert self.unrolled is not None
        return self.unrolled


def validate(source: ModelSource) -> Validation:
    """Each stage runs only on what the earlier ones accepted, so a fault gets one rule number."""
    raw, tensors = source.document, source.tensors
    found = list(structure_faults(raw))
    declined, unrolled = None, None
    try:
        with suppress(MalformedDocumentError):  # rule 1 or 3 has said why
            outline = outline_of(raw, source.is_built)
            found += _single_faults(outline)
            if not found:
                found += slots.use_faults(outline)
            findings, nodes = rules.recurrence_findings(outline, tensors)
            found += [finding for finding in findings if finding.severity == "error"]
            declined = next(_reasons_to_decline(outline), None)
            if not found:
                unrolled, found = unroll(outline, raw["model"], tensors, nodes)
            if found:  # rule 34 comes before some that may have hidden it
                found += rules.input_faults(outline, tensors, nodes)
    except SpecError as error:
        found = [error.diagnostic]  # the other rules are those of the versions that recir knows
    except LimitError as error:
        found.append(Diagnostic("error", None, None, None, None, str(error)))
    if source.carrier is not None and not found:
        found += gguf_faults(source.carrier, raw)
    return Validation(sorted(_distinct(found), key=rules.precedence), declined, unrolled)


def _single_faults(outline: Outline) -> Iterator[Diagnostic]:
    for node in (*outline.embed, *outline.head):
        yield from node_faults(node, None, outline.has_weight_index)
    for node in outline.block:
        yield from node_faults(node, outline.repeat, outline.has_weight_index)
    for slot in outline.slots:
        yield from slots.declaration_faults(slot, outline.repeat)


def _distinct(found: list[Diagnostic]) -> list[Diagnostic]:
    """Two checks report a recurrence's slot under rule 11, with different messages."""
    return list({(f.where, f.rule == 11 or f.message): f for f in found}.values())


def _reasons_to_decline(outline: Outline) -> Iterator[str]:
    nodes = (*outline.embed, *outline.block, *outline.head)
    lacking = [node.raw["op"] for node in nodes if node.raw.get("op") in DECLINED]
    lacking += ["state tokens (state_weight)" for node in nodes if node.raw.get("state_weight")]
    masks = (node.raw.get("mask") for node in nodes)
    lacking += ["the mask turn_state" for mask in masks if "turn_state" in str(mask)]
    lacking += [key for slot in outline.slots for key in ("evict", "kv_rows") if key in slot.raw]
    if lacking:
        names = ", ".join(dict.fromkeys(lacking))
        yield f"recir lacks what this model needs: {names}"
    readers: dict[str, str] = {}
    for node in outline.block:
        slot = node.raw.get("state")
        if isinstance(slot, str) and readers.setdefault(slot, node.place) != node.place:
            yield (
                f"{readers[slot]} and {node.place} share the slot {slot!r}; IR_SPEC does not say "
                "what that means, so give each its own"
            )
