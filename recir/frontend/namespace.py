"""The names of a node: what declares each (rule 31), and who may use it where (rule 32)."""

from __future__ import annotations

from collections.abc import Iterator

from recir import ir
from recir.frontend.outline import IDENTIFIER, Outline, Statement
from recir.frontend.report import Place, Report, listed, shown
from recir.frontend.syntax import Word

FUNCTIONS = {
    **dict.fromkeys(["exp", "log", "sqrt", "tanh", "erf", "abs", "sigmoid", "relu"], 1),
    "max": 2,
    "min": 2,
    "where": 3,
}
ROW_FUNCTIONS = ("rowsum", "rowmean", "rowmax")
RESERVED = frozenset([*FUNCTIONS, *ROW_FUNCTIONS, "pi", "sum", "per_layer"])
_KINDS = {
    "inputs": "an input",
    "weights": "a weight",
    "let": "a let",
    "update": "a state tensor",
    "readout": "the readout",
}


class Namespace:
    def __init__(self, outline: Outline, report: Report) -> None:
        self.outline = outline
        self.report = report
        self.tensors: dict[str, Statement] = {}
        self.ambiguous: set[str] = set()  # refused under rule 31; their uses are not judged
        for name in outline.sizes:
            if name in RESERVED:
                report.add(31, f"{shown(name)} is a reserved name", "index")
                self.ambiguous.add(name)
            elif not IDENTIFIER.fullmatch(name):
                report.add(31, f"the name {shown(name)} is not an ASCII identifier", "index")
        for statement in outline.statements:
            if statement.name and statement.section != "init":
                self._declare(statement, statement.name)
        self.by_outer_name = {source.outer_name: name for name, source in self.tensors.items()}

    def index(self, word: Word, place: Place) -> ir.Index:
        """The declared index. After a fault, a stand-in that lets checking go on."""
        sizes = self.outline.sizes
        if sizes and word.text not in sizes:
            if word.text in self.tensors:
                text = f"{shown(word.text)} is {self.kind(word.text)}, not an index"
            else:
                hint = self.report.suggest(32, word.text, sizes) or f"; there are {listed(sizes)}"
                text = f"the index {shown(word.text)} is not declared{hint}"
            self.report.point(32, text, place, word.column)
        return ir.Index(word.text, sizes.get(word.text) or 1)

    def kind(self, name: str) -> str:
        return _KINDS[self.tensors[name].section]

    def why_unreadable(self, name: str, reader: Statement) -> str | None:
        """Why `reader` may not read the tensor `name`; None if it may, or if a fault hides that."""
        if name in self.ambiguous:
            return None
        if name not in self.tensors:
            return self._why_undeclared(name, reader)
        source = self.tensors[name]
        if _may_read(reader, source):
            return None
        if reader.section == "init":
            return f"init may read only weights, and {shown(name)} is {self.kind(name)}"
        if source.section == "readout":
            return f"{shown(name)} is the readout, which no body may read"
        if source is reader:
            return f"the let {shown(name)} may not read itself"
        return f"{shown(name)} comes later, in {source.place.where}; a let reads only earlier lets"

    def _why_undeclared(self, name: str, reader: Statement) -> str | None:
        if name in self.outline.sizes:
            return f"{shown(name)} is an index, not a tensor"
        if not self.outline.knows_tensors:
            return None
        if local := self.by_outer_name.get(name):
            return f"{shown(name)} is a name outside the node; did you mean {shown(local)}?"
        hint = self.report.suggest(32, name, self._readable(reader))
        if not hint and (readable := listed(self._readable(reader))):
            hint = f"; this body may read {readable}"
        return f"nothing declares {shown(name)}{hint}"

    def _readable(self, reader: Statement) -> Iterator[str]:
        return (name for name, source in self.tensors.items() if _may_read(reader, source))

    def _declare(self, statement: Statement, word: Word) -> None:
        name = word.text
        if name in RESERVED:
            fault = "is a reserved name"
        elif name in self.outline.sizes:
            fault = "is already the name of an index"
        elif name in self.tensors:
            fault = f"is already {self.kind(name)}, in {self.tensors[name].place.where}"
        else:
            self.tensors[name] = statement
            return
        self.ambiguous.add(name)
        self.report.point(31, f"{shown(name)} {fault}", statement.place, word.column)


def _may_read(reader: Statement, source: Statement) -> bool:
    if reader.section == "init":
        return source.section == "weights"
    if reader.section == source.section == "let":
        return source.position < reader.position
    return source.section != "readout"
