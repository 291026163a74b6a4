"""Moves the work that depends on weights alone into a program that `bind` runs once."""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import Role
from recir.compiler.heuristics import Heuristics
from recir.compiler.program import Kind, Program, Statement
from recir.compiler.simplify.dead import drop_dead
from recir.ir.text import spell


def hoist(program: Program, heuristics: Heuristics) -> tuple[Program, Program]:
    """The work for `bind`, and the rest, to which the results are weights."""
    buffers = program.buffers
    given = (name for name, buffer in buffers.items() if buffer.role is Role.INPUT)
    tied = (s.name for s in program.statements if s.kind in (Kind.CARRY, Kind.SCATTER))
    varying = program.dependents([*given, *program.state_of, *(buffers[n].storage for n in tied)])
    weights = [buffer.numel for buffer in buffers.values() if buffer.role is Role.WEIGHT]
    largest = max([heuristics.hoist_size, *weights])
    hoisted: set[str] = set()
    results = []
    for statement in reversed(program.statements):
        name = statement.name
        if name in varying or not program.is_intermediate(name):
            continue
        if all(reader.name in hoisted for reader in program.readers[name]):
            hoisted.add(name)
        # An outer product of weights is quicker to compute than to load.
        elif buffers[name].numel <= max(largest, _elements_read(program, statement)):
            hoisted.add(name)
            results.append(statement)

    def with_results(role: Role) -> Program:
        return program.changed(
            program.statements, (replace(buffers[s.name], role=role) for s in results)
        )

    ahead = with_results(Role.OUTPUT)
    kept = {n: b for n, b in ahead.buffers.items() if b.role is Role.WEIGHT or n not in varying}
    for name, buffer in kept.items():
        if buffer.role is Role.OUTPUT and name not in hoisted:
            kept[name] = replace(buffer, role=Role.TEMP, home=None)
    prepare = drop_dead(Program(kept, tuple(s for s in ahead.statements if s.name in kept)))
    rest = with_results(Role.WEIGHT).changed(
        (statement for statement in program.statements if statement.name not in hoisted),
        notes=(f"{s.name} = {spell(s.body)} is computed once, in bind" for s in reversed(results)),
    )
    return replace(prepare, notes=()), drop_dead(rest)


def _elements_read(program: Program, statement: Statement) -> int:
    return sum(program.buffers[name].numel for name in {read.tensor for read in statement.reads})
