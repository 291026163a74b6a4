"""A C file under construction: the prelude, then functions and data, each after what it uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from recir.codegen.c import spelling, text
from recir.codegen.c.library import SCALAR, WIDTHS, Library, by_width
from recir.codegen.c.printer import Printer
from recir.codegen.c.stack import most_stack
from recir.compiler.kernel import math, routines
from recir.compiler.kernel.code import Function, Routine, instructions
from recir.compiler.kernel.values import Constant

_MOST_INLINED = 64  # calls of exp and its kin in a kernel; more would take long to compile
_SHORT = 24  # instructions of a math function that the scalar target still inlines
_AVX2 = "_avx2"  # ends the names in the second copy of the kernels, as dispatch.c expects


class Unit:
    """One C file. Its own names start with `rc_` and end in a digit, unlike public ones."""

    def __init__(self, flush_subnormals: bool, is_scalar: bool) -> None:
        self._flush_subnormals, self.is_scalar = flush_subnormals, is_scalar
        self.widths: Sequence[int] = SCALAR if is_scalar else WIDTHS
        self._library = Library(self.widths)
        self._for_avx2 = ""
        self._names: dict[Hashable, str] = {}
        self._stems: Counter[str] = Counter()
        self._arrays: dict[str, np.ndarray] = {}
        self._inlined = 0
        self.stack_bytes = 0  # for a call of any kernel

    def kernel(self, function: Function) -> str:
        """Defines a kernel, and returns its name.

        It is never inlined, so that no arithmetic moves past a change of the floating-point mode.
        """
        name, self._inlined = self._new(function.name), 0
        self._library.add(name, Printer(function, self).text(name, "RC_NOINLINE"))
        self.stack_bytes = max(self.stack_bytes, most_stack(function))
        return name

    def dispatched(self, function: Function) -> str:
        """Defines a kernel, and returns an expression that picks its AVX2 copy at run time.

        All that was defined before it gets such a copy too.
        """
        name = self.kernel(function)
        if self.is_scalar:
            return name
        self._for_avx2 = self._library.renamed(_AVX2)
        return f"RC_DISPATCHED({name})"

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

        def printed(function: Function, width: int | None = None) -> str:
            qualifiers = "RC_INLINE" if function.inline else "RC_NOINLINE"
            return Printer(function, self, width).text(name, qualifiers)

        if isinstance(called, Function):
            self._library.add(name, printed(called))
        else:
            each = by_width(
                self.widths, lambda w: [printed(routines.define(called, w), w).rstrip()]
            )
            self._library.add(name, "\n".join([*each, ""]))
        return name

    def math(self, name: str, lanes: int) -> str:
        spelled = f"rc_{name}_x{lanes}"
        if spelled not in self._names:
            self._names[spelled] = spelled
            function = math.define(name, lanes, lanes)
            is_long = name in math.LONG or len(function.body) > _SHORT
            is_out_of_line = name in math.OUT_OF_LINE or (self.is_scalar and is_long)
            qualifiers = "RC_NOINLINE" if is_out_of_line else "RC_INLINE"
            self._library.add(
                spelled, Printer(function, self, single=True).text(spelled, qualifiers)
            )
        return spelled

    def long_math(self, name: str, lanes: int) -> Function | None:
        function = math.define(name, lanes, lanes)
        called = (i.detail for i in instructions(function.body) if i.op == "math")
        if self.is_scalar or not any(each in math.LONG for each in (name, *called)):
            return None
        self._inlined += 1
        return function if self._inlined <= _MOST_INLINED else _out_of_line(function)

    def table(self, numbers: Sequence[Constant]) -> str:
        key = tuple(numbers)
        if key not in self._names:
            name = self._names[key] = self._new("table")
            kind, listed = numbers[0].type.element, ", ".join(map(spelling.number, numbers))
            declared = f"static const rc_{kind} {name}[] RC_ALIGNED RC_ATTRIBUTE(unused)"
            self._library.add(name, f"{declared} = {{{listed}}};\n")
        return self._names[key]

    def chunks(self, opening: str, closing: str) -> Iterator[bytes]:
        """The file, in pieces. `closing` is C that uses what has been defined."""
        flush = f"#define RC_FLUSH_SUBNORMALS {int(self._flush_subnormals)}\n"
        fixed = ("prelude.h", "scalar.h" if self.is_scalar else "vectors.h", "rules.c")
        self._library.provide(closing)
        parts = [opening, flush, *map(text.template_text, fixed), *self._library.definitions]
        if self._for_avx2:
            parts.append(text.template("dispatch.c", kernels=self._for_avx2))
        yield "\n".join([*parts, ""]).encode()
        for name, array in self._arrays.items():
            yield from (text.numbers if self.is_scalar else text.data)(name, array)
        yield f"\n{closing}".encode()

    def _new(self, hint: str) -> str:
        stem = "".join(c for c in hint if c.isascii() and (c.isalpha() or c == "_"))
        self._stems[stem] += 1
        return f"rc_{stem}{self._stems[stem]}"


@cache
def _out_of_line(function: Function) -> Function:
    return replace(function, inline=False)
