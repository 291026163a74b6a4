"""The primitives as Python functions, and row-major addressing, for code that builds a node.

A Python number stands for the nearest float32, here and beside the operators of an expression.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from recir.ir.base import Expr, Index
from recir.ir.expr import Const, IndexValue, Integer, Op, Read
from recir.ir.subscript import LOOKUP_LIMIT, Subscript


def literal(value: float) -> Expr:
    """The number as the parser would read it, and a literal has no sign and is never NaN."""
    if math.isnan(value):
        return Op("div", Const(0), Const(0))
    magnitude = Const(int(np.float32(abs(value)).view(np.uint32)))
    return Op("neg", magnitude) if math.copysign(1, value) < 0 else magnitude


def apply(name: str, *operands: Expr | float) -> Expr:
    """The primitive of that name in `ARITY`."""
    return Op(name, *(each if isinstance(each, Expr) else literal(each) for each in operands))


def _primitives(names: str) -> list[Callable[..., Expr]]:
    return [partial(apply, name) for name in names.split()]


Expr.apply = staticmethod(apply)
exp, log, log1p, sqrt, floor, erf = _primitives("exp log log1p sqrt floor erf")
sin, cos, tanh, sigmoid, relu = _primitives("sin cos tanh sigmoid relu")
maximum, minimum, where, atleast = _primitives("max min where atleast")


def with_lookups(read: Read, looked_up: Iterable[Expr], is_integer: bool = False) -> Expr:
    """A lookup that the arithmetic cancels, as in `at(e) % 1`, still makes the read +0 on NaN."""
    expr: Expr = read
    for value in looked_up:
        if value not in read.args:
            expr = where(LOOKUP_LIMIT - abs(value), expr, Integer(0) if is_integer else 0)
    return expr


def stacked(index: Index, parts: Sequence[Expr], first: int = 0) -> Expr:
    """The part whose position is the value of the index, less `first`."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    low, high = stacked(index, parts[:half], first), stacked(index, parts[half:], first + half)
    return where(IndexValue(index) - (first + half - 0.5), high, low)


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def ravel(subscripts: Sequence[Subscript], shape: Sequence[int]) -> Subscript:
    """The row-major position of an element."""
    position = Subscript(None)
    for subscript, stride in zip(subscripts, strides(shape), strict=True):
        position = position.plus(subscript.times(stride))
    return position


def unravel(position: Subscript, shape: Sequence[int]) -> list[Subscript]:
    """The element at a row-major position. A position out of range gives one out of range."""
    quotients = [position.divided(stride) for stride in strides(shape)]
    return quotients[:1] + [q.modulo(n) for q, n in zip(quotients[1:], shape[1:], strict=True)]
