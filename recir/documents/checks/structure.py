"""The keys and types of a document's own objects (rules 1 and 3)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from recir.documents.outline import is_count
from recir.errors import Diagnostic, violation
from recir.frontends.language.report import shown, suggestion
from recir.frontends.language.source import without_prose

_SIZES = ("vocab", "d", "n_layers", "ctx")
_REQUIRED = ("ir_version", "family_hint", "model", "embed", "block", "head")
_OPTIONAL = ("tokenizer", "inputs", "outputs", "modes")


def malformed(text: str, where: str | None) -> Diagnostic:
    return violation(1, text, where, section="3.2")


def mistyped(value: Any, wanted: str, where: str) -> Diagnostic:
    return malformed(f"must be {wanted}, not {shown(value)}", where)


def key_faults(
    value: Any, where: str | None, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Diagnostic]:
    """The faults of an object with a closed set of keys."""
    if not isinstance(value, dict):
        yield mistyped(value, "a JSON object", where or "the document")
        return
    known = (*required, *optional)
    for key in without_prose(value):
        if key not in known:
            yield malformed(f"unknown key {shown(key)}{suggestion(key, known)}", where)
    for key in required:
        if key not in value:
            yield malformed(f"{shown(key)} is missing", where)


def structure_faults(raw: Any) -> Iterator[Diagnostic]:
    yield from key_faults(raw, None, _REQUIRED, _OPTIONAL)
    if not isinstance(raw, dict):
        return
    for key, faults_of in _PARTS.items():
        if key in raw:
            yield from faults_of(raw[key], key)
    yield from _repeat_faults(raw.get("model"), raw.get("block"))


def _text(value: Any, where: str) -> Iterator[Diagnostic]:
    if not isinstance(value, str):
        yield mistyped(value, "a string", where)


def _model(model: Any, where: str) -> Iterator[Diagnostic]:
    yield from key_faults(model, where, (), (*_SIZES, "dtype"))
    if not isinstance(model, dict):
        return
    for key in _SIZES:
        if not is_count(model.get(key)):
            found = shown(model[key]) if key in model else "missing"
            text = f"must be a positive integer, and is {found}"
            yield violation(3, text, f"model.{key}", section="3.3")
    if model.get("dtype", "f32") != "f32":
        yield mistyped(model["dtype"], '"f32"', "model.dtype")


def _repeat_faults(model: Any, block: Any) -> Iterator[Diagnostic]:
    if not isinstance(block, dict) or "repeat" not in block:
        return
    layers = model.get("n_layers") if isinstance(model, dict) else None
    if is_count(layers) and not (is_count(block["repeat"]) and block["repeat"] == layers):
        text = f"is {shown(block['repeat'])}, but model.n_layers is {layers}"
        yield violation(3, text, "block.repeat", section="3.3")


def _section(section: Any, where: str) -> Iterator[Diagnostic]:
    if where == "block":
        yield from key_faults(section, where, ("repeat", "nodes"), ("state", "weight_index"))
    else:
        yield from key_faults(section, where, ("nodes",))
    if not isinstance(section, dict):
        return
    for key in ("nodes", "state"):
        items = section.get(key, [])
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            yield mistyped(items, "a list of objects", f"{where}.{key}")
    if isinstance(section.get("weight_index"), dict):
        yield from key_faults(section["weight_index"], f"{where}.weight_index", (), ("per_layer",))


def _tokenizer(tokenizer: Any, where: str) -> Iterator[Diagnostic]:
    yield from key_faults(tokenizer, where, (), ("type", "source", "bos", "specials"))
    if not isinstance(tokenizer, dict):
        return
    for key in ("type", "source"):
        yield from _text(tokenizer.get(key, ""), f"{where}.{key}")
    if tokenizer.get("bos") is not None:
        yield from _token_id(tokenizer["bos"], f"{where}.bos")
    yield from _members(tokenizer.get("specials", {}), f"{where}.specials", _token_id)


def _token_id(value: Any, where: str) -> Iterator[Diagnostic]:
    if not is_count(value, 0):
        yield mistyped(value, "a token id", where)


def _members(
    value: Any, where: str, faults_of: Callable[[Any, str], Iterator[Diagnostic]] = _text
) -> Iterator[Diagnostic]:
    if not isinstance(value, dict):
        yield mistyped(value, "a JSON object", where)
        return
    for key, member in without_prose(value).items():
        yield from faults_of(member, f"{where}[{shown(key)}]")


def _ports(ports: Any, where: str) -> Iterator[Diagnostic]:
    if not isinstance(ports, list):
        yield mistyped(ports, "a list", where)
        return
    for number, port in enumerate(ports):
        if not isinstance(port, str):
            yield from key_faults(port, f"{where}[{number}]", ("name",), ("kind", "note"))
        if isinstance(port, dict):
            yield from _members(port, f"{where}[{number}]")


_PARTS: dict[str, Callable[[Any, str], Iterator[Diagnostic]]] = {
    "family_hint": _text,
    "model": _model,
    **dict.fromkeys(("embed", "block", "head"), _section),
    "tokenizer": _tokenizer,
    **dict.fromkeys(("inputs", "outputs"), _ports),
    "modes": _members,
}
