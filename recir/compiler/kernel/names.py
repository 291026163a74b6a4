"""Identifiers for generated source."""

from __future__ import annotations

import re
from collections import Counter


class Names:
    """Gives out identifiers. Each has a prefix or a number, so none is a keyword or a primitive."""

    def __init__(self) -> None:
        self._used: Counter[str] = Counter()

    def new(self, prefix: str, hint: str) -> str:
        stem = prefix + "_".join(re.findall("[A-Za-z][A-Za-z0-9]*", hint[:24]) or ["v"])
        self._used[stem] += 1
        return stem if prefix and self._used[stem] == 1 else f"{stem}_{self._used[stem]}"
