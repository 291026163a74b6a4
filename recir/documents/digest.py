"""A document's digest (IR_SPEC 3.10): the SHA-256 of its RFC 8785 form, without its prose."""

from __future__ import annotations

import hashlib
import json
import math
from decimal import Decimal
from typing import Any


def digest(document: Any) -> str | None:
    """The SHA-256 of the canonical form, or None if that would not tell it from other JSON."""
    try:
        return hashlib.sha256(canonical(document).encode()).hexdigest()
    except (ValueError, RecursionError):
        return None


def canonical(value: Any, keeps_prose: bool = False) -> str:
    """Raises a ValueError that says why, if there is no such form."""
    if isinstance(value, dict):
        # A name that is not Unicode, or a number that has no form, counts in prose too.
        members = sorted(
            (key.encode("utf-16-be"), key, canonical(item, keeps_prose))
            for key, item in value.items()
        )
        kept = (
            f"{canonical(key)}:{text}" for _, key, text in members if keeps_prose or key[:1] != "_"
        )
        return "{" + ",".join(kept) + "}"
    if isinstance(value, list):
        return "[" + ",".join(canonical(item, keeps_prose) for item in value) + "]"
    if isinstance(value, float):
        return _number(value)
    if isinstance(value, int) and abs(value) > 2**53:
        raise ValueError("an integer is beyond 2^53")
    return json.dumps(value, ensure_ascii=False).encode().decode()


def _number(value: float) -> str:
    """The shortest digits, placed as ECMAScript places them."""
    if not math.isfinite(value) or repr(value) == "-0.0":
        raise ValueError(f"the number {value} has no canonical form")
    digits = Decimal(repr(value)).normalize()
    return f"{digits:f}" if value == 0 or 1e-6 <= abs(value) < 1e21 else f"{digits:e}"
