"""The sizes and switches in a model's own metadata, read with their types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from recir.documents.outline import DeclinedError, is_count
from recir.documents.steps import MAX_STEPS
from recir.errors import UsageError
from recir.frontends.language.limits import enforce
from recir.frontends.language.report import shown

_LARGEST = 2.0**127


class Settings:
    """A setting that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self.origin, self._values, self._prefix = origin, values, prefix
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(self._prefix + key)
        return default if value is None else value

    def is_null(self, key: str) -> bool:
        return self._values.get(self._prefix + key, 0) is None

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if not is_count(value, least) or value >= 2**63:
            raise self.unusable(key, "a positive integer" if least else "an integer from 0 up")
        return value

    def layers(self, key: str, default: int | None = None) -> int:
        enforce(count := self.count(key, default), MAX_STEPS, self.origin, "layers")
        return count

    def number(self, key: str, default: float | None = None) -> float:
        if not _is_number(value := self.get(key, default)):
            raise self.unusable(key, "a number from 0 up")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        if not _is_number(value := self.get(key, default)) or value < 1 / _LARGEST:
            raise self.unusable(key, "a positive number")
        return value

    def numbers(self, key: str, count: int) -> list[float]:
        """A list of `count` factors, which default to 1."""
        values = self.get(key, [1] * count)
        if not isinstance(values, list) or len(values) != count or not all(map(_is_number, values)):
            raise self.unusable(key, f"a list of {count} numbers from 0 up")
        return values

    def switch(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.unusable(key, "true or false")
        return value

    def choice(self, key: str, *known: Any) -> Any:
        """One of the values that recir implements, of which the first is the default."""
        if (value := self.get(key, known[0])) not in known:
            raise self.declined(key)
        return value

    def by_layer(
        self, key: str, default: Sequence[bool], meanings: Mapping[Any, bool]
    ) -> list[bool]:
        """A list with one of `meanings` for each layer."""
        if (values := self.get(key)) is None:
            return list(default)
        if not isinstance(values, list) or len(values) != len(default):
            raise self.unusable(key, f"a list with an entry for each of the {len(default)} layers")
        if any(value not in list(meanings) for value in values):
            raise self.declined(key)
        return [meanings[value] for value in values]

    def part(self, key: str) -> Settings:
        """The settings in an object, which may be absent."""
        if not isinstance(values := self.get(key, {}), dict):
            raise self.unusable(key, "a JSON object")
        return Settings(values, f"{key} of {self.origin}")

    def refuse_unread(self, neutral: Mapping[str, Any], **several: tuple[Any, ...]) -> None:
        """Refuses a setting that nothing has asked for, unless it has a value without effect."""
        for key, values in ({key: (value,) for key, value in neutral.items()} | several).items():
            if key not in self._read:
                self.choice(key, *values)

    def declined(self, key: str) -> DeclinedError:
        setting = f"{self._prefix}{key} {shown(self.get(key))}"
        return DeclinedError(f"{self.origin} has the {setting}, which recir does not implement")

    def unusable(self, key: str, wanted: str) -> UsageError:
        name = self._prefix + key
        found = shown(self._values[name]) if name in self._values else "missing"
        return UsageError(f"{name} in {self.origin} must be {wanted}, and is {found}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _LARGEST
