"""The definitions that printed code relies on: each once, before its first use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from string import Template

from recir.codegen.c.text import packaged

WIDTHS = (4, 8, 16)  # the floats in a register; the preprocessor picks one

_NAME = re.compile(r"\b(?:rc|RC)_\w+")
_FIELDS = {"e": "(?P<e>[fiu](?:32|64)|b?f16|i8)", "n": r"(?P<n>\d+)"}
_EACH = re.compile(r"RC_EACH(\d+)")


def most_lanes(lanes: int) -> int:
    """The lanes in each register of a vector, where registers are widest."""
    return min(lanes & -lanes, WIDTHS[-1])


def by_width(widths: Sequence[int], lines: Callable[[int], Iterable[str]]) -> Iterator[str]:
    """The lines for each width of register, for the preprocessor to choose from."""
    if len(widths) == 1:
        yield from lines(widths[0])
        return
    for width in widths:
        yield f"#{'el' * (width != widths[0])}if RECIR_LANES == {width}"
        yield from lines(width)
    yield "#endif"


class Library:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._seen: set[str] = set()

    def add(self, text: str) -> None:
        """Adds a definition, after the helpers that it mentions."""
        for name in _NAME.findall(text):
            if name not in self._seen:
                self._seen.add(name)
                if helper := _helper(name):
                    self.add(helper)
        self.definitions.append(text)


def _helper(name: str) -> str | None:
    if each := _EACH.fullmatch(name):
        return _repeater(int(each[1]))
    for heading, body in _sections():
        if match := heading.fullmatch(name):
            fields = match.groupdict()
            element = fields.get("e")
            loaded = "f32" if element in ("f16", "bf16", "i8") else element
            return body.substitute(fields, v=loaded, is_f32=int(element == "f32"))
    return None


def _repeater(lanes: int) -> str:
    def definition(width: int) -> Iterator[str]:
        numbers = range(lanes // min(most_lanes(lanes), width))
        yield f"#define RC_EACH{lanes}(...) " + " ".join(
            f"RC_AT({r}, __VA_ARGS__)" for r in numbers
        )

    return "\n".join([*by_width(WIDTHS, definition), ""])


@cache
def _sections() -> list[tuple[re.Pattern[str], Template]]:
    parts = re.split(r"\n//# (.*)\n", packaged("helpers.h"))
    pairs = zip(parts[1::2], parts[2::2], strict=True)
    return [(re.compile(heading.format(**_FIELDS)), Template(body)) for heading, body in pairs]
