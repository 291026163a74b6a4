"""Checks a node's JSON structure (rules 4, 5, 17a, 19 and 31) and parses its texts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from recir.errors import worded
from recir.frontends.language import limits
from recir.frontends.language.automaton import Word
from recir.frontends.language.parsed import ParsedAssignment, ParsedNode, ParsedScan
from recir.frontends.language.report import Location, Report, counted, shown
from recir.frontends.language.source import is_size, without_prose
from recir.frontends.language.syntax import ParseError, parse
from recir.frontends.language.vocabulary import DIALECT, IN_THE_DIALECT, SECOND_DIALECT

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
SECTIONS = ("inputs", "weights", "init", "let", "update", "readout")
_KEYS = ("op", "in", "state", "out", "index", "tensor_index", *SECTIONS)
_DIALECT_KEYS = ("dialect", "names")
_SECOND_KEYS = ("integers", "guards")
_LOOP_KEYS = ("over", "reverse", "init", "let", "update")
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Entry(NamedTuple):
    """What should be a declaration or an assignment."""

    section: str
    where: str
    text: Any
    outer_name: Any = ""
    owner: ParsedScan | None = None


def parse_node(
    node: Any, report: Report, *, weight_index: bool, allow_open: bool, strict: bool
) -> ParsedNode:
    """Parses a node of plain JSON values. Raises LimitError if it is too large to parse."""
    if not isinstance(node, dict):
        report.add(31, f"a node is a JSON object, not {shown(node)}")
        return ParsedNode()
    if node.get("op", "recurrence") != "recurrence":
        report.add(4, f'the op is {shown(node["op"])}; recir takes only "recurrence"', "op")
        return ParsedNode()
    reader = _Reader(without_prose(node), report, strict)
    reader.check_keys(weight_index)
    reader.read_sizes(allow_open)
    reader.read_statements()
    return reader.parsed


def _is_name(value: Any) -> bool:
    """JSON can spell a lone surrogate, which no file or terminal can hold."""
    return isinstance(value, str) and not _SURROGATE.search(value)


def _wrong(value: Any) -> str:
    broken = isinstance(value, str) and not _is_name(value)
    return f"not {shown(value)}" + ", which has half of a surrogate pair" * broken


class _Reader:
    def __init__(self, members: dict[str, Any], report: Report, strict: bool) -> None:
        self.members = members
        self.report = report
        self.dialect = "dialect" in members and not strict
        name = SECOND_DIALECT if members.get("dialect") == SECOND_DIALECT else DIALECT
        self.parsed = ParsedNode(members, name if self.dialect else None)

    def check_keys(self, weight_index: bool) -> None:
        is_second = self.parsed.dialect == SECOND_DIALECT
        self._check_known(
            self.members, _KEYS + _DIALECT_KEYS * self.dialect + _SECOND_KEYS * is_second
        )
        if self.dialect and self.members["dialect"] != self.parsed.dialect:
            text = f'this recir knows "{DIALECT}" and "{SECOND_DIALECT}", not '
            self.report.add(4, text + shown(self.members["dialect"]), "dialect")
        for key in ("state", "out"):
            if not _is_name(self.members.get(key, "")):
                self._malformed(self.members, key, "a name")
        choice = self.members.get("tensor_index", "application")
        if choice != "application":
            self.report.add(5, f'must be "application", not {shown(choice)}', "tensor_index")
        elif "tensor_index" in self.members and not weight_index:
            self.report.add(19, 'needs a block that has "weight_index"', "tensor_index")
        if self.dialect:
            self.parsed.labels = self._texts("names", '{"y": "outside name"}')
        if is_second:
            self.parsed.guards = self._texts("guards", '{"ok": "what is wrong if it fails"}')
            names = self.members.get("integers", [])
            if isinstance(names, list) and all(map(_is_name, names)):
                self.parsed.integers = names
            else:
                self._malformed(self.members, "integers", "a list of names of lets and states")

    def read_sizes(self, allow_open: bool) -> None:
        index = self.members.get("index")
        if not isinstance(index, dict) or not (without_prose(index) or self.dialect):
            wanted = f"an object of {'' if self.dialect else 'one or more '}sizes"
            self._malformed(self.members, "index", wanted + ', such as {"i": 64}')
            self.parsed.knows_indices = False
            return
        for name, size in without_prose(index).items():
            self.parsed.sizes[name] = size if is_size(size) else None
            if size is None and not allow_open:
                way = worded("in sizes=", "with --set NAME=N")
                text = f"the size of {shown(name)} is left open; give it here or {way}"
                self.report.add(31, text, "index")
            elif size is not None and not is_size(size):
                text = f"the size of {shown(name)} must be a positive integer, not {shown(size)}"
                self.report.add(31, text, "index")

    def read_statements(self) -> None:
        entries = [*self._inputs(), *self._weights(), *self._bodies(self.members), *self._readout()]
        counts = Counter(entry.section for entry in entries)
        limits.check_text(
            [*self.parsed.sizes, *(e.text if isinstance(e.text, str) else "" for e in entries)],
            tensors=len(entries) - min(counts["init"], counts["update"]),
            dialect=self.dialect,
        )
        for entry in entries:
            self._add_statement(entry)

    def _check_known(self, members: dict[str, Any], keys: tuple[str, ...], where: str = "") -> None:
        for key in (key for key in members if key not in keys):
            meant = self.report.suggest(4, key, (k for k in keys if k not in members))
            hint = meant or '; a key for prose starts with "_"'
            if key == "dialect" and not where:
                hint = "; a document's nodes are always strict"
            elif key in _DIALECT_KEYS and not where:
                hint += IN_THE_DIALECT
            elif key in _SECOND_KEYS and not where:
                hint += IN_THE_DIALECT.replace(DIALECT, SECOND_DIALECT)
            subject = "an inner recurrence" if where else "a recurrence"
            self.report.add(4, f"{subject} has no key {shown(key)}{hint}", where or None)
            self.parsed.knows_tensors &= not meant

    def _texts(self, key: str, example: str) -> dict[str, str]:
        """An object that gives some tensors a text each."""
        texts = self.members.get(key, {})
        if isinstance(texts, dict) and all(map(_is_name, without_prose(texts).values())):
            return without_prose(texts)
        self._malformed(self.members, key, f"an object such as {example}")
        return {}

    def _inputs(self) -> list[_Entry]:
        values = self._list(self.members, "in", "value names", needed=True)
        texts = self._list(self.members, "inputs", "declarations", needed=True)
        for position, value in enumerate(values):
            if not _is_name(value):
                self.report.add(31, f"must be a value name, {_wrong(value)}", f"in[{position}]")
        if values and texts and len(values) != len(texts):
            text = f'has {counted(len(texts), "declaration")}, but "in" names '
            self.report.add(31, text + counted(len(values), "value"), "inputs")
        pairs = enumerate(zip(texts, values + [""] * len(texts), strict=False))
        return [_Entry("inputs", f"inputs[{position}]", *pair) for position, pair in pairs]

    def _weights(self) -> list[_Entry]:
        weights = self.members.get("weights", {})
        if not isinstance(weights, dict):
            self._malformed(self.members, "weights", 'an object such as {"W[i,j]": "tensor name"}')
            return []
        pairs = enumerate(without_prose(weights).items())
        entries = [_Entry("weights", f"weights[{position}]", *pair) for position, pair in pairs]
        for _, where, text, tensor, _ in entries:
            if not _is_name(tensor) or not tensor:
                self.report.add(31, f"{shown(text)} needs a tensor name, {_wrong(tensor)}", where)
            elif tensor.count("{i}") > 1:
                self.report.add("17a", f"the tensor name {shown(tensor)} has {{i}} twice", where)
        return entries

    def _bodies(self, members: dict[str, Any], owner: ParsedScan | None = None) -> Iterator[_Entry]:
        """The assignments of the node or of an inner recurrence, and of those inside it."""
        prefix = f"{owner.where}." if owner else ""
        for section in ("init", "let", "update"):
            needed = section == "update" and (owner is not None or not self.dialect)
            for position, item in enumerate(
                self._list(members, section, "assignments", needed, prefix)
            ):
                where = f"{prefix}{section}[{position}]"
                if self.dialect and section == "let" and isinstance(item, dict):
                    inner = without_prose(item)
                    yield from self._bodies(inner, self._loop(inner, where, owner))
                else:
                    yield _Entry(section, where, item, owner=owner)

    def _loop(self, members: dict[str, Any], where: str, outer: ParsedScan | None) -> ParsedScan:
        self._check_known(members, _LOOP_KEYS, where)
        over, reverse = members.get("over"), members.get("reverse", False)
        if not isinstance(over, str) or not over:
            self._malformed(members, "over", "the name of an index", f"{where}.")
            over = ""
        if not isinstance(reverse, bool):
            self._malformed(members, "reverse", "true or false", f"{where}.")
        self.parsed.loops.append(ParsedScan(over, reverse is True, where, outer))
        return self.parsed.loops[-1]

    def _readout(self) -> list[_Entry]:
        found = self.members.get("readout")
        if isinstance(found, str):
            return [_Entry("readout", "readout", found)]
        several = isinstance(found, list) and bool(found)
        if several and self.dialect:
            return [_Entry("readout", f"readout[{k}]", text) for k, text in enumerate(found or ())]
        wanted = 'one assignment, such as "y[i] = h[i]"' + ", or a list of them" * self.dialect
        self._malformed(self.members, "readout", wanted, hint=IN_THE_DIALECT * several)
        return []

    def _list(
        self, members: dict[str, Any], key: str, items: str, needed: bool, prefix: str = ""
    ) -> list[Any]:
        found = members.get(key, [])
        if isinstance(found, list) and (found or not needed):
            return found
        stateless = key == "update" and found == [] and not prefix
        wanted = f"a list of {'one or more ' if needed else ''}{items}"
        hint = f"; as for a node with no state, {IN_THE_DIALECT[2:]}" * stateless
        self._malformed(members, key, wanted, prefix, hint)
        return []

    def _malformed(
        self, members: dict[str, Any], key: str, wanted: str, prefix: str = "", hint: str = ""
    ) -> None:
        if key in members:
            self.report.add(31, f"must be {wanted}, {_wrong(members[key])}{hint}", prefix + key)
        else:
            self.report.add(31, f"is missing; it must be {wanted}{hint}", prefix + key)
        self._lose_tensor(key)

    def _lose_tensor(self, section: str) -> None:
        if section in ("inputs", "weights", "let", "update"):
            self.parsed.knows_tensors = False

    def _add_statement(self, entry: _Entry) -> None:
        section, where, text, outer_name, owner = entry
        if not isinstance(text, str):
            hint = IN_THE_DIALECT * (section == "let" and isinstance(text, dict))
            self.report.add(31, f"must be a string, not {shown(text)}{hint}", where)
            self._lose_tensor(section)
            return
        place = Location(where, text)
        name: Word | None
        indices: tuple[Word, ...] | None
        try:
            declares = section in ("inputs", "weights")
            name, indices, body = parse(
                text, "declaration" if declares else "assignment", self.dialect
            )
        except ParseError as error:
            self.report.point(31, error.reason, place, error.column)
            (name, indices), body = _salvage_target(text, self.dialect), None
            if name is None:
                self._lose_tensor(section)
        outer_name = outer_name if isinstance(outer_name, str) else ""
        statements = self.parsed.statements
        statements.append(
            ParsedAssignment(
                section, len(statements), place, outer_name, name, indices, body, owner
            )
        )


def _salvage_target(text: str, dialect: bool) -> tuple[Word | None, tuple[Word, ...] | None]:
    """What a text that does not parse still declares, so that its readers are not blamed too."""
    try:
        name, indices, _ = parse(text[: text.find("]") + 1], "declaration", dialect)
    except ParseError:
        found = IDENTIFIER.search(text.partition("=")[0])
        return (Word(found[0], found.start() + 1) if found else None), None
    return name, indices
