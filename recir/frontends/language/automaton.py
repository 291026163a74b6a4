"""Runs the LALR table that lark makes of a grammar.

lark's own loop takes several times as long, which a whole model would pay at every load.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lark import Lark

END = "$END"
STRAY = "STRAY"  # a character that starts no token


@dataclass(slots=True)
class Word:
    text: str
    column: int


class Unexpected(Exception):
    """A token that cannot stand where it does. `expected` are the kinds that could."""

    def __init__(self, kind: str, word: Word, expected: set[str]) -> None:
        super().__init__(kind)
        self.kind, self.word, self.expected = kind, word, expected


class _Reduction(NamedTuple):
    origin: str
    length: int
    build: Callable[..., Any] | None  # None leaves the values of the parts to the rule above


class Automaton:
    """An LALR parser that runs on the tables that Lark builds.

    `builder` has a method for each named rule, which gets a Word for each named token in it.
    `refused` are tokens that no rule takes, by kind; they are looked for first.
    """

    def __init__(
        self, grammar: str, starts: list[str], builder: object, refused: dict[str, str]
    ) -> None:
        lark = Lark(grammar, parser="lalr", start=starts)
        tables = {s: lark.parse_interactive("", start=s).parser_state.parse_conf for s in starts}
        self._bounds = {start: (t.start_state, t.end_state) for start, t in tables.items()}
        reductions = {rule: _reduction(rule, builder) for rule in lark.rules}
        self._actions: dict[int, dict[str, Any]] = {
            state: {str(symbol): reductions.get(to, to) for symbol, (_, to) in row.items()}
            for state, row in tables[starts[0]].states.items()
        }
        self._settled: dict[tuple[int, str, str], int] = {}
        symbols = (symbol for rule in lark.rules for symbol in rule.expansion)
        self._silent = {symbol.name for symbol in symbols if getattr(symbol, "filter_out", False)}
        self._silent.add(END)
        patterns = {terminal.name: terminal.pattern for terminal in lark.terminals}
        spaces = "|".join(patterns.pop(name).to_regexp() for name in lark.ignore_tokens)
        self._keywords = {p.value: kind for kind, p in patterns.items() if p.value.isidentifier()}
        tokens = {k: p.to_regexp() for k, p in patterns.items() if p.value not in self._keywords}
        choices = (f"(?P<{kind}>{regex})" for kind, regex in (refused | tokens).items())
        self._scanner = re.compile(f"(?:{spaces})*(?:{'|'.join(choices)}|(?P<{STRAY}>.)|)", re.S)

    def parse(self, text: str, start: str) -> Any:
        """What the builder makes of `text`. Nothing recurses, however deep the text nests."""
        actions, settled = self._actions, self._settled
        keywords, silent = self._keywords, self._silent
        state, last = self._bounds[start]
        # For each symbol on the stack: the state before it, and where its values begin.
        stack: list[tuple[int, int]] = []
        values: list[Any] = []
        for match in self._scanner.finditer(text):
            kind = match.lastgroup or END
            found = "" if kind in silent else match[kind]
            if found in keywords and keywords[found] in actions[state]:
                kind = keywords[found]
            while (action := actions[state].get(kind)).__class__ is _Reduction:
                origin, length, build = action  # type: ignore[misc]
                if length > 1:
                    del stack[1 - length :]
                before, first = stack[-1]
                if build:
                    values[first:] = (build(*values[first:]),)
                state = settled.get((before, origin, kind)) or self._settle(before, origin, kind)
                if state == last and kind == END:
                    return values[0]
            if action is None:
                found = match[match.lastindex] if match.lastindex else ""
                word = Word(found, match.end() - len(found) + 1)
                raise Unexpected(kind, word, _terminals(actions[state]))
            stack.append((state, len(values)))
            state = action
            if kind not in silent:
                values.append(Word(found, match.start(kind) + 1))
        raise AssertionError("the end of the text is accepted or refused")

    def _settle(self, before: int, origin: str, kind: str) -> int:
        """The state after `origin`, and the rules that only pass it on, when `kind` follows."""
        state = self._actions[before][origin]
        action = self._actions[state].get(kind)
        if isinstance(action, _Reduction) and action.length == 1 and not action.build:
            state = self._settle(before, action.origin, kind)
        self._settled[before, origin, kind] = state
        return state


def _reduction(rule: Any, builder: object) -> _Reduction:
    origin = str(rule.origin.name)
    passes_on = not rule.alias and (rule.options.expand1 or origin.startswith("_"))
    build = None if passes_on else getattr(builder, rule.alias or origin)
    return _Reduction(origin, len(rule.expansion), build)


def _terminals(symbols: Iterable[str]) -> set[str]:
    return {symbol for symbol in symbols if symbol.isupper()}
