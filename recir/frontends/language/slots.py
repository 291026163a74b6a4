"""Checks a state slot against its node (rules 11, 13 and 33)."""

from __future__ import annotations

from typing import Any

from recir import ir
from recir.errors import Diagnostic
from recir.frontends.language.report import Report, shown
from recir.frontends.language.source import is_integer, plain_copy


def slot_diagnostics(node: ir.Node, slot: Any) -> list[Diagnostic]:
    """The faults of one slot, lowest rule first. Which slot a node reads is a document's affair."""
    slot = plain_copy(slot)
    report = Report()
    if not isinstance(slot, dict):
        report.add(11, f"a slot is a JSON object, not {shown(slot)}")
        return report.errors()
    where = f"slot {shown(slot['name'])}" if "name" in slot else "slot"
    for rule, key, wanted in (
        (11, "kind", "recurrent"),
        (13, "dtype", "f32"),
        (33, "op", "recurrence"),
    ):
        if slot.get(key) != wanted:
            found = shown(slot[key]) if key in slot else "missing"
            report.add(rule, f'"{key}" is {found}, but a recurrence needs "{wanted}"', where)
    tensors = slot.get("tensors")
    if not isinstance(tensors, list) or not tensors:
        report.add(13, f'"tensors" must list one or more tensors, not {shown(tensors)}', where)
    elif faults := [fault for tensor in tensors for fault in _malformations(tensor)]:
        for fault in faults:
            report.add(13, fault, where)
    else:
        for fault in _differences(node, tensors):
            report.add(33, fault, where)
    return report.errors()


def _malformations(tensor: Any) -> list[str]:
    if not isinstance(tensor, dict) or not isinstance(tensor.get("name"), str):
        return [f'a tensor is an object with "name", "shape" and "init", not {shown(tensor)}']
    name, shape, init = shown(tensor["name"]), tensor.get("shape"), tensor.get("init")
    faults = []
    if not isinstance(shape, list) or not all(is_integer(size) and size > 0 for size in shape):
        faults.append(f"the shape of {name} must list sizes of 1 or more, not {shown(shape)}")
    if init not in (0, "body") or init is False:
        faults.append(f'the init of {name} must be 0 or "body", not {shown(init)}')
    return faults


def _differences(node: ir.Node, tensors: list[dict[str, Any]]) -> list[str]:
    shapes = {state.name: list(state.shape) for state in node.states}
    started = {assignment.target.name for assignment in node.init}
    seen = set()
    faults = []
    for tensor in tensors:
        name = tensor["name"]
        if name in seen:
            faults.append(f"it lists {shown(name)} twice")
        elif name not in shapes:
            faults.append(f"it has {shown(name)}, which no update assigns")
        else:
            if tensor["shape"] != shapes[name]:
                found = f"{shown(name)} has the shape {shown(tensor['shape'])}"
                faults.append(f"{found}, but its update gives {shapes[name]}")
            if name in started and tensor["init"] != "body":
                faults.append(f'{shown(name)} needs "init": "body", as the node has an init for it')
            if name not in started and tensor["init"] == "body":
                faults.append(f'{shown(name)} needs "init": 0, as the node has no init for it')
        seen.add(name)
    missing = (name for name in shapes if name not in seen)
    return faults + [f"it lacks {shown(name)}, which an update assigns" for name in missing]
