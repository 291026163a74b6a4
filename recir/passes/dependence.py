"""What orders two statements, and whether they may share a loop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from recir.ir import Index, Read, Subscript
from recir.passes import graph
from recir.passes.program import Program, Statement, dimension_of

# A write, and a read of the same memory.
Conflict = tuple[Read, Read]


def conflicts(
    program: Program, statements: Sequence[Statement]
) -> dict[tuple[int, int], list[Conflict]]:
    """By the positions of the earlier and the later statement."""
    writers = {program.buffers[s.name].storage: at for at, s in enumerate(statements)}
    found: dict[tuple[int, int], list[Conflict]] = {}
    for at, statement in enumerate(statements):
        for read in statement.reads:
            writer = writers.get(program.buffers[read.tensor].storage, at)
            if writer != at:
                pair = (min(at, writer), max(at, writer))
                found.setdefault(pair, []).append((statements[writer].target, read))
    return found


def needs_of(pairs: Iterable[tuple[int, int]], size: int) -> list[int]:
    needs = [0] * size
    for earlier, later in pairs:
        needs[later] |= 1 << earlier
    return needs


def is_pointwise(conflict: Conflict, index: Index) -> bool:
    """Whether each value of `index` reads only what the same value writes."""
    write, read = conflict
    dimension = dimension_of(write, index)
    return (
        dimension is not None
        and dimension == dimension_of(read, index)
        and read.subscripts[dimension] == Subscript(index)
    )


def sequential_groups(program: Program) -> list[list[Statement]]:
    """The statements in groups, each after those that it needs.

    Statements that touch the same state must take their tokens in step, and so must whatever runs
    between them. Every other statement is a group of its own, free to take many tokens at once.
    """
    statements = program.statements
    needs = needs_of(conflicts(program, statements), len(statements))
    touching: dict[str, int] = {}
    for at, statement in enumerate(statements):
        for access in (statement.target, *statement.reads):
            if state := program.state_of.get(access.tensor):
                touching[state] = touching.get(state, 0) | 1 << at
    tied = list(needs)
    for bits in touching.values():
        for at in graph.members(bits):
            tied[at] |= bits
    tied_back = graph.reversed_edges(tied)
    groups, placed = [], 0
    for bits in touching.values():
        if not bits & placed:
            groups.append(graph.reachable(bits, tied) & graph.reachable(bits, tied_back))
            placed |= groups[-1]
    groups += (1 << at for at in range(len(statements)) if not placed >> at & 1)
    groups.sort(key=lambda bits: bits & -bits)
    order = graph.ordered(graph.contracted(needs, groups))
    return [[statements[at] for at in graph.members(groups[g])] for g in order]
