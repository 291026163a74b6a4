"""Recomputes a large, cheap let wherever it is read, since that beats storing and loading it."""

from __future__ import annotations

from recir.compiler.heuristics import Heuristics
from recir.compiler.program import Kind, Program, Statement, count, expanded
from recir.ir import Expr, Read


def inline(program: Program, heuristics: Heuristics) -> Program:
    after = {state: program.dependents([new]) for state, new in program.updates.items()}
    inlined: dict[str, Statement] = {}

    def expand(read: Read) -> Expr:
        if read.tensor not in inlined:
            return read
        body = expanded(inlined[read.tensor], read)
        assert body is not None
        return body

    kept = []
    for original in program.statements:
        statement = original.map_reads(expand)
        readers = program.readers[statement.name]
        # A reader that needs a state both before and after the token rules out an update in place.
        late = (
            r.name in after.get(read.tensor, ()) and r.name != program.updates[read.tensor]
            for read in statement.reads
            for r in readers
        )
        if (
            _is_legal(program, statement)
            and _pays(program, statement, heuristics)
            and not any(late)
        ):
            inlined[statement.name] = statement
        else:
            kept.append(statement)
    notes = (f"{name} is inlined: recomputing it is cheaper than storing it" for name in inlined)
    return program.changed(kept, notes=notes)


def _is_looked_up(let: Statement, readers: list[Statement]) -> bool:
    values = (value for reader in readers for read in reader.reads for value in read.args)
    return any(isinstance(value, Read) and value.tensor == let.name for value in values)


def _uses(program: Program, let: Statement) -> list[tuple[Statement, Read]]:
    readers = program.readers[let.name]
    return [
        (reader, read) for reader in readers for read in reader.reads if read.tensor == let.name
    ]


def _is_legal(program: Program, let: Statement) -> bool:
    if let.kind is not Kind.ASSIGN or not program.is_intermediate(let.name):
        return False
    uses = _uses(program, let)
    if any(r.kind is Kind.SCATTER or not program.in_range(read) for r, read in uses):
        return False
    if isinstance(let.body, Read):
        return program.is_plain(let.body) and let.body.free == set(let.free)
    is_computed = any(s.terms for _, read in uses for s in read.subscripts)
    return not is_computed and not _is_looked_up(let, program.readers[let.name])


def _pays(program: Program, let: Statement, heuristics: Heuristics) -> bool:
    full_size = [read for read in let.reads if count(read.free) == let.points]
    return isinstance(let.body, Read) or (
        let.points >= heuristics.inline_size
        and len(let.free) > 1
        and let.cost <= heuristics.inline_cost
        and len(full_size) <= 1
        and all(program.is_plain(read) for read in full_size)
        and all(r.points == count(read.free) == let.points for r, read in _uses(program, let))
    )
