"""Makes one index of two that only ever appear side by side, such as a head and its channels.

Row-major order is unchanged, and a short last index no longer means short vectors.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from recir.compiler.program import Program, dimension_of
from recir.ir import Index, IndexValue, Read, Reduction, Subscript, postorder


def merge_indices(program: Program) -> Program:
    while True:
        pairs = dict.fromkeys(pair for s in program.statements for pair in pairwise(s.free))
        exprs = list(postorder(*(e for s in program.statements for e in (s.target, s.body))))
        counted = {expr.index for expr in exprs if isinstance(expr, IndexValue | Reduction)}
        accesses = [expr for expr in exprs if isinstance(expr, Read)]
        counted.update(index for access in accesses if access.args for index in access.free)
        partners: dict[Index, set[Index]] = {}  # that each index is never seen without
        for index, free in ((index, access.free) for access in accesses for index in access.free):
            partners.setdefault(index, set(free)).intersection_update(free)
        for first, second in pairs:
            together = first in partners[second] and second in partners[first]
            if not together or counted & {first, second}:
                continue
            if places := _places(program, accesses, first, second):
                program = _merged(program, places, first, second)
                break
        else:
            return program


def _places(
    program: Program, accesses: list[Read], first: Index, second: Index
) -> dict[str, int] | None:
    """For each buffer that has the pair, its first dimension; None if any access disagrees."""
    places: dict[str, int | None] = {}
    for access in accesses:
        at = dimension_of(access, first)
        if access.free & {first, second}:
            if at is None or dimension_of(access, second) is None:
                return None
            whole = program.buffers[access.tensor].shape[at : at + 2] == (first.size, second.size)
            if not whole or access.subscripts[at : at + 2] != (Subscript(first), Subscript(second)):
                return None
        if places.setdefault(program.state_of.get(access.tensor, access.tensor), at) != at:
            return None
    found = {name: places.get(program.state_of.get(name, name)) for name in program.buffers}
    return {name: at for name, at in found.items() if at is not None}


def _merged(program: Program, places: dict[str, int], first: Index, second: Index) -> Program:
    both = Index(f"{first.name}*{second.name}", first.size * second.size)

    def flatter(access: Read) -> Read:
        at, old = places.get(access.tensor), access.subscripts
        return (
            access
            if at is None
            else Read(access.tensor, (*old[:at], Subscript(both), *old[at + 2 :]))
        )

    buffers = (
        replace(buffer, shape=(*buffer.shape[:at], both.size, *buffer.shape[at + 2 :]))
        for buffer, at in ((program.buffers[name], at) for name, at in places.items())
    )
    statements = (statement.map_accesses(flatter) for statement in program.statements)
    return program.changed(statements, buffers, [f"{both.name} is walked as one index"])
