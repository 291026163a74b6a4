"""The rules for a document's recurrence nodes, their slots and their tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from recir import ir
from recir.documents.outline import Outline, Placed, is_count
from recir.documents.steps import width_faults
from recir.errors import Diagnostic, LimitError, violation
from recir.formats.source import TensorSource
from recir.formats.tensors import fill, weight_fault
from recir.frontends import language


def findings(outline: Outline, tensors: TensorSource | None) -> list[Diagnostic]:
    """Every independent fault, lowest rule first, then warnings. Without `tensors`, no rule 25."""
    found, nodes = recurrence_findings(outline, tensors)
    return sorted(found + input_faults(outline, tensors, nodes), key=precedence)


def input_faults(
    outline: Outline, tensors: TensorSource | None, nodes: dict[str, ir.Node]
) -> list[Diagnostic]:
    if any(_weight_index_faults(outline)):
        # Which tensors are meant is unknown, but the widths that need none can still be followed.
        outline, tensors = dataclasses.replace(outline, has_weight_index=False), None
    return width_faults(outline, tensors, nodes)


def recurrence_findings(
    outline: Outline, tensors: TensorSource | None
) -> tuple[list[Diagnostic], dict[str, ir.Node]]:
    """All that does not depend on the widths of values, and the valid recurrences by place."""
    numbering = list(_weight_index_faults(outline))
    tensors = None if numbering else tensors
    found = [*numbering, *_misplaced(outline), *_slot_use_faults(outline)]
    nodes = {}
    for node in outline.recurrences:
        own = language.diagnose(node.raw, weight_index=outline.has_weight_index, strict=True)
        broken = {finding.rule for finding in own if finding.severity == "error"}
        if not broken:
            nodes[node.place] = checked = language.build(node.bare)
            found += _slot_faults(outline, checked)
            if tensors is not None:
                own += _tensor_findings(outline, node, checked, tensors)
        elif broken == {34}:
            # A slot's rule 33 comes first, and does not depend on the names that clash.
            with suppress(LimitError):
                found += _slot_faults(outline, language.build(_without_shared_names(node.bare)))
        found += [_at(node, finding) for finding in (*_missing_keys(node), *own)]
    return found, nodes


def _weight_index_faults(outline: Outline) -> Iterator[Diagnostic]:
    if not outline.has_weight_index:
        return
    numbers, where = outline.weight_index, "block.weight_index"
    if not isinstance(numbers, list) or not all(is_count(number, 0) for number in numbers):
        yield violation(18, 'must be {"per_layer": [...]}, with integers from 0 up', where)
    elif len(numbers) != outline.repeat:
        yield violation(
            18, f"has {len(numbers)} entries, but block.repeat is {outline.repeat}", where
        )
    elif skipped := set(range(len(set(numbers)))) - set(numbers):
        yield violation(18, f"skips {min(skipped)}, below its largest number {max(numbers)}", where)


def _misplaced(outline: Outline) -> Iterator[Diagnostic]:
    for node in (*outline.embed, *outline.head):
        if node.is_recurrence:
            yield violation(
                11, "a recurrence needs a slot, and so must be in the block", node.place
            )


def _missing_keys(node: Placed) -> Iterator[Diagnostic]:
    """What only a bare node may leave out."""
    if "state" not in node.raw:
        yield violation(11, 'a recurrence in a document needs "state", the name of its slot')
    if "out" not in node.raw:
        yield violation(31, 'a recurrence in a document needs "out", the name of its output')


def _without_shared_names(node: dict[str, Any]) -> dict[str, Any]:
    weights = {declaration: declaration for declaration in node.get("weights", {})}
    return {**node, "in": node["inputs"], "weights": weights}


def _slot_faults(outline: Outline, node: ir.Node) -> Iterator[Diagnostic]:
    for slot in _slots_named(outline, node.slot)[:1]:
        yield from (_at(slot, fault) for fault in language.slot_diagnostics(node, slot.raw))


def _slot_use_faults(outline: Outline) -> Iterator[Diagnostic]:
    """Each recurrence has one slot to itself. Other ops' slots are not checked."""
    readers: dict[str, list[Placed]] = {}
    for node in outline.block:
        if isinstance(node.raw.get("state"), str):
            readers.setdefault(node.raw["state"], []).append(node)
    for name, (first, *others) in readers.items():
        if not any(node.is_recurrence for node in (first, *others)):
            continue
        slots = _slots_named(outline, name)
        if not slots:
            known = ", ".join(repr(slot.raw.get("name")) for slot in outline.slots) or "none"
            text = f"slot {name!r} is not declared; block.state has {known}"
            yield violation(11, text, first.place)
        for twin in slots[1:]:
            yield violation(11, f"slot {name!r} is declared at {slots[0].place} too", twin.place)
        for other in others:
            yield violation(33, f"slot {name!r} is read by {first.place} too", other.place)
    for slot in outline.slots:
        declared = slot.raw.get("name")
        if slot.is_recurrence and not (isinstance(declared, str) and declared in readers):
            yield violation(11, f"no node reads slot {declared!r}", slot.place)


def _slots_named(outline: Outline, name: Any) -> list[Placed]:
    return [slot for slot in outline.slots if name is not None and slot.raw.get("name") == name]


def _tensor_findings(
    outline: Outline, node: Placed, checked: ir.Node, tensors: TensorSource
) -> list[Diagnostic]:
    """The first fault of each weight. A file runs out of tensors long before a huge repeat does."""
    count = max(outline.weight_index) + 1 if outline.follows_weight_index(node) else outline.repeat
    faults = []
    for weight in checked.weights:
        for number in range(count if "{i}" in weight.tensor else 1):
            if node.applied and "{i}" in weight.tensor and not node.applied[number]:
                continue
            if fault := weight_fault(weight, tensors, fill(weight.tensor, number)):
                faults.append(fault)
                break
    if faults:
        return faults
    first = node.applied.index(True) if node.applied else 0
    shapes = {weight.name: tensors.shape(fill(weight.tensor, first)) for weight in checked.weights}
    return language.stored_shape_warnings(checked, shapes, node.bare)


def _at(owner: Placed, finding: Diagnostic) -> Diagnostic:
    """A copy of the finding whose place is counted from the top of the document."""
    is_member = finding.where is not None and finding.where.partition("[")[0].isidentifier()
    start = 0 if finding.rule is None else finding.message.index("): ") + len("): ")
    citation, text = finding.message[:start], finding.message[start:]
    return dataclasses.replace(
        finding,
        where=f"{owner.place}.{finding.where}" if is_member else owner.place,
        message=f"{citation}{owner.place}{'.' if is_member else ': '}{text}",
    )


def precedence(finding: Diagnostic) -> tuple[bool, bool, int]:
    number = int(str(finding.rule or 0).rstrip("a"))
    return finding.severity == "warning", finding.rule is None, number
