"""The derivative of each primitive, by IR_SPEC 6.10.5."""

from __future__ import annotations

import math
from functools import partial

from recir.compiler.kernel.math import wide, words
from recir.compiler.program import ZERO
from recir.ir import Const, Expr, Op

SELECTIONS = frozenset(["where", "max", "min", "relu"])
# No gradient passes these.
STOPS = frozenset(["floor", "detach", "atleast", "distance", *wide.FUNCTIONS, *words.FUNCTIONS])

_ONE = Const.of(1)
_mul, _div, _sub, _neg, _where = (partial(Op, n) for n in ("mul", "div", "sub", "neg", "where"))


def chain_rule(op: Op, value: Expr, g: Expr) -> list[Expr | None]:
    """Each operand's share of the gradient `g`, or None for a constant. `value` stands for `op`."""
    a, b = op.args[0], op.args[-1]
    if op.name in STOPS:
        return [None] * len(op.args)
    match op.name:
        case "add":
            return [g, g]
        case "sub":
            return [g, _neg(g)]
        case "neg":
            return [_neg(g)]
        case "mul":
            return [_mul(g, b), _mul(g, a)]
        case "div":
            return [_div(g, b), _neg(_mul(_div(g, b), value))]
        case "exp":
            return [_mul(g, value)]
        case "log":
            return [_div(g, a)]
        case "sqrt":
            return [_div(g, Op("add", value, value))]
        case "tanh":
            return [_mul(g, _sub(_ONE, _mul(value, value)))]
        case "sigmoid":
            return [_mul(g, _mul(value, _sub(_ONE, value)))]
        case "erf":
            bell = Op("exp", _neg(_mul(a, a)))
            return [_mul(g, _mul(Const.of(2 / math.sqrt(math.pi)), bell))]
        case "sin":
            return [_mul(g, Op("cos", a))]
        case "cos":
            return [_neg(_mul(g, Op("sin", a)))]
        case "log1p":
            return [_div(g, Op("add", _ONE, a))]
        case "abs":
            return [_where(a, g, _where(_neg(a), _neg(g), ZERO))]
        case "relu":
            return [_where(a, g, ZERO)]
        case "where":
            return [None, _where(a, g, ZERO), _where(a, ZERO, g)]
        case "max" | "min":
            first = Op("atleast", a, b) if op.name == "max" else Op("atleast", b, a)
            return [_where(first, g, ZERO), _where(first, ZERO, g)]
    assert op.name == "pow"
    # The gates keep x ^ 0 and 0 ^ y from turning a zero slope into NaN.
    by_base = Op("gate", b, _mul(b, Op("pow", a, _sub(b, _ONE))))
    by_exponent = Op("gate", value, _mul(value, Op("log", a)))
    return [_mul(g, _mul(b, a) if b is Const.of(2) else by_base), _mul(g, by_exponent)]
