"""Flattens inner recurrences into lets, as `ir.Scan` describes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from recir import ir
from recir.frontends.language.parsed import ParsedAssignment, ParsedNode, ParsedScan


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


def flat_lets(
    outline: ParsedNode,
    indices: Mapping[str, ir.Index],
    written: Callable[[ParsedAssignment], ir.Assignment],
) -> Iterator[ir.Assignment]:
    """Every let of a node without faults. `written` gives a statement as it stands."""
    scans = {loop: ir.Scan(indices[loop.over], loop.reverse, loop.where) for loop in outline.loops}

    def flat(statement: ParsedAssignment) -> ir.Assignment:
        plain, around = written(statement), tuple(scans[loop] for loop in statement.loops)
        name = _start_name(plain.target.name) if statement.section == "init" else plain.target.name
        target = ir.Tensor(name, (*(scan.over for scan in around), *plain.target.indices))
        return replace(plain, target=target, scans=around)

    inner = {each: flat(each) for each in outline.statements if each.owner}
    started = {let.target.name for each, let in inner.items() if each.section == "init"}
    unopened: dict[ParsedScan | None, list[ir.Assignment]] = {}
    for each, let in inner.items():
        if each.section == "update":
            unopened.setdefault(each.owner, []).append(let)
    for each in outline.statements:
        for loop in each.loops:
            for update in unopened.pop(loop, ()):
                yield _before(update, _start_name(update.target.name) in started)
        if each.owner:
            yield inner[each]
        elif each.section == "let":
            yield written(each)


def _start_name(state: str) -> str:
    return f"{state}{ir.HIDDEN}0"


def _before(update: ir.Assignment, has_start: bool) -> ir.Assignment:
    name, scan, axis = update.target.name, update.scans[-1], len(update.scans) - 1
    here = [ir.Subscript(index) for index in update.target.indices]
    outer, own = here[:axis], here[axis + 1 :]
    steps_done: ir.Expr = ir.IndexValue(scan.over)
    if scan.reverse:
        steps_done = ir.Op("sub", ir.Const.of(min(scan.over.size, 1 << 24) - 1), steps_done)
    previous = ir.Read(name, (*outer, ir.Subscript(scan.over, 1 if scan.reverse else -1), *own))
    start = ir.Read(_start_name(name), (*outer, *own)) if has_start else ir.Const(0)
    target = ir.Tensor(name + ir.HIDDEN, update.target.indices)
    return replace(update, target=target, body=ir.Op("where", steps_done, previous, start))
