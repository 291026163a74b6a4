"""A document's digest (IR_SPEC 3.10): the SHA-256 of its RFC 8785 form, without its prose."""

from __future__ import annotations

import hashlib
import json
import math
from decimal import Decimal
from typing import Any


def digest(document: Any) -> str | None:
    """None for JSON that the canonical form would not tell from other JSON."""
    try:
        return hashlib.sha256(_canonical(document).encode()).hexdigest()
    except (ValueError, RecursionError):
        return None


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        # A name that is not Unicode, or a number that has no form, counts in prose too.
        members = [(key.encode("utf-16-be"), key, _canonical(item)) for key, item in value.items()]
        kept = (f"{_canonical(key)}:{text}" for _, key, text in sorted(members) if key[:1] != "_")
        return "{" + ",".join(kept) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_canonical, value)) + "]"
    if isinstance(value, float):
        return _number(value)
    if isinstance(value, int) and abs(value) > 2**53:
        raise ValueError("no double holds it")
    return json.dumps(value, ensure_ascii=False).encode().decode()


def _number(value: float) -> str:
    """The shortest digits, placed as ECMAScript places them."""
    if not math.isfinite(value) or repr(value) == "-0.0":
        raise ValueError("it has no canonical form")
    digits = Decimal(repr(value)).normalize()
    return f"{digits:f}" if value == 0 or 1e-6 <= abs(value) < 1e21 else f"{digits:e}"
