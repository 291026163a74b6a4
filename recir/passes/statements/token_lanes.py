"""Fills the vectors with tokens where a token's own work is too narrow for them.

That takes a statement whose tokens do not wait for each other: one that inputs feed, perhaps
through a history, or one in a feedback loop whose delay is longer than the block.
"""

from __future__ import annotations

from dataclasses import replace

from recir.ir import Expr, Read
from recir.passes.analysis import dependence
from recir.passes.buffers import Role
from recir.passes.program import (
    REDUCTIONS,
    Kind,
    Program,
    Statement,
    Temporaries,
    count,
    indices_of,
    own,
)
from recir.passes.statements.history import NARROW_ROW


def along_tokens(program: Program) -> Program:
    tokens = program.tokens
    groups = dependence.sequential_groups(program, program.statements)
    parallel = (group[0] for group in groups if not dependence.carriers(program, group))
    chosen = {statement for statement in parallel if _suits(program, statement)}
    temporaries = Temporaries(program.buffers)
    staged: dict[Read, Read] = {}
    statements: list[Statement] = []

    def beside(access: Read) -> Expr:
        return staged.get(access, access)

    def is_spread_out(access: Read) -> bool:
        """Whether it is in the caller's rows, where the tokens' elements lie apart."""
        row = program.buffers[program.buffers[access.tensor].storage]
        return row.role in (Role.INPUT, Role.OUTPUT) and row.numel > row.shape[0]

    for statement in program.statements:
        if statement not in chosen:
            statements.append(statement)
            continue
        spread_out = [a for a in statement.accesses if is_spread_out(a) and a not in staged]
        staged |= {a: temporaries.new(a.tensor, indices_of(a), minor=0) for a in spread_out}
        target, origin = statement.target, statement.origin
        statements += (Statement(staged[a], a, origin) for a in spread_out if a is not target)
        turned = replace(
            statement.map_reads(beside), target=staged.get(target, target), lane=tokens
        )
        statements.append(turned)
        statements += [Statement(target, turned.target, origin)] * (target in spread_out)
    touched = {access.tensor for statement in chosen for access in statement.accesses}
    buffers = [replace(program.buffers[n], minor=0) for n in touched if program.is_intermediate(n)]
    return program.changed(statements, [*buffers, *temporaries.made])


def _suits(program: Program, statement: Statement) -> bool:
    if statement.kind not in (Kind.ASSIGN, *REDUCTIONS) or count(own(statement.free)) > NARROW_ROW:
        return False
    return all(_can_run_along_tokens(program, access) for access in statement.accesses)


def _can_run_along_tokens(program: Program, access: Read) -> bool:
    buffer = program.buffers[access.tensor]
    if access.args:
        return False
    if buffer.role is Role.WEIGHT:
        return True
    if access.tensor in program.state_of:
        state = program.buffers[program.state_of[access.tensor]]
        ring = state.ring
        if ring is None or ring.axis is None or state.minor is None:
            return False
        return ring.places == 1 and state.minor - len(state.shape) == ring.axis
    if buffer.role is not Role.TEMP:
        return count(own(access.free)) <= NARROW_ROW
    users = (program.writers[access.tensor], *program.readers[access.tensor])
    plain = all(user.kind in (Kind.ASSIGN, Kind.CARRY, *REDUCTIONS) for user in users)
    return plain and buffer.numel <= NARROW_ROW * buffer.shape[0]
