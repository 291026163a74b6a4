"""Collects diagnostics, and words their carets and suggestions."""

from __future__ import annotations

import difflib
import json
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

from recir.errors import Diagnostic, violation

MAX_PER_RULE = 200
_WINDOW = 96
_LONGEST_SUGGESTION = 40
_SUGGESTIONS_PER_RULE = 16
_MOST_CANDIDATES = 1024


class Location(NamedTuple):
    """A declaration or a body, and its name in messages, such as `update[1]`."""

    where: str
    text: str


class Report:
    def __init__(self) -> None:
        self._errors: list[Diagnostic] = []
        self._counts: Counter[int | str] = Counter()

    def add(self, rule: int | str, text: str, where: str | None = None) -> None:
        if self._admits(rule):
            self._errors.append(violation(rule, text, where))

    def point(self, rule: int | str, text: str, place: Location, column: int) -> None:
        """Adds an error that shows its text with a caret."""
        if self._admits(rule):
            message = text + excerpt(place.text, column)
            self._errors.append(violation(rule, message, place.where, column))

    def suggest(self, rule: int, word: str, names: Iterable[str]) -> str:
        """`suggestion`, for the first errors only: the search is slow."""
        return suggestion(word, names) if self._counts[rule] < _SUGGESTIONS_PER_RULE else ""

    def is_full(self, rule: int) -> bool:
        return self._counts[rule] >= MAX_PER_RULE

    def errors(self) -> list[Diagnostic]:
        """Lowest rule first, and in the order found within a rule."""
        return sorted(self._errors, key=lambda error: int(str(error.rule).rstrip("a")))

    def _admits(self, rule: int | str) -> bool:
        self._counts[rule] += 1
        return self._counts[rule] <= MAX_PER_RULE


def excerpt(text: str, column: int) -> str:
    """Two indented lines: the text around a column, and a caret under it."""
    start = max(0, min(column - 1 - _WINDOW // 2, len(text) - _WINDOW))
    before = ("..." if start else "") + _printable(text[start : column - 1])
    after = _printable(text[column - 1 : start + _WINDOW])
    if start + _WINDOW < len(text):
        after += "..."
    return f"\n    {before}{after}\n    {' ' * len(before)}^"


def suggestion(word: str, names: Iterable[str]) -> str:
    """`; did you mean "name"?` for the closest of `names`, or nothing."""
    if len(word) > _LONGEST_SUGGESTION:
        return ""
    folded = {name.lower(): name for name in islice(names, _MOST_CANDIDATES) if name != word}
    close = difflib.get_close_matches(word.lower(), folded, n=1)
    return f"; did you mean {shown(folded[close[0]])}?" if close else ""


def shown(value: Any, width: int = 60) -> str:
    """A JSON value as a message quotes it: short, on one line and safe to print."""
    if isinstance(value, str):
        text = f'"{_printable(value[:width])}"'
        return text if len(value) <= width else f'{text[:-1]}..."'
    text = json.dumps(value)
    return text if len(text) <= width else f"{text[:width]}..."


def listed(names: Iterable[str], most: int = 12) -> str:
    every = list(islice(names, most + 1))
    return _printable(", ".join(every[:most])) + (", ..." if len(every) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def _printable(text: str) -> str:
    """Tabs become spaces, so that a caret lines up; control characters become escapes."""
    spaced = text.replace("\t", " ")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in spaced)
