"""How C spells types, numbers, integer forms and the operations on one register."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from recir.compiler.kernel.integers import Atom, Int
from recir.compiler.kernel.values import BOOL, F32, F64, I32, I64, Constant, Element, Value

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
}
_WRAPPING = ("add", "sub", "mul", "shl")  # C leaves them undefined where signed integers overflow
_TERMS = {
    "mul": "(rc_{t})({}) * ({})",
    "div": "rc_div_{t}({}, {})",
    "mod": "rc_mod_{t}({}, {})",
    "min": "rc_min_{t}({}, {})",
    "max": "rc_max_{t}({}, {})",
    "less": "({} < {})",
    "equal": "({} == {})",
    "inside": "rc_inside_{t}({}, {})",
    "select": "(({}) != 0 ? {} : {})",
}
_ON_DOUBLES = ("add", "sub", "mul", "div", "lt", "le", "eq")


class Register(NamedTuple):
    """The type of each register of a vector. A lane of a mask is 32 ones or 32 zeros."""

    element: Element
    lanes: int  # at most

    @property
    def suffix(self) -> str:
        return f"{I32 if self.element is BOOL else self.element}x{self.lanes}"

    @property
    def integers(self) -> Register:
        return self._replace(element=I64 if self.element.bytes == 8 else I32)

    def __str__(self) -> str:
        return f"rc_{self.suffix}" if self.lanes > 1 else f"rc_{self.element}"


def number(constant: Constant) -> str:
    """A literal for one lane of the constant."""
    element, value = constant.type.element, constant.number
    if not element.is_float:
        suffix = "LL" * (element is I64)
        if value == -(2 ** (8 * element.bytes - 1)):  # its magnitude does not fit the type
            return f"({value + 1}{suffix} - 1)"
        return f"{value}{suffix}" if value >= 0 else f"({value}{suffix})"
    if math.isnan(value):
        return f"rc_{element}_of_bits({'0x7FC00000' if element is F32 else '0x7FF8LL << 48'})"
    if math.isinf(value):
        magnitude = f"rc_{element}_of_bits({'0x7F800000' if element is F32 else '0x7FF0LL << 48'})"
    elif element is not F32:
        magnitude = repr(abs(value))
    else:
        magnitude = f"{np.float32(abs(value)) if abs(value) >= 2.0**-126 else abs(value)!s}f"
    return f"(-{magnitude})" if math.copysign(1, value) < 0 else magnitude


def integer_type(*forms: Int) -> str:
    """`index` if 32 bits hold every partial sum of the forms, and otherwise `i64`."""
    reaches = (
        abs(form.constant) + sum(abs(by) * max(-atom.least, atom.most) for atom, by in form.terms)
        for form in forms
    )
    return "index" if max(reaches) < 2**31 - 1 else "i64"


def integer(form: Int, name_of: Callable[[Value], str]) -> str:
    def spelled(atom: Atom) -> str:
        if isinstance(atom, Value):
            return name_of(atom)
        args, divisor = [integer(arg, name_of) for arg in atom.args], atom.args[-1].known
        text, divides = _TERMS[atom.op], atom.op in ("div", "mod")
        if divides and divisor and divisor.bit_count() == 1:
            way = f">> {divisor.bit_length() - 1}" if atom.op == "div" else f"& {divisor - 1}"
            return f"((rc_{integer_type(*atom.args)})({args[0]}) {way})"
        if divides and atom.args[0].least < 0:
            text = text.replace("rc_", "rc_signed_")
        return text.format(*args, t=integer_type(Int.of(atom), *atom.args))

    def widened(atom: Atom) -> str:
        is_narrower = integer_type(Int.of(atom)) != kind
        return "(rc_i64)" * is_narrower + spelled(atom)

    kind = integer_type(form)
    parts = [
        (factor, widened(atom) + f" * {abs(factor)}" * (abs(factor) != 1))
        for atom, factor in sorted(form.terms, key=lambda term: -term[1])
    ]
    if form.constant or not parts:
        parts.append((form.constant, str(abs(form.constant))))
    text = "".join(f" {'-' if sign < 0 else '+'} {size}" for sign, size in parts)
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


def splat(scalar: str, register: Register) -> str:
    if register.lanes == 1:
        return scalar
    return f"rc_splat_{register.suffix}({'-' * (register.element is BOOL)}{scalar})"


def operation(op: str, args: Sequence[str], given: Register, result: Register) -> str:
    """Spells a lanewise op in C.

    `given` is the type of the last operand. Operands and result bind as tightly as a cast.
    """
    is_vector = result.lanes > 1
    if op in _WRAPPING and given.element.is_integer:
        unsigned = str(given).replace("_i", "_u")
        right = args[1] if op == "shl" else f"({unsigned}){args[1]}"
        return f"({given})(({unsigned}){args[0]} {_INFIX[op]} {right})"
    if op in _INFIX:
        text = f"({args[0]} {_INFIX[op]} {args[1]})"
        if result.element is BOOL and is_vector and given.element.bytes == 8:
            return f"__builtin_convertvector({text}, {result})"
        return text
    return _OTHERS[op](*args, given, result)


def scalar_helper(op: str, args: Sequence[str], given: Element, result: Element) -> str | None:
    """A helper's call for an operation that may need a 32-bit compiler's library, or None."""
    if op == "convert" and F64 in (given, result) and {given, result} & {F32, I32}:
        return f"rc_{result}_of_{given}({args[0]})"
    if given is F64 and op in _ON_DOUBLES:
        return f"rc_f64_{op}({', '.join(args)})"
    return f"rc_truncated_div({', '.join(args)})" if given is I64 and op == "div" else None


def _select(mask: str, a: str, b: str, given: Register, result: Register) -> str:
    if result.lanes == 1:
        return f"({mask} ? {a} : {b})"
    if result.element.bytes == 8:
        mask = f"__builtin_convertvector({mask}, {result.integers})"
    return f"RC_SELECT({result}, {result.integers}, {mask}, {a}, {b})"


def _absolute(x: str, given: Register, result: Register) -> str:
    if result.lanes == 1:
        return f"rc_abs_{result.element}({x})"
    rest = "0x7FFFFFFF" if result.element is F32 else "0x7FFFFFFFFFFFFFFFLL"
    return f"({result})(({result.integers}){x} & {rest})"


def _convert(x: str, given: Register, result: Register) -> str:
    if result.element is BOOL:
        return operation("not", [operation("eq", [x, "0"], given, result)], result, result)
    if result.lanes == 1:
        return f"({result}){x}"
    return f"__builtin_convertvector({'-' * (given.element is BOOL)}{x}, {result})"


def _bitcast(x: str, given: Register, result: Register) -> str:
    if result.lanes == 1 and given != result:
        return f"{result}_of_bits({x})"
    return f"({result}){x}"


_OTHERS: dict[str, Callable[..., str]] = {
    "select": _select,
    "abs": _absolute,
    "convert": _convert,
    "bitcast": _bitcast,
    "copy": lambda x, *_: x,
    "neg": lambda x, *_: f"(-{x})",
    "not": lambda x, given, _: f"({'!' if given == Register(BOOL, 1) else '~'}{x})",
    "fence": lambda x, given, _: f"rc_fence_x{given.lanes}({x})",
    "sqrt": lambda x, given, _: f"rc_sqrt_x{given.lanes}({x})",
}
OPERATIONS = frozenset([*_INFIX, *_OTHERS])
