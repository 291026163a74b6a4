"""Gives a convolution a copy of its operand with a border of zeros, so that it tests no bound."""

from __future__ import annotations

import math

from recir.compiler.buffers import Role
from recir.compiler.heuristics import Heuristics
from recir.compiler.program import REDUCTIONS, Program, Statement, Temporaries, indices_in
from recir.ir import Expr, Index, Read, Subscript


def pad(program: Program, heuristics: Heuristics) -> Program:
    temporaries = Temporaries(program.buffers)
    statements: list[Statement] = []
    for statement in program.statements:
        moved: dict[Read, Expr] = {}
        for reads in _overrunning(program, statement):
            if (source := _bordered(statement, reads, heuristics)) is not None:
                along = [s.along for s in source.subscripts if s.along]
                copy = temporaries.new(source.tensor, along)
                statements.append(Statement(copy, source, statement.origin))
                moved |= {read: _in_copy(read, source, copy.tensor) for read in reads}
        statements.append(statement.map_reads(lambda read, to=moved: to.get(read, read)))  # type: ignore[misc]
    return program.changed(statements, temporaries.made)


def _overrunning(program: Program, statement: Statement) -> list[list[Read]]:
    """The reads of each tensor that a reduction may read out of range."""
    found: dict[str, list[Read]] = {}
    for read in statement.reads if statement.kind in REDUCTIONS else ():
        found.setdefault(read.tensor, []).append(read)
    return [
        reads
        for name, reads in found.items()
        if program.buffers[name].role is not Role.WEIGHT
        and not all(map(program.in_range, reads))
        and not any(read.args for read in reads)
    ]


def _bordered(statement: Statement, reads: list[Read], heuristics: Heuristics) -> Read | None:
    """All that the reads reach, by distinct indices; None if a copy would not pay."""
    steps = {scan.over for scan in statement.scans}
    at: list[Subscript] = []
    for dimension, used in enumerate(zip(*(read.subscripts for read in reads), strict=True)):
        is_kept = len({*used}) == 1 and (used[0].is_constant or used[0].along)
        if is_kept and all(used[0].along is None or s.along != used[0].along for s in at):
            at.append(used[0])
        elif any(steps.intersection(indices_in(subscript)) for subscript in used):
            return None  # the copy would need other steps of an inner recurrence
        else:
            first, last = min(s.first for s in used), max(s.last for s in used)
            at.append(Subscript(Index(f"#{dimension}", last - first + 1), first))
    size = math.prod(s.along.size for s in at if s.along)
    pays = 1 < size <= statement.points * len(reads) // heuristics.pad_reuse
    return Read(reads[0].tensor, tuple(at)) if pays else None


def _in_copy(read: Read, source: Read, name: str) -> Read:
    pairs = zip(read.subscripts, source.subscripts, strict=True)
    return Read(name, tuple(mine.plus(-whole.offset) for mine, whole in pairs if whole.along))
