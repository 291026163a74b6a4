"""A C file under construction: the prelude, then functions and data, each after what it uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from recir.codegen.c import spelling, text
from recir.codegen.c.library import WIDTHS, Library, by_width
from recir.codegen.c.printer import Printer
from recir.compiler.kernel import math, routines
from recir.compiler.kernel.code import Function, Routine, instructions
from recir.compiler.kernel.values import Constant

_MOST_INLINED = 64  # calls of exp and its kin in a kernel; more would take long to compile


class Unit:
    """Its own names start with `rc_` and end in a digit, so that none is an export's public one."""

    def __init__(self, flush_subnormals: bool) -> None:
        self._flush_subnormals = flush_subnormals
        self._library = Library()
        self._names: dict[Hashable, str] = {}
        self._stems: Counter[str] = Counter()
        self._arrays: dict[str, np.ndarray] = {}
        self._inlined = 0

    @property
    def data_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def kernel(self, function: Function) -> str:
        """It is never inlined, so no arithmetic moves past a change of the floating-point mode."""
        name, self._inlined = self._new(function.name), 0
        self._library.add(Printer(function, self).text(name, "RC_APART"))
        return name

    def data(self, array: np.ndarray) -> str:
        """The name of the array's bytes, which are embedded once."""
        key = ("data", id(array))
        if key not in self._names:
            self._names[key] = self._new("data")
            self._arrays[self._names[key]] = array
        return self._names[key]

    def function(self, called: Function | Routine) -> str:
        if called in self._names:
            return self._names[called]
        name = self._names[called] = self._new(called.name)

        def printed(function: Function, widths: Sequence[int]) -> str:
            qualifiers = "RC_INLINE" if function.inline else "RC_APART"
            return Printer(function, self, widths).text(name, qualifiers)

        if isinstance(called, Function):
            self._library.add(printed(called, WIDTHS))
        else:
            each = by_width(WIDTHS, lambda w: [printed(routines.define(called, w), [w]).rstrip()])
            self._library.add("\n".join([*each, ""]))
        return name

    def math(self, name: str, lanes: int) -> str:
        spelled = f"rc_{name}_x{lanes}"
        if spelled not in self._names:
            self._names[spelled] = spelled
            printer = Printer(math.define(name, lanes, lanes), self, single=True)
            self._library.add(
                printer.text(spelled, "RC_APART" if name in math.OUT_OF_LINE else "RC_INLINE")
            )
        return spelled

    def long_math(self, name: str, lanes: int) -> Function | None:
        function = math.define(name, lanes, lanes)
        called = (i.detail for i in instructions(function.body) if i.op == "math")
        if not any(each in math.LONG for each in (name, *called)):
            return None
        self._inlined += 1
        return function if self._inlined <= _MOST_INLINED else _apart(function)

    def table(self, numbers: Sequence[Constant]) -> str:
        key = tuple(numbers)
        if key not in self._names:
            name = self._names[key] = self._new("table")
            kind, listed = numbers[0].type.element, ", ".join(map(spelling.number, numbers))
            self._library.add(
                f"static const rc_{kind} {name}[] __attribute__((aligned(64), unused)) = "
                f"{{{listed}}};\n"
            )
        return self._names[key]

    def chunks(self, opening: str, closing: str) -> Iterator[bytes]:
        """The file, in pieces. `closing` is C that uses what has been defined."""
        flush = f"#define RC_FLUSH_SUBNORMALS {int(self._flush_subnormals)}\n"
        fixed = (text.packaged(name) for name in ("prelude.h", "rules.c"))
        yield "\n".join([opening, flush, *fixed, *self._library.definitions, ""]).encode()
        for name, array in self._arrays.items():
            yield from text.data(name, array)
        yield f"\n{closing}".encode()

    def _new(self, hint: str) -> str:
        stem = "".join(c for c in hint if c.isascii() and (c.isalpha() or c == "_"))
        self._stems[stem] += 1
        return f"rc_{stem}{self._stems[stem]}"


@cache
def _apart(function: Function) -> Function:
    return replace(function, inline=False)
