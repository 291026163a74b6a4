"""Checks the types of a body in the dialect that has integers, while it turns it into IR.

Floats and integers never mix without `int` or `float`. Digits, indices, sizes, and their sums and
products can be either, and take the type of what they meet; on their own they are floats.
"""

from __future__ import annotations

from recir import ir
from recir.frontends.language import literals
from recir.frontends.language.automaton import Word
from recir.frontends.language.bodies import BodyChecker
from recir.frontends.language.namespace import Namespace
from recir.frontends.language.parsed import ParsedAssignment
from recir.frontends.language.report import shown
from recir.frontends.language.syntax import Term

# An operation that stands for its float operand or its integer one, until the type is known.
_EITHER = "either"
_KEEP_EITHER = ("add", "sub", "mul", "neg")
_ON_BOTH = (*_KEEP_EITHER, "div", "abs", "max", "min", "less", "equal")
_ON_INTEGERS = ("float", "mod", "bitand", "bitor", "bitxor")
_EXACT = 2**24


class TypedBodyChecker(BodyChecker):
    def __init__(self, statement: ParsedAssignment, names: Namespace) -> None:
        super().__init__(statement, names)
        self._integers: set[ir.Expr] = set()

    def lower(self, root: Term) -> ir.Expr:
        name = self.statement.name or root.word
        is_integer = name.text in self.names.integers
        hint = "" if is_integer else ', or list a let or state in "integers"'
        return self._as(
            is_integer, super().lower(root), name, f"the body of {shown(name.text)}", hint
        )

    def value(self, term: Term) -> ir.Expr:
        expr, word = super().value(term), term.word
        if term.kind == "read" and word.text in self.names.integers:
            self._integers.add(expr)
        elif term.kind == "name" and isinstance(expr, ir.IndexValue):
            return ir.Op(_EITHER, expr, ir.Op("int", expr))
        elif (whole := self._whole_number(term)) is not None and whole < 2**64:
            # From 2^63 on it wraps round, as the constants of hashes are written.
            return ir.Op(_EITHER, expr, ir.Integer(whole - (whole >> 63 << 64)))
        return expr

    def _whole_number(self, term: Term) -> int | None:
        """The exact value of digits or of `size(i)`, which a float32 may round."""
        if term.kind == "number" and term.word.text.isdigit():
            return literals.clamped(term.word.text, 2**64)
        if term.kind == "call" and term.word.text == "size":
            return self.names.parsed.sizes.get(term.args[0].word.text) or 1
        return None

    def looked_up(self, term: Term) -> ir.Expr:
        """An integer that a float32 would round is out of range."""
        expr = self._settled(self.value(term))
        if expr not in self._integers:
            return expr
        is_exact = ir.Op("less", ir.Op("abs", expr), ir.Integer(_EXACT))
        return ir.Op("where", is_exact, ir.Op("float", expr), ir.Const(literals.INFINITY_BITS))

    def operation(self, word: Word, name: str, *args: ir.Expr) -> ir.Expr:
        if name == "int" and (args[0] in self._integers or _is_either(args[0])):
            return self._as(True, args[0], word, "")
        if name in _KEEP_EITHER and all(map(_is_either, args)):
            return ir.Op(_EITHER, *(ir.Op(name, *(a.args[k] for a in args)) for k in (0, 1)))
        test = [self._settled(args[0])] if name == "where" else []
        operands = args[len(test) :]
        on_integers = name in _ON_INTEGERS or (
            name in (*_ON_BOTH, "where") and any(arg in self._integers for arg in operands)
        )
        on_integers |= name in ("less", "equal") and all(map(_is_either, args))
        typed = (self._as(on_integers, arg, word, "an operand") for arg in operands)
        expr = ir.Op(name, *test, *typed)
        if name in ir.INTEGER_OPS or (on_integers and name != "float"):
            self._integers.add(expr)
        return expr

    def reduction(self, name: str, index: ir.Index, body: ir.Expr) -> ir.Expr:
        expr = super().reduction(name, index, body := self._settled(body))
        if body in self._integers and name != "argmax":
            self._integers.add(expr)
        return expr

    def _settled(self, expr: ir.Expr) -> ir.Expr:
        return expr.args[0] if _is_either(expr) else expr

    def _as(
        self, is_integer: bool, expr: ir.Expr, word: Word, what: str, hint: str = ""
    ) -> ir.Expr:
        if _is_either(expr):
            expr = expr.args[is_integer]
            self._integers.update([expr] * is_integer)
            self.columns.setdefault(expr, word.column)
        elif (expr in self._integers) != is_integer and not self.has_faults:
            found, wanted = ("a float", "an integer") if is_integer else ("an integer", "a float")
            call = "int" if is_integer else "float"
            self.fault(
                32, f"{what} is {found} where {wanted} is needed; write {call}(...){hint}", word
            )
        return expr


def _is_either(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Op) and expr.name == _EITHER
