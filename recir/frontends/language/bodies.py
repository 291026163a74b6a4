"""Checks one body under rules 31 and 32 while it turns it into IR."""

from __future__ import annotations

from itertools import chain

from recir import ir
from recir.frontends.language import literals, scans
from recir.frontends.language.automaton import Word
from recir.frontends.language.namespace import Namespace
from recir.frontends.language.parsed import ParsedAssignment
from recir.frontends.language.report import counted, listed, shown
from recir.frontends.language.subscripts import SubscriptChecker
from recir.frontends.language.syntax import Term
from recir.frontends.language.vocabulary import EXTENDED, IN_THE_DIALECT, ROW_FUNCTIONS, advice
from recir.ir.functions import with_lookups

MAX_DEPTH = 200
_FAULTY = ir.Const(0)  # stands in for a refused term; a node with a fault is never returned


class BodyChecker:
    def __init__(self, statement: ParsedAssignment, names: Namespace) -> None:
        self.statement = statement
        self.names = names
        bound = (
            *(loop.over for loop in statement.loops),
            *(w.text for w in statement.indices or ()),
        )
        # Each index in scope, as a subscript.
        self.live = {name: ir.Subscript(names.bound(name)) for name in bound}
        self.has_faults = False
        self.columns: dict[ir.Expr, int] = {}  # where each expression is first written

    def lower(self, root: Term) -> ir.Expr:
        if root.depth > MAX_DEPTH:
            text = f"the nesting reaches depth {root.depth}, over {MAX_DEPTH}; move a part to a let"
            return self.fault(31, text, Word("", root.deepest_column))
        return self.value(root)

    def value(self, term: Term) -> ir.Expr:
        word = term.word
        match term.kind:
            case "read":
                expr = self._read(term)
            case "binary":
                first, steps = term.chain()
                expr = self.value(first)
                for step in steps:
                    expr = self.operation(step.word, step.word.text, expr, self.value(step.args[1]))
                    self.columns.setdefault(expr, step.word.column)
            case "operator":
                expr = self.operation(word, word.text, *[self.value(arg) for arg in term.args])
            case "number":
                expr = self._number(word)
            case "name":
                expr = self._bare_name(word)
            case "call":
                expr = self._call(term)
            case "sum":
                expr = self._reduction("sum", word, term.args[0])
        self.columns.setdefault(expr, word.column)
        return expr

    def looked_up(self, term: Term) -> ir.Expr:
        """The operand of an `at`."""
        return self.value(term)

    def operation(self, word: Word, name: str, *args: ir.Expr) -> ir.Expr:
        return ir.Op(name, *args)

    def reduction(self, name: str, index: ir.Index, body: ir.Expr) -> ir.Expr:
        return ir.Sum(index, body) if name == "sum" else ir.Extreme(name, index, body)

    def live_index(self, word: Word) -> ir.Index:
        if word.text in self.live:
            return self.names.bound(word.text)
        if word.text in self.names.indices and "" not in self.live:  # or a malformed `over` is it
            text = (
                f"the index {shown(word.text)} is out of scope (in scope: {listed(self.live)}); "
                f"add it to the target or use sum({word.text}, ...)"
            )
            self.fault(32, text, word)
        return self.names.index(word, self.statement.place)

    def size(self, call: Term) -> int | None:
        """The value of `size(i)`; None if it is open, or after a fault."""
        if [arg.kind for arg in call.args] != ["name"]:
            self.fault(31, "size takes the name of an index", call.word)
            return None
        name = self.names.index(call.args[0].word, self.statement.place).name
        self.names.measured.add(name)
        return self.names.parsed.sizes.get(name)

    def fault(self, rule: int, text: str, word: Word) -> ir.Expr:
        self.names.report.point(rule, text, self.statement.place, word.column)
        self.has_faults = True
        return _FAULTY

    def _reduction(self, name: str, word: Word, term: Term) -> ir.Expr:
        rebinds = word.text in self.live
        if rebinds:
            text = f"the {name} rebinds {shown(word.text)}, which is in use here; "
            self.fault(32, f"{text}{'sum' if name == 'sum' else 'run it'} over another index", word)
        self.live[word.text] = ir.Subscript(self.names.bound(word.text))
        body = self.value(term)
        if not rebinds:
            del self.live[word.text]
        index = self.names.index(word, self.statement.place)
        return self.reduction(name, index, body)

    def _number(self, word: Word) -> ir.Expr:
        bits = literals.float32_bits(word.text)
        if bits == literals.INFINITY_BITS:
            return self.fault(31, f"the number {shown(word.text)} is too large for float32", word)
        return ir.Const(bits)

    def _bare_name(self, word: Word) -> ir.Expr:
        name, names = word.text, self.names
        if name in names.words.constants:
            return ir.Const(names.words.constants[name])
        if name in names.ambiguous or self._refuse_reserved(word):
            return _FAULTY
        if name in names.tensors:
            indices = ",".join(self._subscript_names(names.tensors[name]))
            text = (
                f"{shown(name)} is {names.kind(name)} and needs subscripts, as in {name}[{indices}]"
            )
            return self.fault(32, text, word)
        if name in names.indices or name in self.live or not names.parsed.knows_indices:
            return ir.IndexValue(self.live_index(word))
        hint = names.report.suggest(32, name, chain(["pi"], names.tensors, names.indices))
        hint += IN_THE_DIALECT * (name in EXTENDED.constants)
        return self.fault(32, f"nothing declares {shown(name)}{hint}", word)

    def _call(self, term: Term) -> ir.Expr:
        word, name = term.word, term.word.text
        arity = self.names.words.functions.get(name)
        if arity and name == "size":
            return ir.Const(literals.float32_bits(str(self.size(term) or 1)))
        if arity and name in ir.EXTREMES:
            if len(term.args) == arity and term.args[0].kind == "name":
                return self._reduction(name, term.args[0].word, term.args[1])
            return self.fault(31, f"{name} takes an index and a term: {name}(j, ...)", word)
        args = [self.value(arg) for arg in term.args]
        if arity and name == "at":
            return self.fault(31, "at(...) is for subscripts; floor(...) rounds a value down", word)
        if arity == len(args):
            return self.operation(word, name, *args)
        return self._refuse_call(word, len(args))

    def _refuse_call(self, word: Word, count: int) -> ir.Expr:
        name, functions = word.text, self.names.words.functions
        if name in functions:
            text = f"{name} takes {counted(functions[name], 'argument')}, not {count}"
        elif name in ROW_FUNCTIONS:
            text = f"{name} is not allowed in a recurrence; reduce with sum(j, ...)"
        elif name in self.names.tensors:
            text = f"{shown(name)} is not a function; a tensor is read with {name}[...]"
        else:
            hint = (
                advice(name, self.names.parsed.dialect)
                or self.names.report.suggest(31, name, [*functions, "sum"])
                or f"; there are {', '.join(functions)}"
            )
            text = f"there is no function {shown(name)}{hint}"
        return self.fault(31, text, word)

    def _read(self, term: Term) -> ir.Expr:
        word, name = term.word, term.word.text
        source = self.names.tensors.get(name)
        if name not in self.names.ambiguous and not self._refuse_reserved(word):
            if reason := self.names.why_unreadable(name, self.statement):
                self.fault(32, reason, word)
            elif source and source.indices is not None:
                self._check_rank(term, source)
        subscripts: list[ir.Subscript] = []
        if source and source.owner:
            name = scans.read_name(name, source, self.statement)
            subscripts += (self.live[loop.over] for loop in scans.shared(source, self.statement))
        checker = None
        for arg in term.args:
            if arg.kind == "name":
                found = self.live.get(arg.word.text) or ir.Subscript(self.live_index(arg.word))
            else:
                checker = checker or SubscriptChecker(self, self.statement.place.where)
                found = checker.lower(arg)
            subscripts.append(found)
        read = ir.Read(name, tuple(subscripts))
        self.columns.setdefault(read, word.column)
        is_integer = word.text in self.names.integers
        return with_lookups(read, checker.looked_up, is_integer) if checker else read

    def _check_rank(self, read: Term, source: ParsedAssignment) -> None:
        if not source.owner and len(source.indices or ()) == len(read.args):
            return
        wanted, name = self._subscript_names(source), read.word.text
        if len(wanted) != len(read.args):
            text = f"{shown(name)} takes {counted(len(wanted), 'subscript')}, not {len(read.args)}"
            here = f"; here it is {name}[{','.join(wanted)}]" if source.owner else ""
            self.fault(32, f"{text}{here}; see {source.place.where}", read.word)

    def _subscript_names(self, source: ParsedAssignment) -> list[str]:
        """The indices of a tensor as this body sees it."""
        finished = source.loops[len(scans.shared(source, self.statement)) :]
        return [*(loop.over for loop in finished), *(word.text for word in source.indices or ())]

    def _refuse_reserved(self, word: Word) -> bool:
        """Reports a function or a constant that stands where a tensor or an index should."""
        if word.text in self.names.words.functions:
            self.fault(31, f'the function {word.text} must be followed by "("', word)
        elif word.text in ROW_FUNCTIONS:
            self._refuse_call(word, 0)
        elif word.text in self.names.words.constants:
            self.fault(31, f"{word.text} is a number and takes no subscripts", word)
        else:
            return False
        return True
