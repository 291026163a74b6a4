"""Parses declarations and assignments into trees that keep their columns."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from recir.frontend.report import shown
from recir.resources import data_folder

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_LEAF_DEPTH = 4
_BRACKET_DEPTH = 5
_NEGATION_DEPTH = 1
_EXPONENT_DEPTH = 2


class Word(NamedTuple):
    text: str
    column: int


class Position(NamedTuple):
    """A subscript as written: `i`, `i + n`, `i - n` or `n`."""

    along: Word | None
    number: Word | None = None
    negative: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Term:
    """An expression. `word` is its number, name, function, summed index or IR operation."""

    kind: Literal["number", "name", "read", "call", "sum", "operator"]
    word: Word
    depth: int
    deepest_column: int
    args: tuple[Term, ...] = ()
    positions: tuple[Position, ...] = ()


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
def parse(text: str, start: Literal["declaration", "assignment"]) -> Parsed:
    try:
        parsed: Any = _parser().parse(text, start=start)
    except UnexpectedCharacters as error:
        at = error.pos_in_stream or 0
        raise ParseError(_stray_character(text[at]), at + 1) from None
    except UnexpectedToken as error:
        at = len(text) if error.token.type == "$END" else error.token.start_pos or 0
        raise ParseError(_stray_token(text, at, error, start), at + 1) from None
    return parsed


@cache
def _parser() -> Lark:
    grammar = (data_folder("grammar") / "recurrence.lark").read_text(encoding="utf-8")
    # A transformer given to the parser runs at each reduction, so no tree is walked recursively.
    return Lark(
        grammar,
        parser="lalr",
        start=["declaration", "assignment"],
        transformer=_Builder(),
        lexer_callbacks={"NUMBER": _well_formed},
    )


def _well_formed(number: Token) -> Token:
    if number[-1] in "eE+-":
        reason = f"the number {shown(number.value)} is malformed: its exponent has no digits"
        raise ParseError(reason, _word(number).column)
    return number


def _word(token: Token, text: str | None = None) -> Word:
    return Word(text or token.value, (token.start_pos or 0) + 1)


def _leaf(kind: Any, token: Token, positions: tuple[Position, ...] = ()) -> Term:
    word = _word(token)
    return Term(kind, word, _LEAF_DEPTH, word.column, positions=positions)


def _branch(kind: Any, word: Word, args: tuple[Term, ...], extra_depth: int = 0) -> Term:
    deepest = max(args, key=lambda arg: arg.depth)
    return Term(kind, word, deepest.depth + extra_depth, deepest.deepest_column, args)


@v_args(inline=True)
class _Builder(Transformer):
    def declaration(self, name: Token, *indices: Token) -> Parsed:
        return Parsed(_word(name), tuple(map(_word, indices)))

    def assignment(self, target: Parsed, body: Term) -> Parsed:
        return target._replace(body=body)

    def binary(self, left: Term, sign: Token, right: Term) -> Term:
        return _branch("operator", _word(sign, _OPERATORS[sign.value]), (left, right))

    def power(self, base: Term, sign: Token, exponent: Term) -> Term:
        exponent = replace(exponent, depth=exponent.depth + _EXPONENT_DEPTH)
        return _branch("operator", _word(sign, "pow"), (base, exponent))

    def negation(self, sign: Token, operand: Term) -> Term:
        return _branch("operator", _word(sign, "neg"), (operand,), _NEGATION_DEPTH)

    def number(self, token: Token) -> Term:
        return _leaf("number", token)

    def name(self, token: Token) -> Term:
        return _leaf("name", token)

    def read(self, tensor: Token, *positions: Position) -> Term:
        return _leaf("read", tensor, positions)

    def call(self, function: Token, *args: Term) -> Term:
        return _branch("call", _word(function), args, _BRACKET_DEPTH)

    def sum(self, index: Token, body: Term) -> Term:
        return _branch("sum", _word(index), (body,), _BRACKET_DEPTH)

    def group(self, inner: Term) -> Term:
        inner.depth += _BRACKET_DEPTH
        return inner

    def along(self, index: Token) -> Position:
        return Position(_word(index))

    def shifted(self, index: Token, sign: Token, number: Token) -> Position:
        return Position(_word(index), _word(number), sign.value == "-")

    def fixed(self, number: Token) -> Position:
        return Position(None, _word(number))


def _stray_character(char: str) -> str:
    if char.isspace():
        return f"unexpected {shown(char)}: only spaces and tabs may separate tokens"
    if char.isascii():
        hint = '; where(c, a, b) tests "c > 0"' if char in "<>?" else ""
        return f"unexpected character {shown(char)}{hint}"
    name = unicodedata.name(char, "no name")
    return f"unexpected character U+{ord(char):04X} ({name}): only ASCII is allowed"


def _stray_token(text: str, at: int, error: UnexpectedToken, start: str) -> str:
    found = "the end of the text" if at == len(text) else shown(error.token.value)
    before = text[:at]
    wanted = _expectation(before, error.expected, start)
    return f"expected {wanted}, found {found}{_hint(before, text)}"


def _expectation(before: str, expected: set[str], start: str) -> str:
    """LALR merges the lookaheads of like states, so open brackets are counted from the text."""
    if expected == {"LPAR"}:
        return '"(" after sum'
    if {"NUMBER", "LPAR"} <= expected:
        return 'a number, a name or "("'
    if "RSQB" not in expected and "PLUS" in expected:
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


def _hint(before: str, text: str) -> str:
    last, found = before.rstrip()[-1:], text[len(before) : len(before) + 1]
    if before.count("[") > before.count("]"):
        if "=" in before:
            return '; a subscript is "i", "i + n", "i - n" or "n"'
        return "; a declaration or a target holds index names only"
    if last + found == "**":
        return '; a power is written "a ^ b"'
    if last + found == "][":
        return '; subscripts share one pair of brackets, as in "W[i,j]"'
    if found == "+" and last and last in "=(,+-*/^":
        return '; there is no unary "+"'
    return ""
