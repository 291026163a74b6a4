"""The rules for slots (1, 5, 6, 11 to 13 and 17a). Those of a recurrence's are in `rules.py`."""

from __future__ import annotations

from collections.abc import Iterator

from recir.documents.checks.nodes import per_layer_faults
from recir.documents.checks.structure import key_faults, mistyped
from recir.documents.outline import Outline, Placed, is_count
from recir.documents.signatures import (
    KV_OPS,
    SIGNATURES,
    attributes_of,
    entries_of,
    in_application,
    kv_sizes,
    slot_shapes,
    varies,
)
from recir.errors import Diagnostic, violation
from recir.frontends.language.report import shown

_KEYS = ("name", "kind", "op", "dtype", "tensors")
_STRUCTURAL = (*_KEYS, "evict", "kv_rows")
_RECURRENT_OPS = (
    "recurrence",
    *(op for op in SIGNATURES if SIGNATURES[op].has_state and op not in KV_OPS),
)
_KV_LEAST = {"heads": 1, "kv_heads": 1, "head_dim": 1, "max_len": 1, "window": 0, "sinks": 0}


def declaration_faults(slot: Placed, repeat: int) -> Iterator[Diagnostic]:
    """What is wrong with a slot, whichever node reads it."""
    if varying := list(per_layer_faults(slot, repeat, _STRUCTURAL)):
        yield from varying
        return
    name, kind, op = (slot.raw.get(key) for key in ("name", "kind", "op"))
    if not isinstance(name, str):
        yield mistyped(name, "a string", f"{slot.place}.name")
    if kind not in ("kv", "recurrent"):
        yield violation(11, f'"kind" must be "kv" or "recurrent", not {shown(kind)}', slot.place)
    if kind == "kv":
        yield from _kv_faults(slot)
    if kind != "recurrent":
        return
    yield from key_faults(slot.raw, slot.place, (), _KEYS)
    if op not in _RECURRENT_OPS:
        yield violation(13, f"{shown(op)} is not a recurrent op", slot.place)
    tensors = slot.raw.get("tensors")
    for number, tensor in enumerate(tensors if isinstance(tensors, list) else ()):
        where = f"{slot.place}.tensors[{number}]"
        yield from key_faults(tensor, where, (), ("name", "shape", "init"))


def _kv_faults(slot: Placed) -> Iterator[Diagnostic]:
    known = ("name", "kind", "dtype", "evict", "kv_rows", *_KV_LEAST)
    yield from key_faults(slot.raw, slot.place, (), known)
    if (dtype := slot.raw.get("dtype", "f32")) != "f32":
        yield violation(5, f'"dtype" must be "f32", not {shown(dtype)}', slot.place, section="6.2")
    for key, least in _KV_LEAST.items():
        if not all(is_count(entry, least) for entry in entries_of(slot.raw.get(key))):
            found = shown(slot.raw[key]) if key in slot.raw else "missing"
            text = f'"{key}" must be an integer from {least} up, and is {found}'
            yield violation(12, text, slot.place, section="6.2")


def use_faults(outline: Outline) -> Iterator[Diagnostic]:
    """Whether the slots and their readers match, given that each is valid alone."""
    slots: dict[str, Placed] = {}
    for slot in outline.slots:
        name = slot.raw["name"]
        if (first := slots.setdefault(name, slot)) is not slot:
            yield violation(11, f"slot {name!r} is declared at {first.place} too", slot.place)
    readers = [node for node in outline.block if isinstance(node.raw.get("state"), str)]
    read = {node.raw["state"] for node in readers}
    for name, slot in slots.items():
        if name not in read:
            yield violation(11, f"no node reads slot {name!r}", slot.place)
    first_readers: dict[str, Placed] = {}
    for node in readers:
        name = node.raw["state"]
        first = first_readers.setdefault(name, node)
        if name not in slots:
            yield violation(11, f"slot {name!r} is not declared", node.place)
        elif first is not node and slots[name].raw["kind"] == "kv" and node.raw["op"] in KV_OPS:
            text = f"slot {name!r} is read by {first.place} too"
            yield violation("17a", text, node.place, section="6.1")
        elif not node.is_recurrence:
            yield from reader_faults(node, slots[name], outline.repeat)


def reader_faults(node: Placed, slot: Placed, repeat: int) -> Iterator[Diagnostic]:
    op = node.raw["op"]
    kind = "recurrent" if op in _RECURRENT_OPS else "kv"
    if slot.raw.get("kind") != kind:
        yield violation(11, f'{node.place} ({op}) needs a slot of the kind "{kind}"', slot.place)
    elif kind == "recurrent":
        for text in _recurrent_mismatches(node, slot, repeat):
            yield violation(13, text, slot.place)
    elif op in KV_OPS:
        for text in _kv_mismatches(node, slot, repeat):
            yield violation(12, text, slot.place, section=SIGNATURES[op].section)


def _kv_mismatches(node: Placed, slot: Placed, repeat: int) -> Iterator[str]:
    op = node.raw["op"]
    for application in range(repeat if varies(node.raw) or varies(slot.raw) else 1):
        for key, needed in kv_sizes(op, attributes_of(node.raw, application)).items():
            if (found := in_application(slot.raw[key], application)) != needed:
                yield f'"{key}" is {found}, but {node.place} ({op}) needs {needed}'
                return


def _recurrent_mismatches(node: Placed, slot: Placed, repeat: int) -> Iterator[str]:
    op = node.raw["op"]
    for key, wanted in (("op", op), ("dtype", "f32")):
        if slot.raw.get(key) != wanted:
            found = shown(slot.raw[key]) if key in slot.raw else "missing"
            yield f'"{key}" is {found}, but {node.place} needs "{wanted}"'
    tensors = slot.raw.get("tensors")
    declared = sorted(map(_spelled, tensors)) if isinstance(tensors, list) else None
    for application in range(repeat if varies(node.raw) else 1):
        shapes = slot_shapes(op, attributes_of(node.raw, application))
        needed = sorted(_spelled({"name": n, "shape": s, "init": 0}) for n, s in shapes.items())
        if declared != needed:
            found = "; ".join(declared[:4]) if declared else "none"
            yield f"{node.place} ({op}) needs the tensors {'; '.join(needed)}, and it has {found}"
            return


def _spelled(tensor: object) -> str:
    """A slot's tensor as text, in which 2, 2.0 and true all differ."""
    if not isinstance(tensor, dict):
        return shown(tensor)
    init = tensor.get("init")
    start = "0" if init == 0 and init is not False else shown(init)
    return f"{shown(tensor.get('name'))} {shown(tensor.get('shape'), 300)} with init {start}"
