"""Checks a subscript's integer arithmetic while it turns it into IR."""

from __future__ import annotations

from typing import Protocol

from recir import ir
from recir.errors import LimitError
from recir.frontend import limits, literals
from recir.frontend.automaton import Word
from recir.frontend.report import shown
from recir.frontend.syntax import Term

_Whole = int | ir.Subscript  # an int is a constant as written, whatever the indices' sizes
_UNKNOWN = 1  # stands in for a refused or open part


class Body(Protocol):
    """What a subscript needs of the body that it is in."""

    def value(self, term: Term) -> ir.Expr: ...
    def live_index(self, word: Word) -> ir.Index: ...
    def size(self, call: Term) -> int | None: ...
    def fault(self, rule: int, text: str, word: Word) -> ir.Expr: ...


class SubscriptChecker:
    """For the subscripts of one read."""

    def __init__(self, body: Body, where: str) -> None:
        self.body, self.where = body, where
        self.looked_up: list[ir.Expr] = []
        self.sure = True  # no stand-in has entered the arithmetic

    def lower(self, term: Term) -> ir.Subscript:
        # The strict forms take a number of any length.
        if term.kind == "number":
            return ir.Subscript(None, self._digits(term.word, literals.MAX_OFFSET))
        kinds = (term.word.text, *(arg.kind for arg in term.args))
        if kinds in (("add", "name", "number"), ("sub", "name", "number")):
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
        total = self._bounded(self._operand(first))
        for step in steps:
            total = self._bounded(self._applied(step.word, total, self._whole(step.args[1])))
        return total

    def _operand(self, term: Term) -> _Whole:
        word = term.word
        if term.kind == "name":
            return ir.Subscript(self.body.live_index(word))
        if term.kind == "number":
            return self._digits(word, limits.MAX_COORDINATE + 1)
        if term.kind == "operator":
            return _times(self._whole(term.args[0]), -1)
        if word.text == "at":
            self.looked_up.append(self.body.value(term.args[0]))
            return ir.Subscript.looked_up(self.looked_up[-1])
        if word.text == "size":
            size = self.body.size(term)
            self.sure &= size is not None
            return size or _UNKNOWN
        text = f"a subscript may call only size and at; for a value, write at({word.text}(...))"
        return self._refuse(text, word)

    def _applied(self, sign: Word, left: _Whole, right: _Whole) -> _Whole:
        if sign.text in ("add", "sub"):
            right = _times(right, -1) if sign.text == "sub" else right
            if isinstance(left, int):
                return left + right if isinstance(right, int) else right.plus(left)
            return left.plus(right)
        if sign.text == "mul" and isinstance(left, int):
            return _times(right, left)
        if not isinstance(right, int):
            text = "a subscript is multiplied and divided only by constants"
            return self._refuse(f"{text}; at(...) takes any value, as in at(i * j)", sign)
        if sign.text == "mul":
            return _times(left, right)
        if right < 1 and self.sure:
            return self._refuse(f"a subscript's divisor must be positive, not {right}", sign)
        by = max(right, 1)
        if isinstance(left, int):
            return left // by if sign.text == "div" else left % by
        return left.divided(by) if sign.text == "div" else left.modulo(by)

    def _bounded(self, whole: _Whole) -> _Whole:
        try:
            limits.check_subscript(_varying(whole), self.where)
        except LimitError:
            if self.sure:
                raise
            return _UNKNOWN
        return whole

    def _digits(self, word: Word, most: int) -> int:
        if word.text.isdigit():
            return literals.clamped(word.text, most)
        return self._refuse(f"a subscript's number is digits only, not {shown(word.text)}", word)

    def _refuse(self, text: str, word: Word) -> int:
        self.body.fault(31, text, word)
        self.sure = False
        return _UNKNOWN


def _times(whole: _Whole, factor: int) -> _Whole:
    return whole * factor if isinstance(whole, int) else whole.times(factor)


def _varying(whole: _Whole) -> ir.Subscript:
    return ir.Subscript(None, whole) if isinstance(whole, int) else whole
