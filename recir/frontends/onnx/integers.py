"""Formulas on integers: their type, their bounds, and the integer form of one for floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from recir.compiler.simplify.integers import range_of
from recir.ir import INTEGER_OPS, Const, Expr, Integer, Op, Read, postorder, reads_of, rewrite
from recir.ir.functions import maximum, minimum, where

Bounds = tuple[int, int]  # both allowed

INT64: Bounds = (-(2**63), 2**63 - 1)
EXACT = 2**24  # a float32 holds every integer up to this
ZERO, ONE = Integer(0), Integer(1)
_KEEP_THE_TYPE = ("add", "sub", "mul", "div", "neg", "abs", "max", "min", "where")


class NotWhole(Exception):
    """A formula that has no meaning on integers."""


def bounds_of_type(dtype: np.dtype) -> Bounds:
    """A uint64 is held as the int64 of the same bits."""
    return INT64 if dtype.itemsize == 8 else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def lies_within(inner: Bounds | None, outer: Bounds) -> bool:
    return inner is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


def fits_float(bounds: Bounds | None) -> bool:
    return lies_within(bounds, (-EXACT, EXACT))


def is_integer(formula: Expr) -> bool:
    while isinstance(formula, Op) and formula.name in _KEEP_THE_TYPE:
        formula = formula.args[-1]
    return isinstance(formula, Integer) or (isinstance(formula, Op) and formula.name in INTEGER_OPS)


def moved_by(formula: Expr) -> list[int] | None:
    """The operands among which it chooses; None unless each result is one of them, or 0."""
    if isinstance(formula, Op) and formula.name == "where":
        first, second = map(moved_by, formula.args[1:])
        return None if first is None or second is None else first + second
    if isinstance(formula, Read):
        return [int(formula.tensor)]
    return [] if formula is Const(0) else None


def bounds_of(formula: Expr, operands: Sequence[Bounds | None]) -> Bounds | None:
    """The bounds of a formula on integers, or of one that only chooses among its operands."""
    found: dict[Expr, Bounds | None] = {}
    for expr in postorder(formula):
        args = [found[arg] for arg in expr.args]
        if isinstance(expr, Read):
            found[expr] = operands[int(expr.tensor)]
        elif isinstance(expr, Integer) or expr is Const(0):
            found[expr] = (expr.value, expr.value) if isinstance(expr, Integer) else (0, 0)
        elif isinstance(expr, Op) and expr.name == "where":
            found[expr] = joined(args[1:])
        elif isinstance(expr, Op) and is_integer(expr):
            found[expr] = _of_operation(expr.name, args[0] or INT64, args[-1] or INT64)
        else:
            found[expr] = None
    return found[formula]


def joined(parts: Sequence[Bounds | None]) -> Bounds | None:
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    return min((low for low, _ in known), default=0), max((high for _, high in known), default=0)


def _of_operation(name: str, a: Bounds, b: Bounds) -> Bounds:
    largest = max(-a[0], a[1])
    known = {
        "int": a,
        "less": (0, 1),
        "equal": (0, 1),
        "neg": (-a[1], -a[0]),
        "abs": (0, largest),
        "max": (max(a[0], b[0]), max(a[1], b[1])),
        "min": (min(a[0], b[0]), min(a[1], b[1])),
    }
    if name == "div" and b[0] <= 0:
        return wrapped((-largest, largest))
    return wrapped(known.get(name) or range_of(name, a, b))


def wrapped(bounds: Bounds) -> Bounds:
    return bounds if lies_within(bounds, INT64) else INT64


def less(a: Expr, b: Expr, is_unsigned: bool = False) -> Expr:
    return Op("less", *(Op("bitxor", x, Integer(INT64[0])) if is_unsigned else x for x in (a, b)))


def halved(a: Expr) -> Expr:
    """Half of a uint64, rounded down."""
    return Op("bitand", a / Integer(2), Integer(INT64[1]))


def quotient(a: Expr, b: Expr, is_unsigned: bool = False) -> Expr:
    """The quotient of two integers, rounded towards zero as in C."""
    if is_unsigned:
        near = where(less(b, ZERO), ZERO, halved(a) / b * Integer(2))
        return near + ONE - less(a - near * b, b, True)
    return a / b + where(Op("equal", Op("mod", a, b), ZERO), ZERO, less(a / b, ZERO))


def on_integers(formula: Expr, is_unsigned: bool) -> Expr:
    """What a formula for floats means for integers. An infinity is the last integer that way."""

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Read):
            return Op("int", expr)
        if isinstance(expr, Const) and (expr.value.is_integer() or expr.value == np.inf):
            return Integer(int(min(expr.value, INT64[1])))
        if not isinstance(expr, Op) or expr.name not in (*_KEEP_THE_TYPE, "atleast"):
            raise NotWhole
        a, b = expr.args[0], expr.args[-1]
        match expr.name:
            case "neg" if isinstance(a, Integer):
                return Integer(INT64[0] if a.value == INT64[1] else -a.value)
            case "atleast":
                return ONE - less(a, b, is_unsigned)
            case "div":
                return quotient(a, b, is_unsigned)
            case "where":  # a test of a difference is a comparison, which must not wrap round
                sides = {"sub": a.args, "neg": (ZERO, *a.args)}
                high, low = sides.get(getattr(a, "name", ""), (a, ZERO))
                return where(less(low, high, is_unsigned), *expr.args[1:])
            case "abs" if is_unsigned:
                return a
            case "max" | "min" if is_unsigned:
                return where(less(a, b, True), *((b, a) if expr.name == "max" else (a, b)))
        return expr

    return formula if is_integer(formula) else rewrite(formula, rule)


def with_operands(formula: Expr, operand: Callable[[int, bool], Expr]) -> Expr:
    """The formula on its operands, each of which is read as a float or as an integer."""
    done: dict[Expr, Expr] = {}
    for expr in postorder(formula, stop=_is_integer_operand):
        read = expr.args[0] if _is_integer_operand(expr) else expr
        if isinstance(read, Read):
            done[expr] = operand(int(read.tensor), read is not expr)
        else:
            done[expr] = expr.with_args(tuple(done[arg] for arg in expr.args))
    return done[formula]


def _is_integer_operand(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name == "int" and isinstance(expr.args[0], Read)


def moving_integers(formula: Expr) -> Expr:
    """A formula that only chooses, with its choices read as integers."""
    if is_integer(formula):
        return formula
    if isinstance(formula, Op):
        return where(formula.args[0], *map(moving_integers, formula.args[1:]))
    return Op("int", formula) if isinstance(formula, Read) else Integer(0)


def as_whole(value: Expr, bounds: Bounds | None) -> Expr:
    """A clamp to its bounds changes nothing, and lets the compiler compute in fewer bits."""
    if bounds and bounds[0] == bounds[1] and not reads_of(value) and fits_float(bounds):
        return Integer(bounds[0])
    if bounds and lies_within(bounds, (1 - EXACT, EXACT - 1)):
        value = maximum(minimum(value, bounds[1]), bounds[0])
    return Op("int", value)
