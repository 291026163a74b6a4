"""A function as text for people to read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from recir.compiler.kernel.code import (
    Address,
    Block,
    For,
    Function,
    If,
    Instruction,
    Routine,
    arrays_of,
)
from recir.compiler.kernel.integers import Int, Term
from recir.compiler.kernel.names import Names
from recir.compiler.kernel.values import Array, Constant


def dump(function: Function) -> str:
    return "\n".join(_Dumper().function(function)) + "\n"


def linear(parts: list[tuple[str, int]], constant: int) -> str:
    """The sum of each part times its factor, as Python and C spell it."""
    terms = [(text if abs(n) == 1 else f"{text} * {abs(n)}", n) for text, n in parts]
    terms += [(str(abs(constant)), constant)] if constant or not parts else []
    text = "".join(f" {'-' if factor < 0 else '+'} {text}" for text, factor in terms)
    return ("-" if text[1] == "-" else "") + text[3:]


class _Dumper:
    def __init__(self) -> None:
        self._names, self._given = Names(), dict[object, str]()
        self._callees: dict[Function, None] = {}

    def function(self, function: Function) -> Iterator[str]:
        yield f"{function.name}({', '.join(map(self._declared, function.parameters))}):"
        for array in arrays_of(function.body):
            if array not in function.parameters:
                place = f"{self._text(array.within)} + {array.start}" if array.within else "stack"
                yield f"  {self._declared(array)} at {place}"
        yield from self._block(function.body, "  ")
        if function.result is not None:
            yield f"  return {self._text(function.result)}"
        for callee in self._callees:
            yield from ("", *_Dumper().function(callee))

    def _block(self, block: Block, indent: str) -> Iterator[str]:
        for item in block:
            if isinstance(item, Instruction):
                yield indent + self._instruction(item)
                continue
            if isinstance(item, For):
                counter, start, stop = map(self._text, item[:3])
                yield f"{indent}for {counter} from {start} to {stop}:"
            elif isinstance(item, If):
                yield f"{indent}if {self._text(item.test)}:"
            else:
                first, stop, trips = map(self._text, (*item.given[:2], item.trips))
                yield f"{indent}threads take {first} to {stop} of {trips}:"
            yield from self._block(item.body, indent + "  ")
            if isinstance(item, If) and item.otherwise:
                yield f"{indent}else:"
                yield from self._block(item.otherwise, indent + "  ")

    def _instruction(self, item: Instruction) -> str:
        op, detail = item.op, item.detail
        if isinstance(detail, Function):
            self._callees[detail] = None
            op, detail = detail.name, None
        elif isinstance(detail, Routine):
            op, detail = detail.name, detail.settings
        elif op == "math":
            op, detail = detail, None
        result = f"{self._declared(item.result)} = " if item.result else ""
        suffix = "" if detail is None or detail is False else f" {{{detail!r}}}"
        return f"{result}{op} {', '.join(map(self._text, item.args))}".rstrip() + suffix

    def _declared(self, thing: Any) -> str:
        kind = f"{thing.element}[{thing.size or ''}]" if isinstance(thing, Array) else thing.type
        return f"{self._text(thing)}: {kind}"

    def _text(self, thing: Any) -> str:
        if isinstance(thing, Constant):
            return f"{thing.type}({thing.number!r})"
        if isinstance(thing, Address):
            return f"{self._text(thing.array)}[{self._text(thing.at)}]"
        if isinstance(thing, Int):
            return linear([(self._text(atom), n) for atom, n in thing.terms], thing.constant)
        if isinstance(thing, Term):
            return f"{thing.op}({', '.join(map(self._text, thing.args))})"
        if thing not in self._given:
            self._given[thing] = self._names.new("", thing.hint)
        return self._given[thing]
