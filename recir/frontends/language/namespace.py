"""The names of a node: what declares each (rule 31), and who may use it where (rule 32)."""

from __future__ import annotations

from collections.abc import Iterator

from recir import ir
from recir.frontends.language.automaton import Word
from recir.frontends.language.parsed import ParsedAssignment, ParsedNode
from recir.frontends.language.report import Location, Report, listed, shown
from recir.frontends.language.structure import IDENTIFIER
from recir.frontends.language.vocabulary import VOCABULARIES

_KINDS = {
    "inputs": "an input",
    "weights": "a weight",
    "let": "a let",
    "update": "a state tensor",
    "readout": "the readout",
}


class Namespace:
    def __init__(self, parsed: ParsedNode, report: Report) -> None:
        self.parsed = parsed
        self.report = report
        self.words = VOCABULARIES[parsed.dialect]
        self.reserved = self.words.reserved
        self.indices = {name: ir.Index(name, size or 1) for name, size in parsed.sizes.items()}
        self.tensors: dict[str, ParsedAssignment] = {}
        self.measured: set[str] = set()  # the indices that `size` names
        self.ambiguous: set[str] = set()  # refused under rule 31; their uses are not checked
        for name in parsed.sizes:
            if name in self.reserved:
                report.add(31, f"{shown(name)} is a reserved name", "index")
                self.ambiguous.add(name)
            elif not IDENTIFIER.fullmatch(name):
                report.add(31, f"the name {shown(name)} is not an ASCII identifier", "index")
        for statement in parsed.statements:
            if statement.name and statement.section != "init":
                self._declare(statement, statement.name)
        computed = (
            name for name, each in self.tensors.items() if each.section in ("let", "update")
        )
        self.integers = {*computed} & {*parsed.integers}
        self.by_outer_name = {source.outer_name: name for name, source in self.tensors.items()}

    def index(self, word: Word, place: Location) -> ir.Index:
        """The declared index. After a fault, a stand-in that lets checking go on."""
        if word.text in self.indices:
            return self.indices[word.text]
        if reason := self.why_no_index(word.text):
            self.report.point(32, reason, place, word.column)
        return self.bound(word.text)

    def bound(self, name: str) -> ir.Index:
        """An index in scope. If it is undeclared, that is reported once, where it is bound."""
        return self.indices.get(name) or ir.Index(name, 1)

    def why_no_index(self, name: str) -> str | None:
        if name in self.indices or not self.parsed.knows_indices:
            return None
        if name in self.tensors:
            return f"{shown(name)} is {self.kind(name)}, not an index"
        known = self.indices
        hint = self.report.suggest(32, name, known) or f"; there are {listed(known) or 'none'}"
        return f"the index {shown(name)} is not declared{hint}"

    def kind(self, name: str) -> str:
        return _KINDS[self.tensors[name].section]

    def why_unreadable(self, name: str, reader: ParsedAssignment) -> str | None:
        """Why `reader` may not read the tensor `name`; None if it may, or if a fault hides that."""
        if name in self.ambiguous:
            return None
        if name not in self.tensors:
            return self._why_undeclared(name, reader)
        source = self.tensors[name]
        if _may_read(reader, source):
            return None
        if reader.section == "init" and not reader.owner:
            return f"init may read only weights, and {shown(name)} is {self.kind(name)}"
        if source.section == "readout":
            return f"{shown(name)} is the readout, which no body may read"
        if source is reader:
            return f"the let {shown(name)} may not read itself"
        return f"{shown(name)} comes later, in {source.place.where}; a let reads only earlier lets"

    def _why_undeclared(self, name: str, reader: ParsedAssignment) -> str | None:
        if name in self.parsed.sizes:
            return f"{shown(name)} is an index, not a tensor"
        if not self.parsed.knows_tensors or self.report.is_full(32):
            return None
        if local := self.by_outer_name.get(name):
            return f"{shown(name)} is a name outside the node; did you mean {shown(local)}?"
        hint = self.report.suggest(32, name, self._readable(reader))
        if not hint and (readable := listed(self._readable(reader))):
            hint = f"; this body may read {readable}"
        return f"nothing declares {shown(name)}{hint}"

    def _readable(self, reader: ParsedAssignment) -> Iterator[str]:
        return (name for name, source in self.tensors.items() if _may_read(reader, source))

    def _declare(self, statement: ParsedAssignment, word: Word) -> None:
        name = word.text
        if name in self.reserved:
            fault = "is a reserved name"
        elif name in self.parsed.sizes:
            fault = "is already the name of an index"
        elif name in self.tensors:
            fault = f"is already {self.kind(name)}, in {self.tensors[name].place.where}"
        else:
            self.tensors[name] = statement
            return
        self.ambiguous.add(name)
        self.report.point(31, f"{shown(name)} {fault}", statement.place, word.column)


def _may_read(reader: ParsedAssignment, source: ParsedAssignment) -> bool:
    if reader.section == "init" and not reader.owner:
        return source.section == "weights"
    if source.section == "update" and (not source.owner or source.owner in reader.loops):
        return True
    return source.section != "readout" and source.position < reader.position
