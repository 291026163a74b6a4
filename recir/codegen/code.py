"""Code under construction: values in nested blocks, and how they become lines of text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

# How tightly a piece of text binds.
ATOM, NEGATION, PRODUCT, SUM = 0, 1, 2, 3
_LONGEST_INLINE = 60


class Names:
    """Hands out identifiers. Each has a prefix or a number, so none is a keyword or a primitive."""

    def __init__(self) -> None:
        self._used: Counter[str] = Counter()

    def new(self, prefix: str, hint: str) -> str:
        stem = prefix + "_".join(re.findall("[A-Za-z][A-Za-z0-9]*", hint[:24]) or ["v"])
        self._used[stem] += 1
        return stem if prefix and self._used[stem] == 1 else f"{stem}_{self._used[stem]}"


@dataclass(eq=False)
class Value:
    """`template` has a `{}` for each argument."""

    template: str
    args: tuple[Value, ...]
    block: Block
    hint: str = "v"
    binding: int = ATOM
    pinned: bool = False  # it reads memory or is assigned again, so it cannot move or be repeated
    constant: float | None = None


@dataclass(eq=False)
class Line:
    template: str
    args: tuple[Value, ...] = ()
    stores: str | None = None  # a temporary: the line is left out if nothing loads that


@dataclass(eq=False)
class Block:
    header: str = ""
    depth: int = 0
    items: list[Value | Line | Block] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)

    def inner(self, header: str) -> Block:
        """A block to be added when it is complete, so that what it hoists comes before it."""
        return Block(header, self.depth + 1)

    def value(self, template: str, *args: Value, **details: object) -> Value:
        value = Value(template, args, self, **details)  # type: ignore[arg-type]
        self.items.append(value)
        return value

    def line(self, template: str, *args: Value, stores: str | None = None) -> None:
        self.items.append(Line(template, args, stores))


def deepest(*blocks: Block) -> Block:
    return max(blocks, key=lambda block: block.depth)


class Printer:
    """Names the values that are used twice or elsewhere, and writes the others in place."""

    def __init__(self, root: Block, loaded: set[str], names: Names) -> None:
        self._loaded, self._names = loaded, names
        self._uses: Counter[Value] = Counter()
        self._text: dict[Value, tuple[str, int]] = {}
        self._count(root)
        self.lines = list(self._block(root))

    def _is_live(self, item: Value | Line) -> bool:
        if isinstance(item, Value):
            return item in self._uses
        return item.stores is None or item.stores in self._loaded

    def _count(self, block: Block) -> None:
        for item in reversed(block.items):
            if isinstance(item, Block):
                self._count(item)
            elif self._is_live(item):
                for arg in item.args:
                    self._uses[arg] += 1 if arg.block is block else 2

    def _block(self, block: Block) -> Iterator[str]:
        indent = "    " * (block.depth + 1)
        for item in block.items:
            if isinstance(item, Block):
                if body := list(self._block(item)):
                    yield indent + item.header
                    yield from body
            elif self._is_live(item) and (text := self._item(item)):
                yield indent + text

    def _item(self, item: Value | Line) -> str | None:
        binding = item.binding if isinstance(item, Value) else ATOM
        operands = []
        for position, arg in enumerate(item.args):
            text, own = self._text[arg]
            # Equal operators need parentheses on the right: nothing here is associative.
            loose = own > binding or (own == binding and position == len(item.args) - 1)
            operands.append(f"({text})" if binding != ATOM and loose else text)
        text = item.template.format(*operands)
        if isinstance(item, Line):
            return text
        once = self._uses[item] == 1 and not item.pinned and len(text) <= _LONGEST_INLINE
        if once or item.constant is not None:
            self._text[item] = text, item.binding
            return None
        name = self._names.new("", item.hint)
        self._text[item] = name, ATOM
        return f"{name} = {text}"
