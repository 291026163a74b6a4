"""Parses declarations and assignments into trees that keep their columns."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from recir.frontends.language.automaton import STRAY, Automaton, Unexpected, Word
from recir.frontends.language.report import shown
from recir.frontends.language.vocabulary import IN_THE_DIALECT
from recir.resources import data_folder

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod"}
_LEAF_DEPTH = 4
_BRACKET_DEPTH = 5
_NEGATION_DEPTH = 1
_EXPONENT_DEPTH = 2
_MALFORMED_NUMBER = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)[eE][+-]?+(?![0-9])"

_Start = Literal["declaration", "assignment"]


@dataclass(slots=True, eq=False, repr=False)
class Term:
    """An expression or a subscript.

    `word` is its number, name, tensor, function, summed index or IR operation. The `args` of a read
    are its subscripts.
    """

    kind: Literal["number", "name", "read", "call", "sum", "binary", "operator"]
    word: Word
    depth: int
    deepest_column: int
    args: tuple[Term, ...] = ()

    def chain(self) -> tuple[Term, list[Term]]:
        """The first operand of a run of binary operators, and those in the order that they apply.

        Such a run adds nothing to the depth, so it is the one thing not to walk by recursion.
        """
        first, steps = self, []
        while first.kind == "binary":
            steps.append(first)
            first = first.args[0]
        return first, steps[::-1]


class Parsed(NamedTuple):
    name: Word
    indices: tuple[Word, ...]
    body: Term | None = None


class ParseError(Exception):
    def __init__(self, reason: str, column: int) -> None:
        super().__init__(reason)
        self.reason = reason
        self.column = column


@lru_cache(maxsize=256)
def parse(text: str, start: _Start, dialect: bool = False) -> Parsed:
    try:
        return _automaton(dialect).parse(text, start)
    except Unexpected as error:
        reason = _reason(text, error, start, dialect)
        if not dialect and _is_dialect(text, start):
            reason += IN_THE_DIALECT
        raise ParseError(reason, error.word.column) from None


def _is_dialect(text: str, start: _Start) -> bool:
    try:
        _automaton(True).parse(text, start)
    except Unexpected:
        return False
    return True


@cache
def _automaton(dialect: bool) -> Automaton:
    files = ["recurrence.lark", "dialect.lark"] if dialect else ["recurrence.lark"]
    grammar = "\n".join((data_folder("grammar") / f).read_text(encoding="utf-8") for f in files)
    refused = {"MALFORMED": _MALFORMED_NUMBER}
    return Automaton(grammar, ["declaration", "assignment"], _Builder(), refused)


def _branch(kind: Literal["read", "call"], word: Word, args: tuple[Term, ...], extra: int) -> Term:
    depth, column = _LEAF_DEPTH, word.column
    if kind == "call":
        column = args[0].deepest_column
    for arg in args:
        if arg.depth > depth:
            depth, column = arg.depth, arg.deepest_column
    return Term(kind, word, depth + extra, column, args)


class _Builder:
    """A method for each rule of the grammar."""

    def declaration(self, name: Word, *indices: Word) -> Parsed:
        return Parsed(name, indices)

    def assignment(self, target: Parsed, body: Term) -> Parsed:
        return Parsed(target.name, target.indices, body)

    def binary(self, left: Term, sign: Word, right: Term) -> Term:
        sign.text = _OPERATORS[sign.text]
        deepest = right if right.depth > left.depth else left
        return Term("binary", sign, deepest.depth, deepest.deepest_column, (left, right))

    def power(self, base: Term, sign: Word, exponent: Term) -> Term:
        exponent.depth += _EXPONENT_DEPTH
        deepest = exponent if exponent.depth > base.depth else base
        word = Word("pow", sign.column)
        return Term("operator", word, deepest.depth, deepest.deepest_column, (base, exponent))

    def negation(self, sign: Word, operand: Term) -> Term:
        word, depth = Word("neg", sign.column), operand.depth + _NEGATION_DEPTH
        return Term("operator", word, depth, operand.deepest_column, (operand,))

    def number(self, word: Word) -> Term:
        return Term("number", word, _LEAF_DEPTH, word.column)

    def name(self, word: Word) -> Term:
        return Term("name", word, _LEAF_DEPTH, word.column)

    def read(self, tensor: Word, *subscripts: Term) -> Term:
        return _branch("read", tensor, subscripts, 0)

    def call(self, function: Word, *args: Term) -> Term:
        return _branch("call", function, args, _BRACKET_DEPTH)

    def sum(self, index: Word, body: Term) -> Term:
        return Term("sum", index, body.depth + _BRACKET_DEPTH, body.deepest_column, (body,))

    def group(self, inner: Term) -> Term:
        inner.depth += _BRACKET_DEPTH
        return inner

    def shifted(self, index: Word, sign: Word, number: Word) -> Term:
        return self.binary(self.name(index), sign, self.number(number))


def _reason(text: str, error: Unexpected, start: str, dialect: bool) -> str:
    word = error.word
    if error.kind == STRAY:
        return _stray_character(word.text)
    if error.kind == "MALFORMED":
        return f"the number {shown(word.text)} is malformed: its exponent has no digits"
    found = shown(word.text) if word.text else "the end of the text"
    before = text[: word.column - 1]
    wanted = _expectation(before, error.expected, start)
    return f"expected {wanted}, found {found}{_hint(before, text, dialect)}"


def _stray_character(char: str) -> str:
    if char.isspace():
        return f"unexpected {shown(char)}: only spaces and tabs may separate tokens"
    if char.isascii():
        hint = '; where(c, a, b) tests "c > 0"' if char in "<>?" else ""
        return f"unexpected character {shown(char)}{hint}"
    name = unicodedata.name(char, "no name")
    return f"unexpected character U+{ord(char):04X} ({name}): only ASCII is allowed"


def _expectation(before: str, expected: set[str], start: str) -> str:
    """LALR merges the lookaheads of like states, so open brackets are counted from the text."""
    if expected == {"LPAR"}:
        return '"(" after sum'
    if {"NUMBER", "LPAR"} <= expected:
        return 'a number, a name or "("'
    if "PERCENT" in expected and before.count("[") > before.count("]"):
        return "an operator or the end of the subscript"
    if ("RSQB" not in expected or "STAR" in expected) and "PLUS" in expected:
        return 'an operator or ")"' if before.count("(") > before.count(")") else "an operator"
    if "EQUAL" in expected:
        return '"="' if start == "assignment" else "nothing more in a declaration"
    words = {
        "NAME": "an index name" if before.strip() else "a tensor name",
        "NUMBER": "digits",
        "LSQB": '"["',
        "COMMA": '","',
        "RSQB": '"]"',
    }
    return " or ".join(word for kind, word in words.items() if kind in expected) or "nothing more"


def _hint(before: str, text: str, dialect: bool) -> str:
    last, found = before.rstrip()[-1:], text[len(before) : len(before) + 1]
    if before.count("[") > before.count("]"):
        if "=" in before and dialect:
            return "; a subscript is integer arithmetic on indices, digits, size(i) and at(value)"
        if "=" in before:
            return '; a subscript is "i", "i + n", "i - n" or "n"'
        return "; a declaration or a target holds index names only"
    if found == "%":
        return '; "%" is for subscripts, and for values there is a - b * floor(a / b)'
    if last + found == "**":
        return '; a power is written "a ^ b"'
    if last + found == "][":
        return '; subscripts share one pair of brackets, as in "W[i,j]"'
    if found == "+" and last and last in "=(,+-*/^":
        return '; there is no unary "+"'
    return ""
