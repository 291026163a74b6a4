"""Turns a mapping, JSON text or a file into plain JSON values."""

from __future__ import annotations

import json
import numbers
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from recir import inputs
from recir.errors import LimitError, SpecError, UsageError, violation, worded
from recir.frontends.language.decoding import decoded
from recir.frontends.language.limits import MAX_JSON_BYTES, MAX_JSON_DEPTH, MAX_JSON_VALUES
from recir.frontends.language.report import excerpt, listed, shown, suggestion

# Python refuses to read or print an integer of thousands of digits, and none is of use here.
_INTEGER_DIGITS = 100
_HUGE = 10**_INTEGER_DIGITS


def read_json(source: Any) -> Any:
    """A private copy of a mapping, or the content of JSON text or of the file at a path."""
    if isinstance(source, Mapping):
        return plain_copy(source)
    if isinstance(source, bytes | bytearray) or (isinstance(source, str) and _is_text(source)):
        return parse_json(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"expected a dict, JSON text or a path, not {type(source).__name__}")
    path = os.fsdecode(source)
    inputs.note(path)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {shown(path, 300)}: {reason}") from None
    return parse_json(content, shown(path, 300))


def parse_json(text: str | bytes | bytearray, origin: str = "the text") -> Any:
    """Parses JSON under rule 35. `origin` names the text in messages."""
    if len(text) > MAX_JSON_BYTES:
        raise LimitError(f"{origin} is over recir's limit of {MAX_JSON_BYTES >> 20} MiB of JSON")
    text = (text if isinstance(text, str) else decoded(text)).lstrip("\ufeff")
    if not text.strip():
        raise UsageError(f"{origin} is empty; expected JSON")
    try:
        parsed = json.loads(text, object_pairs_hook=_unique_members, parse_int=_integer)
    except json.JSONDecodeError as error:
        line = text[error.pos - error.colno + 1 :].partition("\n")[0].rstrip("\r")
        raise UsageError(
            f"{origin} is not valid JSON: line {error.lineno}, column {error.colno}: {error.msg}"
            + excerpt(line, error.colno)
        ) from None
    except RecursionError:
        raise _too_deep(origin) from None
    # What the parser's stack just holds would overflow that of whoever walks the values next.
    level = [parsed]
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (nests := [value for value in level if isinstance(value, dict | list)]):
            return parsed
        level = [
            item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)
        ]
    raise _too_deep(origin)


def plain_copy(root: Any) -> Any:
    """A copy made of dict, list, str, int, float, bool and None alone."""
    remaining = MAX_JSON_VALUES
    enclosing: list[int] = []

    def copy(value: Any) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0:
            raise LimitError(f"the JSON is over recir's limit of {MAX_JSON_VALUES:,} values")
        if not isinstance(value, Mapping | list | tuple) and not getattr(value, "ndim", 0):
            return _scalar(value)
        if id(value) in enclosing:
            raise UsageError("the node contains itself, which JSON cannot")
        if len(enclosing) >= MAX_JSON_DEPTH:
            raise _too_deep("the JSON")
        enclosing.append(id(value))
        result: Any
        if isinstance(value, Mapping):
            result = _unique_members([(_key(key), copy(item)) for key, item in value.items()])
        else:
            result = [copy(item) for item in value]
        enclosing.pop()
        return result

    return copy(root)


def fill_sizes(raw: Any, sizes: Mapping[str, int] | None) -> Any:
    """A copy of the node with `sizes` in place of its open indices' `null`."""
    node = plain_copy(raw)
    if sizes is None:
        return node
    if not isinstance(sizes, Mapping):
        raise UsageError(f"sizes must map index names to sizes; got {type(sizes).__name__}")
    if not isinstance(node, dict) or not isinstance(node.get("index"), dict):
        return node  # rule 31 will say so
    declared, option = without_prose(node["index"]), worded("sizes", "--set")
    for name, size in plain_copy(sizes).items():
        if name not in declared:
            hint = suggestion(name, declared) or f"; it has {listed(declared)}"
            raise UsageError(f"{option}: the node has no index {shown(name)}{hint}")
        if not is_size(size):
            raise UsageError(f"{option}: {name} must be a positive integer, not {shown(size)}")
        if declared[name] is None:
            node["index"][name] = size
        elif declared[name] != size:
            raise UsageError(
                f"{option}: the node fixes {name} at {shown(declared[name])}, so it cannot be "
                f"{size}; only an index whose size is null can be filled, as literals may depend "
                "on it"
            )
    return node


def without_prose(members: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if not key.startswith("_")}


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_size(value: Any) -> bool:
    return is_integer(value) and value > 0


def _is_text(source: str) -> bool:
    start = source.lstrip("\ufeff \t\r\n")[:1]
    return (start in ("{", "[", "") or "\n" in source) and not os.path.isfile(source)


def _unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        name = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise SpecError(
            violation(35, f"the member {shown(name)} is given twice in one JSON object")
        )
    return members


def _integer(digits: str) -> int:
    if len(digits) <= _INTEGER_DIGITS:
        return int(digits)
    return -_HUGE if digits.startswith("-") else _HUGE


def _key(key: Any) -> str:
    if isinstance(key, str) or is_integer(key):
        return str(_scalar(key))
    raise UsageError(f"a JSON member's name is a string, not {type(key).__name__}")


def _scalar(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return "".join(value) if type(value) is not str else value
    if is_integer(value):
        return max(-_HUGE, min(int(value), _HUGE))
    if isinstance(value, float):
        return float(value)
    raise UsageError(f"a value of type {type(value).__name__} cannot be part of JSON")


def _too_deep(origin: str) -> LimitError:
    return LimitError(f"{origin} nests deeper than recir's limit of {MAX_JSON_DEPTH} levels")
