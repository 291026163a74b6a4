"""Fills the vectors with tokens where a token's own work is too narrow for them.

That takes a statement whose tokens do not wait for each other: one that inputs feed, perhaps
through a history, or one in a feedback loop whose delay is longer than the block.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.analysis import dependence
from recir.compiler.buffers import Role
from recir.compiler.plan import Plan
from recir.compiler.program import (
    REDUCTIONS,
    Kind,
    Program,
    Statement,
    Temporaries,
    count,
    indices_of,
    own,
)
from recir.compiler.state.circular_buffers import NARROW_ROW
from recir.ir import Expr, Index, Read


def along_tokens(plan: Plan) -> Program:
    program, tokens = plan.program, plan.tokens
    groups = dependence.sequential_groups(program, program.statements)
    parallel = (group[0] for group in groups if not dependence.carried_axes(program, group))
    chosen = {s for s in parallel if _pays(plan, s) and _is_legal(program, s)}
    temporaries = Temporaries(program.buffers)
    staged: dict[Read, Read] = {}
    statements: list[Statement] = []

    def beside(access: Read) -> Expr:
        return staged.get(access, access)

    def is_spread_out(access: Read) -> bool:
        """Whether one token's element lies apart from the next one's, and has to stay there."""
        row = program.buffers[program.buffers[access.tensor].storage]
        is_callers = row.role in (Role.INPUT, Role.OUTPUT) and row.numel > row.shape[0]
        return is_callers or _across(program, access) is not None

    def only_hands_on(statement: Statement) -> bool:
        """Whether it copies what another loop left, to where vectors of tokens cannot store it."""
        is_copy = isinstance(statement.body, Read) and statement.kind is Kind.ASSIGN
        writer = program.writers.get(statement.reads[0].tensor) if is_copy else None
        return writer is not None and writer not in chosen and is_spread_out(statement.target)

    def gathered(access: Read, origin: str) -> Statement:
        across = _across(program, access)
        if across is None:
            return Statement(staged[access], access, origin)
        return Statement(staged[access], access, origin, Kind.TRANSPOSE, None, tokens, across)

    chosen -= {statement for statement in chosen if only_hands_on(statement)}
    for statement in program.statements:
        if statement not in chosen:
            statements.append(statement)
            continue
        spread_out = [a for a in statement.accesses if is_spread_out(a) and a not in staged]
        staged |= {a: temporaries.new(a.tensor, indices_of(a), minor=0) for a in spread_out}
        target, origin = statement.target, statement.origin
        statements += (gathered(a, origin) for a in spread_out if a is not target)
        turned = replace(
            statement.map_reads(beside), target=staged.get(target, target), lane=tokens
        )
        statements.append(turned)
        statements += [Statement(target, turned.target, origin)] * (target in spread_out)
    touched = {access.tensor for statement in chosen for access in statement.accesses}
    touched -= {access.tensor for access in staged}
    buffers = [replace(program.buffers[n], minor=0) for n in touched if program.is_intermediate(n)]
    return program.changed(statements, [*buffers, *temporaries.made])


def _is_legal(program: Program, statement: Statement) -> bool:
    is_plain = statement.kind in (Kind.ASSIGN, *REDUCTIONS)
    return is_plain and all(_can_run_along_tokens(program, a) for a in statement.accesses)


def _pays(plan: Plan, statement: Statement) -> bool:
    rows = (count(own(a.free)) for a in statement.accesses if _across(plan.program, a))
    is_narrow = count(own(statement.free)) <= NARROW_ROW
    return is_narrow and all(size <= plan.heuristics.widest_transposed_row for size in rows)


def _across(program: Program, access: Read) -> Index | None:
    """The index that a wide row runs along, if the whole row is read and can be transposed."""
    buffer = program.buffers[access.tensor]
    is_row = buffer.role is Role.INPUT or program.is_intermediate(access.tensor)
    if not is_row or buffer.minor is None or not program.is_plain(access):
        return None
    index = access.subscripts[buffer.minor].along
    return index if index and index.size > NARROW_ROW else None


def _can_run_along_tokens(program: Program, access: Read) -> bool:
    buffer = program.buffers[access.tensor]
    if access.args:
        return False
    if buffer.role is Role.WEIGHT or _across(program, access):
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
