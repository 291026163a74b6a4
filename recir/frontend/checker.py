"""Checks a whole node and builds its IR."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from recir import ir
from recir.errors import Diagnostic, LimitError, SpecError
from recir.frontend import limits
from recir.frontend.bodies import BodyChecker
from recir.frontend.namespace import Namespace
from recir.frontend.outline import Outline, Statement, fill_sizes, read_outline
from recir.frontend.report import Report, listed, shown
from recir.frontend.source import plain_copy
from recir.frontend.syntax import Word
from recir.frontend.warnings import node_warnings


def build(
    raw: Any, sizes: Mapping[str, int] | None = None, *, weight_index: bool = False
) -> ir.Node:
    """The node's IR. Raises the first SpecError, or LimitError.

    `weight_index` says that the node is in a block that has one, which permits `tensor_index`.
    """
    checker = _Checker(fill_sizes(raw, sizes), weight_index)
    if checker.errors:
        raise SpecError(checker.errors[0])
    return checker.node()


def diagnose(
    raw: Any, sizes: Mapping[str, int] | None = None, *, weight_index: bool = False
) -> list[Diagnostic]:
    """Every independent fault, lowest rule first; else the limit passed; else the warnings."""
    try:
        filled = fill_sizes(raw, sizes)
        checker = _Checker(filled, weight_index)
        if checker.errors:
            return checker.errors
        return node_warnings(checker.node(), filled, checker.columns)
    except SpecError as error:
        return [error.diagnostic]
    except LimitError as error:
        return [Diagnostic("error", None, None, None, None, str(error))]


def open_outline(raw: Any) -> Outline:
    """The outline of a node whose only fault may be open indices. Raises any other."""
    checker = _Checker(plain_copy(raw), weight_index=True, allow_open=True)
    if checker.errors:
        raise SpecError(checker.errors[0])
    return checker.outline


class _Checker:
    def __init__(self, node: Any, weight_index: bool, allow_open: bool = False) -> None:
        self.report = Report()
        self.outline = read_outline(node, self.report, weight_index, allow_open)
        self.names = Namespace(self.outline, self.report)
        self.indices: dict[Statement, tuple[ir.Index, ...]] = {}
        self.bodies: dict[Statement, ir.Expr] = {}
        self.columns: dict[str, dict[ir.Expr, int]] = {}
        for statement in self.outline.statements:
            self._check_statement(statement)
        self._check_init()
        self._check_shared("inputs", "value")
        self._check_shared("weights", "tensor")
        self.errors = self.report.errors()

    def node(self) -> ir.Node:
        """The IR of a node without errors. Raises LimitError if it is too large."""
        section, members = self.outline.section, self.outline.members
        node = ir.Node(
            indices=tuple(ir.Index(name, size or 1) for name, size in self.outline.sizes.items()),
            inputs=tuple(ir.Input(*self._declared(s), s.outer_name) for s in section("inputs")),
            weights=tuple(ir.Weight(*self._declared(s), s.outer_name) for s in section("weights")),
            init=tuple(map(self._assignment, section("init"))),
            lets=tuple(map(self._assignment, section("let"))),
            updates=tuple(map(self._assignment, section("update"))),
            readout=self._assignment(section("readout")[0]),
            slot=members.get("state"),
            out=members.get("out"),
            by_application="tensor_index" in members,
        )
        limits.check_sizes(node)
        return node

    def _declared(self, statement: Statement) -> tuple[str, tuple[ir.Index, ...]]:
        assert statement.name
        return statement.name.text, self.indices[statement]

    def _assignment(self, statement: Statement) -> ir.Assignment:
        target = ir.Tensor(*self._declared(statement))
        return ir.Assignment(target, self.bodies[statement], *statement.place)

    def _check_statement(self, statement: Statement) -> None:
        words, place = statement.indices or (), statement.place
        self.indices[statement] = tuple(self.names.index(word, place) for word in words)
        if statement.section not in ("inputs", "weights"):
            seen = set()
            for word in words:
                if word.text in seen:
                    text = f"the target repeats the index {shown(word.text)}"
                    self.report.point(32, text, place, word.column)
                seen.add(word.text)
        if statement.body:
            checker = BodyChecker(statement, self.names)
            self.bodies[statement] = checker.lower(statement.body)
            self.columns[place.where] = checker.columns

    def _shape(self, statement: Statement) -> list[int] | None:
        """None when a fault hides it."""
        sizes = [self.outline.sizes.get(word.text) or 0 for word in statement.indices or ()]
        return sizes if sizes and all(sizes) else None

    def _check_init(self) -> None:
        states = {s.name.text: s for s in self.outline.section("update") if s.name}
        started: dict[str, Statement] = {}
        for statement in self.outline.section("init"):
            if statement.name is None:
                continue
            name = statement.name.text
            first = started.setdefault(name, statement)
            if name not in states:
                if self.outline.knows_tensors:
                    hint = self.report.suggest(33, name, states) or f"; those are {listed(states)}"
                    self._refuse(33, f"{shown(name)} is not a state tensor{hint}", statement)
            elif first is not statement:
                text = f"{shown(name)} already has an init, in {first.place.where}"
                self._refuse(33, text, statement)
            else:
                ours, theirs = self._shape(statement), self._shape(states[name])
                if ours and theirs and ours != theirs:
                    text = f"{shown(name)} has the shape {shown(ours)} here, but {shown(theirs)}"
                    self._refuse(33, f"{text} in {states[name].place.where}", statement)

    def _check_shared(self, section: str, noun: str) -> None:
        """Rule 34 for two declarations that no one array can fit."""
        counts: dict[str, tuple[Statement, int]] = {}
        for statement in self.outline.section(section):
            shape = self._shape(statement)
            if shape and statement.outer_name and len(shape) <= limits.MAX_RANK:
                count = math.prod(shape)
                first, expected = counts.setdefault(statement.outer_name, (statement, count))
                if count != expected:
                    text = (
                        f"the {noun} {shown(statement.outer_name)} needs {shown(count)} elements "
                        f"here, but {shown(expected)} as {shown(first.place.text)}"
                    )
                    self._refuse(34, text, statement)

    def _refuse(self, rule: int, text: str, statement: Statement) -> None:
        self.report.point(rule, text, statement.place, (statement.name or Word("", 1)).column)
