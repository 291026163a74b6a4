"""The cost of a statement, given its lane index and the dimension that each buffer runs along."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from recir.compiler.analysis.reshapes import reshaped_lanes
from recir.compiler.buffers import Role
from recir.compiler.machine import NARROW, Machine, op_cost
from recir.compiler.program import Kind, Program, Statement, count, dimension_of, stride_of
from recir.ir import Expr, Index, Read, Subscript

Minors = Mapping[str, int | None]

_SIDE_BY_SIDE = 4  # registers that share a loop's control and broadcasts, and hide a sum's latency
_SETTLED = 4  # tokens, after which each takes as long as the last
_OVERLAP = 0.85  # a function's instructions to this power wait for each other


class Transpose(NamedTuple):
    """A transposed copy of `part`, which runs along `across`, to one that runs along `lane`."""

    part: Read
    lane: Index
    across: Index


def transpose_for(
    program: Program, statement: Statement, access: Read, minor: int | None
) -> Transpose | None:
    """The transpose that an access gets, unless it would copy much more than is read."""
    found = _legal_transpose(program, statement, access, minor)
    return found if found and count(found.part.free) <= NARROW * count(access.free) else None


def _legal_transpose(
    program: Program, statement: Statement, access: Read, minor: int | None
) -> Transpose | None:
    """The copy that would put the lanes of `access` side by side, if there can be one."""
    found = stride_of(access, statement.lane)
    if found is None or minor is None or found[0] == minor or access.args:
        return None
    if statement.kind in (Kind.TOTAL, Kind.SCATTER) or access is statement.carried:
        return None
    buffer = program.buffers[access.tensor]
    if buffer.view is not None or access.subscripts[minor].is_constant:
        return None
    at: list[Subscript] = []
    for dimension, (subscript, size) in enumerate(
        zip(access.subscripts, buffer.shape, strict=True)
    ):
        index = subscript.along
        if subscript.is_constant and not 0 <= subscript.offset < size:
            return None
        whole = index and index.size == size and not subscript.offset
        # Inside an inner recurrence, only this step's part exists.
        is_step = subscript not in at and any(scan.over == index for scan in statement.scans)
        is_alone = dimension_of(access, index) is not None
        keeps = subscript.is_constant or (whole and (is_step or is_alone))
        if not keeps and size == 1:
            return None
        at.append(subscript if keeps else Subscript(Index(f"#{dimension}", size)))
    part = Read(access.tensor, tuple(at))
    lane, across = at[found[0]].along, at[minor].along
    assert lane is not None and across is not None
    return Transpose(part, lane, across)


def laid_out(statement: Statement) -> list[Read]:
    """The accesses whose speed depends on a layout; partial sums have theirs fixed."""
    reads = [] if statement.kind is Kind.TOTAL else statement.reads
    return reads if statement.kind is Kind.FOLD else [statement.target, *reads]


def arithmetic_cost(statement: Statement, machine: Machine) -> float:
    """The cost of a statement without its accesses."""
    lane = statement.lane
    size = lane.size if lane else 1
    registers = machine.registers(size)
    together = registers * _jammable(statement)
    each = statement.cost + _overhead(statement) / min(together, _SIDE_BY_SIDE)
    return statement.points // size * registers * each


def access_cost(
    program: Program, statement: Statement, access: Read, minor: int | None, machine: Machine
) -> float:
    lane = statement.lane
    if lane is None or lane not in access.free:
        return 0
    vectors = count(access.free) // lane.size
    loads = vectors * machine.registers(lane.size)
    # What is not made once is made again for each value of the other indices, a few at a time.
    again = max(vectors, statement.points // lane.size // _SIDE_BY_SIDE)
    if reshaped := reshaped_lanes(program, statement, access, minor):
        return loads + again * machine.gather_cost(lane.size, reshaped[1])
    dimension, stride = stride_of(access, lane) or (None, None)
    copy = transpose_for(program, statement, access, minor)
    if dimension is None or stride is None or (dimension != minor and copy is None):
        buffer, apart = program.buffers[access.tensor], None
        if buffer.role is Role.INPUT and dimension is not None and stride is not None:
            apart = stride * math.prod(buffer.shape[dimension + 1 :])
        return loads + again * machine.gather_cost(lane.size, apart)
    cost: float = loads
    if copy is not None:
        tiles = count(copy.part.free) // (copy.lane.size * copy.across.size)
        cost += tiles * machine.transpose_cost(copy.lane.size, copy.across.size)
    subscript = access.subscripts[dimension]
    if stride != 1:
        cost += again * machine.gather_cost(lane.size, stride)
    elif subscript.terms or subscript.offset % machine.vector_width:
        # A shifted vector straddles lines and needs masks at the ends. It cannot come from the
        # registers of the statement that made it either, so that their loops stay apart.
        made_here = program.buffers[access.tensor].role in (Role.TEMP, Role.STATE)
        cost += loads * (1 + made_here) + 2 * vectors
    return cost


def program_cost(program: Program, machine: Machine) -> float:
    """The cost of a token, for a program whose lanes are chosen."""
    return sum(
        arithmetic_cost(s, machine)
        + sum(
            access_cost(program, s, access, program.buffers[access.tensor].minor, machine)
            for access in laid_out(s)
        )
        for s in program.statements
    )


def cost_along_streams(program: Program, streams: int, machine: Machine) -> tuple[float, float]:
    """The cost of a token and of a call's transposes of the state, if each lane held a stream."""

    def transposing(*roles: Role) -> float:
        buffers = (buffer for buffer in program.buffers.values() if buffer.role in roles)
        return sum(machine.transpose_cost(streams, buffer.numel) for buffer in buffers)

    registers = machine.registers(streams)
    computed: float = sum(
        s.points * (registers * (s.cost + len(s.reads) / 2) + _overhead(s) / _SIDE_BY_SIDE)
        for s in program.statements
    )
    held = sum(b.numel for b in program.buffers.values() if b.role is not Role.WEIGHT)
    computed *= (3 + machine.load_cost(held * streams)) / 4
    return computed + transposing(Role.INPUT, Role.OUTPUT), 2 * transposing(Role.STATE)


def waiting_cost(program: Program, machine: Machine) -> float:
    """The latency of the slowest feedback. Any other chain overlaps with later tokens."""
    ready: dict[str, float] = dict.fromkeys(program.updates, 0)
    latest = []
    for _ in range(2 * _SETTLED):
        ready = _after_a_token(program, ready)
        latest.append(max(ready.values(), default=0))
    each = (latest[-1] - latest[_SETTLED - 1]) / _SETTLED
    return each * machine.latency * machine.operations


def _after_a_token(program: Program, states: dict[str, float]) -> dict[str, float]:
    """When each state is ready, given when it was before the token."""
    ready = dict(states)
    for statement in program.statements:
        done: dict[Expr, float] = {}
        for expr in statement.exprs:
            if isinstance(expr, Read) and expr.tensor in ready:
                done[expr] = ready[expr.tensor]
            elif late := [done[arg] for arg in expr.args if arg in done]:
                done[expr] = max(late) + op_cost(expr) ** _OVERLAP
        if statement.body in done:
            terms = statement.over.size if statement.over else 0
            ready[statement.name] = done[statement.body] + terms
    return {state: ready.get(after, 0) for state, after in program.updates.items()}


def _overhead(statement: Statement) -> float:
    return 2 + 4 * (statement.over is not None) + len(statement.reads) / 2


def _jammable(statement: Statement) -> int:
    """How many sums can share each vector that they load."""
    lane, over = statement.lane, statement.over
    vectors = [read.free for read in statement.reads if {lane, over} <= read.free]
    if over is None or not vectors:
        return 1
    serial = [scan.over for scan in statement.scans]
    others = (i for i in statement.free if i not in serial and all(i not in f for f in vectors))
    return max((index.size for index in others), default=1)
