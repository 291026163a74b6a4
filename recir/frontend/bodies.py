"""Checks one body under rules 31 and 32 while it turns it into IR."""

from __future__ import annotations

from collections import Counter
from itertools import chain

from recir import ir
from recir.frontend import literals
from recir.frontend.namespace import FUNCTIONS, ROW_FUNCTIONS, Namespace
from recir.frontend.outline import Statement
from recir.frontend.report import counted, listed, shown
from recir.frontend.syntax import Position, Term, Word

MAX_DEPTH = 200
_FAULTY = ir.Const(0)  # stands in for a refused term; a node with a fault is never returned
_SPELLINGS = {
    "pow": "a ^ b",
    "ln": "log(x)",
    "silu": "x * sigmoid(x)",
    "softplus": "log(1 + exp(x))",
    "rsqrt": "1 / sqrt(x)",
}


class BodyChecker:
    def __init__(self, statement: Statement, names: Namespace) -> None:
        self.statement = statement
        self.names = names
        self.live = Counter(word.text for word in statement.indices or ())
        self.columns: dict[ir.Expr, int] = {}  # where each expression is first written

    def lower(self, root: Term) -> ir.Expr:
        if root.depth > MAX_DEPTH:
            text = f"the nesting reaches depth {root.depth}, over {MAX_DEPTH}; move a part to a let"
            self._fault(31, text, Word("", root.deepest_column))
            return _FAULTY
        done: list[ir.Expr] = []
        pending = [(root, False)]
        while pending:
            term, entered = pending.pop()
            if term.args and not entered:
                self._enter(term)
                pending.append((term, True))
                pending.extend((arg, False) for arg in reversed(term.args))
                continue
            first = len(done) - len(term.args)
            expr = self._leave(term, done[first:])
            done[first:] = [expr]
            self.columns.setdefault(expr, term.word.column)
        return done[0]

    def _enter(self, term: Term) -> None:
        if term.kind != "sum":
            return
        name = term.word.text
        if self.live[name]:
            text = f"the sum rebinds {shown(name)}, which is in use here; sum over another index"
            self._fault(32, text, term.word)
        self.live[name] += 1

    def _leave(self, term: Term, args: list[ir.Expr]) -> ir.Expr:
        match term.kind:
            case "operator":
                return ir.Op(term.word.text, *args)
            case "read":
                return self._read(term)
            case "number":
                return self._number(term.word)
            case "name":
                return self._bare_name(term.word)
            case "call":
                return self._call(term.word, args)
            case "sum":
                self.live[term.word.text] -= 1
                return ir.Sum(self.names.index(term.word, self.statement.place), *args)

    def _number(self, word: Word) -> ir.Expr:
        bits = literals.float32_bits(word.text)
        if bits == literals.INFINITY_BITS:
            return self._fault(31, f"the number {shown(word.text)} is too large for float32", word)
        return ir.Const(bits)

    def _bare_name(self, word: Word) -> ir.Expr:
        name, sizes = word.text, self.names.outline.sizes
        if name == "pi":
            return ir.Const(literals.PI_BITS)
        if name in self.names.ambiguous or self._refuse_reserved(word):
            return _FAULTY
        if name in self.names.tensors:
            indices = ",".join(index.text for index in self.names.tensors[name].indices or ())
            kind = self.names.kind(name)
            text = f"{shown(name)} is {kind} and needs subscripts, as in {name}[{indices}]"
            return self._fault(32, text, word)
        if name in sizes or self.live[name] or not sizes:
            return ir.IndexValue(self._live_index(word))
        hint = self.names.report.suggest(32, name, chain(["pi"], self.names.tensors, sizes))
        return self._fault(32, f"nothing declares {shown(name)}{hint}", word)

    def _call(self, word: Word, args: list[ir.Expr]) -> ir.Expr:
        name = word.text
        if FUNCTIONS.get(name) == len(args):
            return ir.Op(name, *args)
        if name in FUNCTIONS:
            text = f"{name} takes {counted(FUNCTIONS[name], 'argument')}, not {len(args)}"
        elif name in ROW_FUNCTIONS:
            text = f"{name} is not allowed in a recurrence; reduce with sum(j, ...)"
        elif name in self.names.tensors:
            text = f"{shown(name)} is not a function; a tensor is read with {name}[...]"
        elif name in _SPELLINGS:
            text = f"there is no function {shown(name)}; write {_SPELLINGS[name]}"
        else:
            hint = self.names.report.suggest(31, name, [*FUNCTIONS, "sum"])
            text = f"there is no function {shown(name)}{hint or f'; there are {listed(FUNCTIONS)}'}"
        return self._fault(31, text, word)

    def _read(self, term: Term) -> ir.Expr:
        word, name = term.word, term.word.text
        if name not in self.names.ambiguous and not self._refuse_reserved(word):
            source = self.names.tensors.get(name)
            if reason := self.names.why_unreadable(name, self.statement):
                self._fault(32, reason, word)
            elif source and source.indices and len(source.indices) != len(term.positions):
                rank = counted(len(source.indices), "subscript")
                text = f"{shown(name)} takes {rank}, not {len(term.positions)}"
                self._fault(32, f"{text}; see {source.place.where}", word)
        return ir.Read(name, tuple(map(self._subscript, term.positions)))

    def _subscript(self, position: Position) -> ir.Subscript:
        index, number, negative = position
        along = self._live_index(index) if index else None
        if number is None:
            return ir.Subscript(along)
        if not number.text.isdigit():
            self._fault(
                31, f"a subscript's number is digits only, not {shown(number.text)}", number
            )
            return ir.Subscript(along)
        offset = literals.clamped(number.text)
        return ir.Subscript(along, -offset if negative else offset)

    def _live_index(self, word: Word) -> ir.Index:
        if not self.live[word.text] and word.text in self.names.outline.sizes:
            live = listed(name for name, count in self.live.items() if count)
            text = (
                f"the index {shown(word.text)} is out of scope (in scope: {live}); "
                f"add it to the target or use sum({word.text}, ...)"
            )
            self._fault(32, text, word)
        if self.live[word.text]:
            # An undeclared index that is bound is reported once, where it is bound.
            return ir.Index(word.text, self.names.outline.sizes.get(word.text) or 1)
        return self.names.index(word, self.statement.place)

    def _refuse_reserved(self, word: Word) -> bool:
        """Reports a function or `pi` that stands where a tensor or an index should."""
        if word.text in FUNCTIONS:
            self._fault(31, f'the function {word.text} must be followed by "("', word)
        elif word.text in ROW_FUNCTIONS:
            self._call(word, [])
        elif word.text == "pi":
            self._fault(31, "pi is a number and takes no subscripts", word)
        else:
            return False
        return True

    def _fault(self, rule: int, text: str, word: Word) -> ir.Expr:
        self.names.report.point(rule, text, self.statement.place, word.column)
        return _FAULTY
