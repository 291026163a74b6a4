"""Checks a whole node and builds its IR."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from recir import ir
from recir.errors import Diagnostic, LimitError, SpecError
from recir.frontends.language import limits
from recir.frontends.language.automaton import Word
from recir.frontends.language.bodies import BodyChecker
from recir.frontends.language.namespace import Namespace
from recir.frontends.language.parsed import ParsedAssignment, ParsedNode, ParsedScan
from recir.frontends.language.report import Report, listed, shown
from recir.frontends.language.source import fill_sizes, plain_copy
from recir.frontends.language.structure import parse_node
from recir.frontends.language.types import TypedBodyChecker
from recir.frontends.language.vocabulary import SECOND_DIALECT
from recir.frontends.language.warnings import node_warnings
from recir.garbage import without_collection

_WHY_NOT = {
    "names": "which has its outside name",
    "integers": "which holds floats; int(...) and float(...) convert",
    "guards": "and a guard is a let",
}


@without_collection()
def build(
    raw: Any,
    sizes: Mapping[str, int] | None = None,
    *,
    weight_index: bool = False,
    strict: bool = False,
) -> ir.Node:
    """The node's IR. Raises the first SpecError, or LimitError.

    `weight_index` says that the node is in a block that has one, which permits `tensor_index`.
    `strict` refuses the dialect, as a document does.
    """
    checker = _Checker(fill_sizes(raw, sizes), weight_index, strict=strict)
    if checker.errors:
        raise SpecError(checker.errors[0])
    return checker.node()


@without_collection()
def diagnose(
    raw: Any,
    sizes: Mapping[str, int] | None = None,
    *,
    weight_index: bool = False,
    strict: bool = False,
) -> list[Diagnostic]:
    """Every independent fault, lowest rule first; else the limit passed; else the warnings."""
    try:
        filled = fill_sizes(raw, sizes)
        checker = _Checker(filled, weight_index, strict=strict)
        if checker.errors:
            return checker.errors
        return node_warnings(checker.node(), filled, checker.columns, checker.names.measured)
    except SpecError as error:
        return [error.diagnostic]
    except LimitError as error:
        return [Diagnostic("error", None, None, None, None, str(error))]


def parse_open(raw: Any) -> ParsedNode:
    """The parsed form of a node whose only fault may be open indices. Raises any other."""
    checker = _Checker(plain_copy(raw), weight_index=True, allow_open=True)
    if checker.errors:
        raise SpecError(checker.errors[0])
    return checker.parsed


class _Checker:
    def __init__(
        self, node: Any, weight_index: bool, *, allow_open: bool = False, strict: bool = False
    ) -> None:
        self.raw, self.report = node, Report()
        self.parsed = parse_node(
            node, self.report, weight_index=weight_index, allow_open=allow_open, strict=strict
        )
        self.names = Namespace(self.parsed, self.report)
        self.indices: dict[ParsedAssignment, tuple[ir.Index, ...]] = {}
        self.bodies: dict[ParsedAssignment, ir.Expr] = {}
        self.columns: dict[str, dict[ir.Expr, int]] = {}
        for loop in self.parsed.loops:
            self._check_loop(loop)
        for statement in self.parsed.statements:
            self._check_statement(statement)
        self._check_listed("names", self.parsed.labels, ("let", "update", "readout"))
        self._check_listed("integers", self.parsed.integers, ("let", "update"))
        self._check_listed("guards", self.parsed.guards, ("let",))
        self._check_init()
        self._check_shared("inputs", "value")
        self._check_shared("weights", "tensor")
        self.errors = self.report.errors()

    def node(self) -> ir.Node:
        """The IR of a node without errors. Raises LimitError if it is too large."""
        builder, members = ir.Builder(), self.parsed.members
        builder.indices += self.names.indices.values()
        regions: dict[ParsedScan | None, ir.Region] = {None: builder}
        for each in self.parsed.statements:
            for loop in each.owner.nest if each.owner else ():
                if loop not in regions:
                    over = self.names.indices[loop.over]
                    regions[loop] = regions[loop.outer].scan(over, loop.reverse)
            region = regions[each.owner]
            if each.section in ("inputs", "weights"):
                declare = builder.input if each.section == "inputs" else builder.weight
                declare(*self._declared(each), each.outer_name)
            elif each.section == "let":
                region.lets.append(self._assignment(each))
            else:
                lists = {"init": region.inits, "update": region.updates, "readout": builder.outputs}
                lists[each.section].append(self._assignment(each))
        node = builder.node(
            self.parsed.dialect,
            slot=members.get("state"),
            out=members.get("out"),
            by_application="tensor_index" in members,
            prose={key: value for key, value in self.raw.items() if key not in members},
        )
        limits.check_sizes(node)
        return node

    def _declared(self, statement: ParsedAssignment) -> tuple[str, tuple[ir.Index, ...]]:
        assert statement.name
        return statement.name.text, self.indices[statement]

    def _assignment(self, statement: ParsedAssignment) -> ir.Assignment:
        name, indices = self._declared(statement)
        target = ir.Tensor(name, indices, is_integer=name in self.names.integers)
        label, guard = self.parsed.labels.get(name), self.parsed.guards.get(name)
        body = self.bodies[statement]
        return ir.Assignment(target, body, *statement.place, label=label, guard=guard)

    def _check_loop(self, loop: ParsedScan) -> None:
        reason = self.names.why_no_index(loop.over)
        if any(outer.over == loop.over for outer in loop.nest[:-1]):
            reason = f"{shown(loop.over)} is in use by a recurrence around this one"
        if reason and loop.over:
            self.report.add(32, reason, f"{loop.where}.over")

    def _check_listed(self, key: str, names: Iterable[str], sections: tuple[str, ...]) -> None:
        """The key names tensors, which have to be of these sections."""
        tensors = self.names.tensors
        for name in names:
            if name in tensors and tensors[name].section not in sections:
                self.report.add(
                    32, f"{shown(name)} is {self.names.kind(name)}, {_WHY_NOT[key]}", key
                )
            elif name not in tensors and self.parsed.knows_tensors:
                hint = self.report.suggest(32, name, tensors)
                self.report.add(32, f"no tensor is called {shown(name)}{hint}", key)

    def _check_statement(self, statement: ParsedAssignment) -> None:
        words, place = statement.indices or (), statement.place
        self.indices[statement] = tuple(self.names.index(word, place) for word in words)
        if statement.section not in ("inputs", "weights"):
            overs = [loop.over for loop in statement.owner.nest] if statement.owner else []
            seen = set()
            for word in words:
                if word.text in overs:
                    text = f"a target leaves out {shown(word.text)}, which its recurrence runs over"
                    self.report.point(32, text, place, word.column)
                elif word.text in seen:
                    text = f"the target repeats the index {shown(word.text)}"
                    self.report.point(32, text, place, word.column)
                seen.add(word.text)
        if statement.body:
            is_typed = self.parsed.dialect == SECOND_DIALECT
            checker = (TypedBodyChecker if is_typed else BodyChecker)(statement, self.names)
            self.bodies[statement] = checker.lower(statement.body)
            self.columns[place.where] = checker.columns

    def _shape(self, statement: ParsedAssignment) -> list[int] | None:
        """The shape of a statement's target, or None if a fault hides it."""
        sizes = [self.parsed.sizes.get(word.text) or 0 for word in statement.indices or ()]
        return sizes if statement.indices is not None and all(sizes) else None

    def _check_init(self) -> None:
        owned: defaultdict[ParsedScan | None, dict[str, ParsedAssignment]] = defaultdict(dict)
        for statement in self.parsed.statements:
            if statement.section == "update" and statement.name:
                owned[statement.owner][statement.name.text] = statement
        started: dict[tuple[ParsedScan | None, str], ParsedAssignment] = {}
        for statement in self.parsed.statements:
            if statement.section != "init" or statement.name is None:
                continue
            name, states = statement.name.text, owned[statement.owner]
            first = started.setdefault((statement.owner, name), statement)
            if name not in states:
                if self.parsed.knows_tensors:
                    hint = self.report.suggest(33, name, states) or (
                        f"; those are {listed(states)}" if states else "; there is none"
                    )
                    self._refuse(33, f"{shown(name)} is not a state tensor{hint}", statement)
            elif first is not statement:
                text = f"{shown(name)} already has an init, in {first.place.where}"
                self._refuse(33, text, statement)
            else:
                ours, theirs = self._shape(statement), self._shape(states[name])
                if ours is not None and theirs is not None and ours != theirs:
                    text = f"{shown(name)} has the shape {shown(ours)} here, but {shown(theirs)}"
                    self._refuse(33, f"{text} in {states[name].place.where}", statement)

    def _check_shared(self, section: str, noun: str) -> None:
        """Rule 34 for two declarations that no one array can fit."""
        counts: dict[str, tuple[ParsedAssignment, int]] = {}
        for statement in self.parsed.section(section):
            shape = self._shape(statement)
            if shape is not None and statement.outer_name and len(shape) <= limits.MAX_RANK:
                count = math.prod(shape)
                first, expected = counts.setdefault(statement.outer_name, (statement, count))
                if count != expected:
                    text = (
                        f"the {noun} {shown(statement.outer_name)} needs {shown(count)} elements "
                        f"here, but {shown(expected)} as {shown(first.place.text)}"
                    )
                    self._refuse(34, text, statement)

    def _refuse(self, rule: int, text: str, statement: ParsedAssignment) -> None:
        self.report.point(rule, text, statement.place, (statement.name or Word("", 1)).column)
