"""Checks a subscript's integer arithmetic while it turns it into IR."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

from recir import ir
from recir.errors import LimitError
from recir.frontends.language import limits, literals
from recir.frontends.language.automaton import Word
from recir.frontends.language.report import shown
from recir.frontends.language.syntax import Term

_Whole = int | ir.Subscript  # an int is a constant as written, whatever the indices' sizes
# These stand in for what follows from a refused or open part.
_UNKNOWN = 1
_VARIES = ir.Subscript(None)
_ON_CONSTANTS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
}
_BY_CONSTANT: dict[str, Callable[..., ir.Subscript]] = {
    "mul": ir.Subscript.times,
    "div": ir.Subscript.divided,
    "mod": ir.Subscript.modulo,
}


class Body(Protocol):
    """What a subscript needs of the body that it is in."""

    def looked_up(self, term: Term) -> ir.Expr: ...
    def live_index(self, word: Word) -> ir.Index: ...
    def size(self, call: Term) -> int | None: ...
    def fault(self, rule: int, text: str, word: Word) -> ir.Expr: ...


class SubscriptChecker:
    """Checks the subscripts of one read, and translates them to the IR."""

    def __init__(self, body: Body, where: str) -> None:
        self.body, self.where = body, where
        self.looked_up: list[ir.Expr] = []
        self.sure = True  # no stand-in has entered the arithmetic

    def lower(self, term: Term) -> ir.Subscript:
        # The strict forms take a number of any length.
        if term.kind == "number":
            return ir.Subscript(None, self._digits(term.word, literals.MAX_OFFSET))
        is_sum = term.kind == "binary" and term.word.text in ("add", "sub")
        if is_sum and (term.args[0].kind, term.args[1].kind) == ("name", "number"):
            along = self.body.live_index(term.args[0].word)
            offset = self._digits(term.args[1].word, literals.MAX_OFFSET)
            return ir.Subscript(along, -offset if term.word.text == "sub" else offset)
        found = _varying(self._whole(term))
        if found.terms:
            return found
        most = literals.MAX_OFFSET
        return ir.Subscript(found.along, max(-most, min(found.offset, most)))

    def _whole(self, term: Term) -> _Whole:
        first, steps = term.chain()
        total = self._operand(first)
        for step in steps:
            total = self._applied(step.word, total, self._whole(step.args[1]))
        return total

    def _operand(self, term: Term) -> _Whole:
        word = term.word
        if term.kind == "name":
            return ir.Subscript(self.body.live_index(word))
        if term.kind == "number":
            return self._bounded("add", self._digits(word, limits.MAX_COORDINATE + 1), 0)
        if term.kind == "operator":
            return self._bounded("mul", self._whole(term.args[0]), -1)
        if word.text == "at":
            self.looked_up.append(self.body.looked_up(term.args[0]))
            return ir.Subscript.looked_up(self.looked_up[-1])
        if word.text == "size":
            size = self.body.size(term)
            self.sure &= size is not None
            return self._bounded("add", size or _UNKNOWN, 0)
        text = f"a subscript may call only size and at; for a value, write at({word.text}(...))"
        return self._refuse(text, word)

    def _applied(self, sign: Word, left: _Whole, right: _Whole) -> _Whole:
        divides = sign.text in ("div", "mod")
        if not isinstance(right, int) and (
            divides or (sign.text == "mul" and not isinstance(left, int))
        ):
            text = "a subscript is multiplied and divided only by constants"
            return self._refuse(f"{text}; at(...) takes any value, as in at(i * j)", sign)
        if divides and isinstance(right, int) and right < 1 and self.sure:
            return self._refuse(f"a subscript's divisor must be positive, not {right}", sign)
        return self._bounded(sign.text, left, right)

    def _bounded(self, operation: str, left: _Whole, right: _Whole) -> _Whole:
        if not self.sure:
            return _UNKNOWN if isinstance(left, int) and isinstance(right, int) else _VARIES
        try:
            return _arithmetic(operation, left, right)
        except LimitError as error:
            raise LimitError(f"{self.where}: {error}") from None

    def _digits(self, word: Word, most: int) -> int:
        if word.text.isdigit():
            return literals.clamped(word.text, most)
        return self._refuse(f"a subscript's number is digits only, not {shown(word.text)}", word)

    def _refuse(self, text: str, word: Word) -> int:
        self.body.fault(31, text, word)
        self.sure = False
        return _UNKNOWN


@lru_cache(maxsize=4096)  # a generated node repeats a few subscripts many times
def _arithmetic(operation: str, left: _Whole, right: _Whole) -> _Whole:
    result: _Whole
    if isinstance(left, int) and isinstance(right, int):
        result = _ON_CONSTANTS[operation](left, right)
    elif operation in ("add", "sub"):
        result = _varying(left).plus(_varying(right).times(-1 if operation == "sub" else 1))
    else:
        varying, constant = (right, left) if isinstance(left, int) else (left, right)
        result = _BY_CONSTANT[operation](varying, constant)
    limits.check_subscript(_varying(result))
    return result


def _varying(whole: _Whole) -> ir.Subscript:
    return ir.Subscript(None, whole) if isinstance(whole, int) else whole
