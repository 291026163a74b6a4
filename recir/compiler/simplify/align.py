"""Renames indices so that statements which walk the same tensor the same way use the same names.

Fusion goes by name, and `sum(j, S[h,j,e])` should fuse with an update of `S[h,d,e]`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from recir.compiler.program import Kind, Program, Statement, count, substitute
from recir.ir import Read, Subscript


def align(program: Program) -> Program:
    # A let takes the names that it is read by ...
    read_as: dict[str, Read] = {}
    statements = []
    for statement in reversed(program.statements):
        if statement.name in read_as and program.is_intermediate(statement.name):
            statement = _renamed(statement, [(statement.target, read_as[statement.name])])
        for read in statement.reads:
            read_as.setdefault(read.tensor, read)
        statements.append(statement)
    statements.reverse()

    # ... unless what it reads was written under others.
    written = {s.name: s.target for s in statements}
    written |= {state: written[after] for state, after in program.updates.items()}
    for position, statement in enumerate(statements):
        if statement.name in program.state_of:
            continue
        reads = sorted(statement.reads, key=lambda read: -count(read.free))
        pairs = [(read, written[read.tensor]) for read in reads if read.tensor in written]
        statements[position] = _renamed(statement, pairs)
        written[statement.name] = statements[position].target
    return program.changed(statements)


def _renamed(statement: Statement, pairs: Iterable[tuple[Read, Read]]) -> Statement:
    """Gives the indices in the first of each pair the names in the second, where those are free."""
    if statement.kind is Kind.SCATTER:
        return statement
    names = {scan.over: scan.over for scan in statement.scans}
    taken = set(statement.loops)
    for mine, theirs in pairs:
        for (old, shift, _), (new, their_shift, _) in zip(
            mine.subscripts, theirs.subscripts, strict=True
        ):
            if not old or not new or shift or their_shift or old.size != new.size or old in names:
                continue
            if old == new or new not in taken:
                names[old] = new
                taken.add(new)
    values = {old: Subscript(new) for old, new in names.items() if old != new}
    if not values:
        return statement
    target = substitute(statement.target, values)
    assert isinstance(target, Read)
    over = statement.over and names.get(statement.over, statement.over)
    return replace(statement, target=target, body=substitute(statement.body, values), over=over)
