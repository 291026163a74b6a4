"""Walks large tensors backwards on every other token.

A cache that is a little too small keeps nothing of a tensor that is always walked the same way.
Turning round starts with what was touched last. Only loops with independent iterations turn.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.analysis.footprint import resident
from recir.compiler.machine import Machine
from recir.compiler.plan import Loop, Nests, taken_by
from recir.compiler.program import Program, Statement, Tokens

_PIECE = 2048  # elements that an iteration must walk forwards, for the prefetcher's sake


def alternate(program: Program, nests: Nests, machine: Machine) -> Nests:
    """In a kernel for a sequence, only loops inside the one over tokens can turn."""
    if sum(resident(program, program.statements, {}).values()) <= machine.first_level:
        return nests

    def visit(item: Loop | Statement, path: tuple[Loop, ...], per_token: bool) -> Loop | Statement:
        if isinstance(item, Statement):
            return item
        path, inside = (*path, item), per_token or isinstance(item.along, Tokens)
        body = tuple(visit(inner, path, inside) for inner in item.body)
        plain = not (item.is_dynamic or item.merged or item.unrolled or item.strip)
        walked = resident(program, item.statements, taken_by(path))
        moving = sum(size for access, size in walked.items() if item.along in access.free)
        turns = per_token and item.is_independent and plain and moving >= _PIECE
        return replace(item, body=body, alternates=turns)

    return tuple(visit(item, (), program.tokens is None) for item in nests)
