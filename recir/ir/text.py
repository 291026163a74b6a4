"""Expressions as a node would spell them, for messages."""

from __future__ import annotations

from recir.ir.base import Expr
from recir.ir.expr import Const, IndexValue, Op, Read, Reduction
from recir.ir.subscript import Atom, Lookup, Quotient, Remainder, Subscript

_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2), "pow": ("^", 4)}
_NEGATION = 3


def spell(expr: Expr, depth: int = 5, binding: int = 0) -> str:
    """`expr` down to `depth` levels, in parentheses if it binds more loosely than `binding`."""
    if isinstance(expr, Const):
        return f"{expr.value:.7g}"
    if isinstance(expr, IndexValue):
        return expr.index.name
    if isinstance(expr, Read):
        at = ",".join(spell_subscript(s, depth) for s in expr.subscripts)
        return f"{expr.tensor}[{at}]" if at else expr.tensor
    if not depth:
        return "..."
    if isinstance(expr, Reduction):
        return f"{expr.name}({expr.index.name}, {spell(expr.body, depth - 1)})"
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


def spell_subscript(subscript: Subscript, depth: int = 5) -> str:
    pieces = []
    for atom, factor in subscript.summands:
        text = _atom(atom, depth)
        if isinstance(atom, Quotient | Remainder) and factor != 1:
            text = f"({text})"
        pieces.append((factor < 0, text if abs(factor) == 1 else f"{abs(factor)}*{text}"))
    if subscript.offset or not pieces:
        pieces.append((subscript.offset < 0, str(abs(subscript.offset))))
    (negative, first), *rest = sorted(pieces, key=lambda piece: piece[0])
    lead = ("-" if subscript.is_constant else "0 - ") * negative
    return lead + first + "".join(f" {'-' if minus else '+'} {text}" for minus, text in rest)


def _atom(atom: Atom, depth: int) -> str:
    if isinstance(atom, Quotient | Remainder):
        inner = spell_subscript(atom.of, depth)
        sign = "/" if isinstance(atom, Quotient) else "%"
        return f"{inner if inner.isidentifier() else f'({inner})'} {sign} {atom.by}"
    return f"at({spell(atom.value, max(0, depth - 1))})" if isinstance(atom, Lookup) else atom.name
