"""The rules that one node can break alone. A recurrence's own are the front end's."""

from __future__ import annotations

import math
from collections.abc import Iterator

from recir.documents import signatures
from recir.documents.checks.attributes import conflicts, is_name, is_names, value_faults
from recir.documents.checks.structure import key_faults, mistyped
from recir.documents.outline import Placed
from recir.documents.signatures import DECLINED, SIGNATURES, Signature, entries_of, is_per_layer
from recir.errors import Diagnostic, violation
from recir.frontends.language.report import counted, shown, suggestion
from recir.frontends.language.source import without_prose

_OPS = (*SIGNATURES, "recurrence", *DECLINED)
# The op and the position, from 0, at which a given value may be read.
_GIVEN_AT = {("embedding", 0): "tokens", ("pos_embedding", 1): "pos", ("rope", 2): "pos"}


def node_faults(node: Placed, repeat: int | None, has_weight_index: bool) -> Iterator[Diagnostic]:
    """The rules that a node breaks. `repeat` is the block's, and None outside the block."""
    members, op = without_prose(node.raw), node.raw.get("op")
    if varying := list(per_layer_faults(node, repeat)):
        yield from varying
    elif op not in _OPS:
        yield _unknown_op(node)
    elif op == "recurrence":
        yield from _given_value_faults(node)
    else:
        yield from _wiring_faults(node)
        yield from _given_value_faults(node)
        yield from _apply_faults(node, repeat)
        yield from _tensor_index_faults(node, repeat, has_weight_index)
        if op in SIGNATURES:
            yield from _attribute_faults(node, SIGNATURES[op], repeat)
        if "state" in members and repeat is None:
            yield violation(11, f"{op} needs a slot, and so must be in the block", node.place)


def per_layer_faults(
    owner: Placed, repeat: int | None, structural: tuple[str, ...] = signatures.STRUCTURAL
) -> Iterator[Diagnostic]:
    for key, value in without_prose(owner.raw).items():
        if not is_per_layer(value) or (key == "apply" and repeat is None):
            continue
        entries, where = value["per_layer"], _at(owner, key)
        if repeat is None:
            text = "per_layer is allowed in the block only"
        elif key in structural or owner.is_recurrence:
            text = "is structural, and cannot be per_layer"
        elif not isinstance(entries, list) or len(entries) != repeat:
            text = f"per_layer must list {repeat} entries, one for each application"
        else:
            yield from key_faults(value, where, ("per_layer",))
            continue
        yield violation(6, text, where, section="3.8")


def _at(node: Placed, key: str) -> str:
    return f"{node.place}.{key}" if key.isidentifier() else f"{node.place}[{shown(key)}]"


def _missing(node: Placed, key: str) -> Diagnostic:
    return violation(8, f"{shown(key)} is missing", node.place, section="3.5")


def _unknown_op(node: Placed) -> Diagnostic:
    if "op" not in node.raw:
        return _missing(node, "op")
    op = node.raw["op"]
    if not isinstance(op, str):
        return mistyped(op, "a string", _at(node, "op"))
    return violation(4, f"there is no op {shown(op)}{suggestion(op, _OPS)}", node.place)


def _wiring_faults(node: Placed) -> Iterator[Diagnostic]:
    op, inputs, out = node.raw["op"], node.raw.get("in", []), node.raw.get("out", [])
    if not is_names(inputs):
        yield mistyped(inputs, "a list of value names", _at(node, "in"))
    elif not (is_name(out) or is_names(out)):
        yield mistyped(out, "a value name", _at(node, "out"))
    elif op in SIGNATURES:
        yield from (_missing(node, key) for key in ("in", "out") if key not in node.raw)
        least = SIGNATURES[op].inputs
        most = SIGNATURES[op].most_inputs or least
        if "in" in node.raw and not least <= len(inputs) <= most:
            bound = "or more" if most == math.inf else f"to {most}"
            wanted = counted(least, "input") if most == least else f"{least} {bound} inputs"
            yield violation(7, f"{op} takes {wanted}, not {len(inputs)}", node.place, section="3.5")
        wanted = {"split": "a list of names", "rope": "a list of two names"}.get(op, "one name")
        fits = isinstance(out, list) == (op in ("split", "rope")) and (
            op != "rope" or len(out) == 2
        )
        if "out" in node.raw and not fits:
            yield violation(7, f'"out" of {op} must be {wanted}', node.place, section="3.5")


def _given_value_faults(node: Placed) -> Iterator[Diagnostic]:
    inputs = node.raw.get("in")
    for position, name in enumerate(inputs if is_names(inputs) else ()):
        wanted = _GIVEN_AT.get((node.raw["op"], position))
        if wanted is not None and name != wanted:
            text = f"must be {shown(wanted)}, not {shown(name)}"
        elif wanted is None and name in signatures.GIVEN_VALUES:
            text = f"{shown(name)} holds integers, which {node.raw['op']} cannot read here"
        else:
            continue
        yield violation("17a", text, f"{node.place}.in[{position}]", section="3.5")
    for name in node.outputs:
        if name in signatures.GIVEN_VALUES:
            yield violation("17a", f"no node may write {shown(name)}", node.place, section="3.5")


def _apply_faults(node: Placed, repeat: int | None) -> Iterator[Diagnostic]:
    if "apply" not in node.raw:
        return
    where = _at(node, "apply")
    if repeat is None:
        yield violation(43, "is allowed in the block only", where, section="3.8")
    elif "state" in node.raw:
        yield violation(4, "a node with a slot runs in every application", where)
    elif not all(isinstance(entry, bool) for entry in entries_of(node.raw["apply"])):
        yield violation(43, "must be true, false or per_layer booleans", where, section="3.8")


def _tensor_index_faults(
    node: Placed, repeat: int | None, has_weight_index: bool
) -> Iterator[Diagnostic]:
    if "tensor_index" not in node.raw:
        return
    value, where = node.raw["tensor_index"], _at(node, "tensor_index")
    if node.raw["op"] not in signatures.TAKE_TENSOR_INDEX:
        yield violation(4, f"{node.raw['op']} has no such attribute", where)
    elif value != "application":
        yield violation(5, f'must be "application", not {shown(value)}', where)
    elif repeat is None or not has_weight_index:
        yield violation(19, "is allowed only in a block with weight_index", where)


def _attribute_faults(
    node: Placed, signature: Signature, repeat: int | None
) -> Iterator[Diagnostic]:
    found = [_missing(node, key) for key in signature.required if key not in node.raw]
    for key in (key for key in signature.attributes if key in node.raw):
        for entry in entries_of(node.raw[key]):
            if faults := list(value_faults(node, key, entry, _at(node, key), repeat is not None)):
                found += faults
                break
    yield from _unknown_attributes(node, signature.attributes)
    yield from found
    for application in (
        () if found else range(repeat if repeat and signatures.varies(node.raw) else 1)
    ):
        attributes = signatures.attributes_of(node.raw, application)
        for rule, text in conflicts(node.raw["op"], attributes):
            yield violation(rule, text, node.place, section=signature.section)
            return


def _unknown_attributes(node: Placed, known: tuple[str, ...]) -> Iterator[Diagnostic]:
    for key in without_prose(node.raw):
        if key not in (*known, "op", "in", "out", "apply", "tensor_index"):
            text = f"{node.raw['op']} has no attribute {shown(key)}{suggestion(key, known)}"
            yield violation(4, text, node.place)
