"""Expressions as a node would spell them, for messages."""

from __future__ import annotations

from recir.ir.expr import Const, Expr, IndexValue, Op, Read, Subscript, Sum

_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2), "pow": ("^", 4)}
_NEGATION = 3


def spell(expr: Expr, depth: int = 5, binding: int = 0) -> str:
    """`expr` down to `depth` levels, in parentheses if it binds more loosely than `binding`."""
    if isinstance(expr, Const):
        return f"{expr.value:.7g}"
    if isinstance(expr, IndexValue):
        return expr.index.name
    if isinstance(expr, Read):
        at = ",".join(map(_subscript, expr.subscripts))
        return f"{expr.tensor}[{at}]" if at else expr.tensor
    if not depth:
        return "..."
    if isinstance(expr, Sum):
        return f"sum({expr.index.name}, {spell(expr.body, depth - 1)})"
    assert isinstance(expr, Op)
    if expr.name == "neg":
        text, strength = f"-{spell(expr.args[0], depth - 1, _NEGATION)}", _NEGATION
    elif expr.name in _INFIX:
        symbol, strength = _INFIX[expr.name]
        left = spell(expr.args[0], depth - 1, strength + (symbol == "^"))
        text = f"{left} {symbol} {spell(expr.args[1], depth - 1, strength + 1)}"
    else:
        return f"{expr.name}({', '.join(spell(arg, depth - 1) for arg in expr.args)})"
    return f"({text})" if strength < binding else text


def _subscript(subscript: Subscript) -> str:
    along, offset = subscript
    if along is None:
        return str(offset)
    return f"{along.name} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else along.name
