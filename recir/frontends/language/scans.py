"""What a name means inside an inner recurrence, which `ir.Scan` describes."""

from __future__ import annotations

from recir import ir
from recir.frontends.language.parsed import ParsedAssignment, ParsedScan


def shared(source: ParsedAssignment, reader: ParsedAssignment) -> list[ParsedScan]:
    """The inner recurrences around both, whose indices a read leaves out."""
    return [a for a, b in zip(source.loops, reader.loops, strict=False) if a is b]


def read_name(name: str, source: ParsedAssignment, reader: ParsedAssignment) -> str:
    """Inside its recurrence, a state's name means the let that holds it before the step."""
    inside = source.section == "update" and source.owner in reader.loops
    return name + ir.HIDDEN if inside else name


def written_name(name: str) -> str:
    """The name in the node's text that a flattened let stands for."""
    return name.partition(ir.HIDDEN)[0]
