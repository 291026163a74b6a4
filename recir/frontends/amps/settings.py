"""Reads the members of a JSON object, and refuses unknown ones."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from recir.errors import UsageError
from recir.frontends.language.report import listed, shown, suggestion

_LARGEST = 2**24
_RATES = 1000, 10**6  # Hz


class Settings:
    """A JSON value at a known place in a file. A member that is null counts as missing."""

    def __init__(self, value: Any, title: str, place: str = "") -> None:
        self.value, self._title, self._place = value, title, place

    def fault(self, text: str) -> UsageError:
        return UsageError(f"{self._title}: {self._place or 'the model'} {text}")

    def only(self, *keys: str) -> Settings:
        """Itself, if it is an object with no other members."""
        for key in self._members():
            if key not in keys:
                hint = suggestion(key, keys) or f"; recir knows {', '.join(keys)}"
                raise self.fault(f"has the unknown key {shown(key)}{hint}")
        return self

    def __contains__(self, key: str) -> bool:
        return self._members().get(key) is not None

    def __getitem__(self, key: str) -> Settings:
        if key not in self:
            raise self.fault(f"has no {shown(key)}")
        return self.get(key, None)

    def get(self, key: str, default: Any) -> Settings:
        value = self.value[key] if key in self else default
        return Settings(value, self._title, f"{self._place}.{key}".lstrip("."))

    def replaced(self, value: Any) -> Settings:
        return Settings(value, self._title, self._place)

    def items(self, count: int | None = None, least: int = 1) -> list[Settings]:
        if not isinstance(self.value, list) or len(self.value) < least:
            raise self._wanted("a list with something in it" if least else "a list")
        if count not in (None, len(self.value)):
            raise self.fault(f"has {len(self.value)} items, where {count} are needed")
        pairs = enumerate(self.value)
        return [Settings(item, self._title, f"{self._place}[{at}]") for at, item in pairs]

    def each(self, count: int) -> list[Settings]:
        """A value for each of so many layers, from a list or from one value for all."""
        return self.items(count) if isinstance(self.value, list) else [self] * count

    def size(self, least: int = 1) -> int:
        value = self.value
        if type(value) not in (int, float) or not least <= value <= _LARGEST or value % 1:
            raise self._wanted(f"a whole number from {least} to 2^24")
        return int(value)

    def expect(self, size: int, reason: str) -> None:
        if self.size() != size:
            raise self.fault(f"is {self.size()}, but {reason} {size}")

    def divisor(self, *sizes: int) -> int:
        """A number of groups."""
        if any(size % self.size() for size in sizes):
            raise self.fault(f"is {self.size()}, which must divide {sizes[0]} and {sizes[1]}")
        return self.size()

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self._wanted("true or false")
        return self.value

    def choice(self, known: Collection[str]) -> str:
        if not isinstance(self.value, str) or self.value not in known:
            hint = isinstance(self.value, str) and suggestion(self.value, known)
            hint = hint or f"; recir knows {listed(known, 20)}"
            raise self.fault(f"is {shown(self.value)}, which is unknown{hint}")
        return self.value

    def rate(self) -> int | None:
        """A sample rate in whole Hz. The engine writes -1 for none."""
        if self.value in (None, -1):
            return None
        if type(self.value) not in (int, float) or not _RATES[0] <= self.value <= _RATES[1]:
            raise self._wanted("a sample rate from 1,000 to 1,000,000 Hz")
        return round(self.value)

    def numbers(self, *shapes: tuple[int, ...]) -> np.ndarray:
        """Finite float32 numbers, in one of the shapes if any are given."""
        items = np.array(self.value, object)
        if not all(type(item) in (int, float) for item in items.ravel()):
            raise self.fault("must hold numbers alone, in lists of equal length")
        if shapes and items.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise self.fault(f"has the shape {list(items.shape)}, where {wanted} is needed")
        with np.errstate(over="ignore"):
            found = items.astype(np.float64).astype(np.float32)
        if not np.isfinite(found).all():
            raise self.fault("holds a number that is not a finite float32")
        return found

    def _members(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            raise self._wanted("an object")
        return self.value

    def _wanted(self, what: str) -> UsageError:
        return self.fault(f"must be {what}, not {shown(self.value)}")
