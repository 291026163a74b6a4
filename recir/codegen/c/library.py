"""The definitions that printed code relies on: each once, before its first use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from string import Template

from recir.codegen.c.text import template_text

WIDTHS = (4, 8, 16)  # the floats in a register; the preprocessor picks one
SCALAR = (1,)

_NAME = re.compile(r"\b(?:rc|RC)_\w+")
# What the fields in a section's heading match.
_FIELDS = {"e": "(?P<e>[fiu](?:32|64)|b?f16|i8)", "n": r"(?P<n>\d+)", "t": "(?P<t>index|i64)"}
_FILES = ("helpers.h", "integers.h", "doubles.h", "narrowing.h", "rows.h")
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "eq": "=="}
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
    """The helpers and kernels of one file, in order, for registers of any of `widths`."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        self.definitions: list[str] = []
        self._seen: set[str] = set()
        self._defined: set[str] = set()

    def add(self, name: str, text: str) -> None:
        """Adds the definition of `name`, after the helpers that it mentions."""
        self.provide(text, name)
        self._defined.add(name)
        self.definitions.append(text)

    def provide(self, text: str, own: str = "") -> None:
        """Adds the helpers that the text mentions."""
        self._seen.add(own)
        for name in _NAME.findall(text):
            if name not in self._seen:
                self._seen.add(name)
                if helper := _helper(name, self._widths):
                    self.add(name, helper)

    def renamed(self, suffix: str) -> str:
        """A second copy of the definitions so far, which can stand beside the first."""
        text = "\n".join(self.definitions)
        return _NAME.sub(lambda name: name[0] + suffix * (name[0] in self._defined), text)


def _helper(name: str, widths: Sequence[int]) -> str | None:
    """The definition from the first section of the templates whose heading matches the name."""
    if each := _EACH.fullmatch(name):
        return _each_macro(int(each[1]), widths)
    for heading, body in _sections():
        if match := heading.fullmatch(name):
            fields = match.groupdict()
            element, infix = fields.get("e"), _RELATIONS.get(fields.get("op", ""))
            loaded = "f32" if element in ("f16", "bf16", "i8") else element
            return body.substitute(fields, v=loaded, is_f32=int(element == "f32"), infix=infix)
    return None


def _each_macro(lanes: int, widths: Sequence[int]) -> str:
    def definition(width: int) -> Iterator[str]:
        numbers = range(lanes // min(most_lanes(lanes), width))
        yield f"#define RC_EACH{lanes}(...) " + " ".join(
            f"RC_AT({r}, __VA_ARGS__)" for r in numbers
        )

    return "\n".join([*by_width(widths, definition), ""])


@cache
def _sections() -> list[tuple[re.Pattern[str], Template]]:
    parts = [part for name in _FILES for part in re.split(r"\n//# (.*)\n", template_text(name))[1:]]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [(re.compile(heading.format(**_FIELDS)), Template(body)) for heading, body in pairs]
