"""The sizes and switches in a model's own metadata, read with their types."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from recir.documents.outline import is_count
from recir.errors import UsageError
from recir.frontends.language.report import shown


class Settings:
    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self.origin, self._values, self._prefix = origin, values, prefix

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(self._prefix + key, default)

    def count(self, key: str, default: int | None = None) -> int:
        if not is_count(value := self.get(key, default)):
            raise self.unusable(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.unusable(key, "a number from 0 up")
        return value

    def switch(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.unusable(key, "true or false")
        return value

    def unusable(self, key: str, wanted: str) -> UsageError:
        name = self._prefix + key
        found = shown(self._values[name]) if name in self._values else "missing"
        return UsageError(f"{name} in {self.origin} must be {wanted}, and is {found}")
