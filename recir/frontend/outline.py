"""Checks a node's JSON structure (rules 4, 5, 17a, 19 and 31) and parses its texts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from recir.errors import UsageError
from recir.frontend import limits
from recir.frontend.report import Place, Report, counted, listed, shown, suggestion
from recir.frontend.source import is_integer, plain_copy, without_prose
from recir.frontend.syntax import ParseError, Term, Word, parse

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
SECTIONS = ("inputs", "weights", "init", "let", "update", "readout")
_KEYS = ("op", "in", "state", "out", "index", "tensor_index", *SECTIONS)


@dataclass(frozen=True, eq=False)
class Statement:
    """A declaration or an assignment. What did not parse is None."""

    section: str
    position: int
    place: Place
    outer_name: str  # an input's value name or a weight's tensor name
    name: Word | None
    indices: tuple[Word, ...] | None
    body: Term | None


@dataclass
class Outline:
    """What could be read of a node. A size that is open or malformed is None."""

    members: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int | None] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    # Once a fault may have hidden a tensor, a name that seems undeclared is no fault of its own.
    knows_tensors: bool = True

    def section(self, name: str) -> list[Statement]:
        return [statement for statement in self.statements if statement.section == name]


def fill_sizes(raw: Any, sizes: Mapping[str, int] | None) -> Any:
    """A copy of the node with `sizes` in place of its open indices' `null`."""
    node = plain_copy(raw)
    if sizes is None:
        return node
    if not isinstance(sizes, Mapping):
        raise UsageError(f"sizes must map index names to sizes; got {type(sizes).__name__}")
    if not isinstance(node, dict) or not isinstance(node.get("index"), dict):
        return node  # rule 31 will say so
    declared = without_prose(node["index"])
    for name, size in plain_copy(sizes).items():
        if name not in declared:
            hint = suggestion(name, declared) or f"; it has {listed(declared)}"
            raise UsageError(f"sizes: the node has no index {shown(name)}{hint}")
        if not _is_size(size):
            raise UsageError(f"sizes: {name} must be a positive integer, not {shown(size)}")
        if declared[name] is None:
            node["index"][name] = size
        elif declared[name] != size:
            raise UsageError(
                f"sizes: the node fixes {name} at {shown(declared[name])}, so it cannot be {size}; "
                "only an index whose size is null can be filled, as literals may depend on it"
            )
    return node


def read_outline(node: Any, report: Report, weight_index: bool, allow_open: bool) -> Outline:
    """`node` holds plain JSON values. Raises LimitError if it is too large to parse."""
    if not isinstance(node, dict):
        report.add(31, f"a node is a JSON object, not {shown(node)}")
        return Outline()
    if node.get("op", "recurrence") != "recurrence":
        report.add(4, f'the op is {shown(node["op"])}; recir takes only "recurrence"', "op")
        return Outline()
    reader = _Reader(without_prose(node), report)
    reader.check_keys(weight_index)
    reader.read_sizes(allow_open)
    reader.read_statements()
    return reader.outline


def _is_size(value: Any) -> bool:
    return is_integer(value) and value > 0


class _Reader:
    def __init__(self, members: dict[str, Any], report: Report) -> None:
        self.members = members
        self.report = report
        self.outline = Outline(members)

    def check_keys(self, weight_index: bool) -> None:
        for key in self.members:
            if key not in _KEYS:
                meant = self.report.suggest(4, key, (k for k in _KEYS if k not in self.members))
                hint = meant or '; a key for prose starts with "_"'
                self.report.add(4, f"a recurrence has no key {shown(key)}{hint}")
                self.outline.knows_tensors &= not meant
        for key in ("state", "out"):
            if not isinstance(self.members.get(key, ""), str):
                self._malformed(key, "a name")
        choice = self.members.get("tensor_index", "application")
        if choice != "application":
            self.report.add(5, f'must be "application", not {shown(choice)}', "tensor_index")
        elif "tensor_index" in self.members and not weight_index:
            self.report.add(19, 'needs a block that has "weight_index"', "tensor_index")

    def read_sizes(self, allow_open: bool) -> None:
        index = self.members.get("index")
        if not isinstance(index, dict) or not without_prose(index):
            self._malformed("index", 'an object of one or more sizes, such as {"i": 64}')
            return
        for name, size in without_prose(index).items():
            self.outline.sizes[name] = size if _is_size(size) else None
            if size is None and not allow_open:
                text = f"the size of {shown(name)} is left open; give it here or in sizes="
                self.report.add(31, text, "index")
            elif size is not None and not _is_size(size):
                text = f"the size of {shown(name)} must be a positive integer, not {shown(size)}"
                self.report.add(31, text, "index")

    def read_statements(self) -> None:
        entries = {
            "inputs": self._inputs(),
            "weights": self._weights(),
            "init": [(text, "") for text in self._list("init", "assignments", needed=False)],
            "let": [(text, "") for text in self._list("let", "assignments", needed=False)],
            "update": [(text, "") for text in self._list("update", "assignments", needed=True)],
            "readout": self._readout(),
        }
        texts = [text for section in entries.values() for text, _ in section]
        limits.check_text(
            [*self.outline.sizes, *(text if isinstance(text, str) else "" for text in texts)],
            tensors=len(texts) - min(len(entries["init"]), len(entries["update"])),
        )
        for section, found in entries.items():
            for position, (text, outer_name) in enumerate(found):
                self._add_statement(section, position, text, outer_name)

    def _inputs(self) -> list[tuple[Any, Any]]:
        values = self._list("in", "value names", needed=True)
        texts = self._list("inputs", "declarations", needed=True)
        for position, value in enumerate(values):
            if not isinstance(value, str):
                self.report.add(31, f"must be a value name, not {shown(value)}", f"in[{position}]")
        if values and texts and len(values) != len(texts):
            text = f'has {counted(len(texts), "declaration")}, but "in" names '
            self.report.add(31, text + counted(len(values), "value"), "inputs")
        return list(zip(texts, values + [""] * len(texts), strict=False))

    def _weights(self) -> list[tuple[Any, Any]]:
        weights = self.members.get("weights", {})
        if not isinstance(weights, dict):
            self._malformed("weights", 'an object such as {"W[i,j]": "tensor name"}')
            return []
        entries = list(without_prose(weights).items())
        for position, (text, tensor) in enumerate(entries):
            where = f"weights[{position}]"
            if not isinstance(tensor, str) or not tensor:
                self.report.add(
                    31, f"{shown(text)} needs a tensor name, not {shown(tensor)}", where
                )
            elif tensor.count("{i}") > 1:
                self.report.add("17a", f"the tensor name {shown(tensor)} has {{i}} twice", where)
        return entries

    def _readout(self) -> list[tuple[Any, Any]]:
        if isinstance(self.members.get("readout"), str):
            return [(self.members["readout"], "")]
        self._malformed("readout", 'one assignment, such as "y[i] = h[i]"')
        return []

    def _list(self, key: str, items: str, needed: bool) -> list[Any]:
        found = self.members.get(key, [])
        if isinstance(found, list) and (found or not needed):
            return found
        self._malformed(key, f"a list of {'one or more ' if needed else ''}{items}")
        return []

    def _malformed(self, key: str, wanted: str) -> None:
        if key in self.members:
            self.report.add(31, f"must be {wanted}, not {shown(self.members[key])}", key)
        else:
            self.report.add(31, f"is missing; it must be {wanted}", key)
        self._lose_tensor(key)

    def _lose_tensor(self, section: str) -> None:
        if section in ("inputs", "weights", "let", "update"):
            self.outline.knows_tensors = False

    def _add_statement(self, section: str, position: int, text: Any, outer_name: Any) -> None:
        where = section if section == "readout" else f"{section}[{position}]"
        if not isinstance(text, str):
            self.report.add(31, f"must be a string, not {shown(text)}", where)
            self._lose_tensor(section)
            return
        place = Place(where, text)
        name: Word | None
        indices: tuple[Word, ...] | None
        try:
            declares = section in ("inputs", "weights")
            name, indices, body = parse(text, "declaration" if declares else "assignment")
        except ParseError as error:
            self.report.point(31, error.reason, place, error.column)
            (name, indices), body = _salvage_target(text), None
            if name is None:
                self._lose_tensor(section)
        outer_name = outer_name if isinstance(outer_name, str) else ""
        statement = Statement(section, position, place, outer_name, name, indices, body)
        self.outline.statements.append(statement)


def _salvage_target(text: str) -> tuple[Word | None, tuple[Word, ...] | None]:
    """What a text that does not parse still declares, so that its readers are not blamed too."""
    try:
        name, indices, _ = parse(text[: text.find("]") + 1], "declaration")
    except ParseError:
        found = IDENTIFIER.search(text.partition("=")[0])
        return (Word(found[0], found.start() + 1) if found else None), None
    return name, indices
