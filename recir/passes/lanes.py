"""Chooses the index that fills each statement's vectors, and the dimension each buffer runs along.

A sum may not be reordered, so a lane index is always a free one. The two choices depend on each
other; they are improved in turn from several starting points, and the cheapest outcome is kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from recir.ir import Index, Read
from recir.passes.program import Kind, Program, Role, Statement, count, dimension_of

# The costs assume one width on every CPU, so that the order of a gradient's sums is the same too.
_LANES = 16
_REGISTERS = 4
_TILE = 160  # the cost of transposing _LANES vectors
_STARTS = 6
NARROW = 4  # a side up to this long is transposed by shuffles alone

Lanes = list[Index | None]
Minors = dict[str, int | None]


def choose_lanes(
    program: Program, fixed: Mapping[str, int | None], preferred: str | None
) -> Program:
    """`fixed` has the minor dimension of each buffer whose layout is not ours to choose."""
    search = _Search(program, fixed, preferred)
    lanes, minors = search.best()
    buffers = {
        name: replace(buffer, minor=minors.get(search.owner(name)))
        for name, buffer in program.buffers.items()
    }

    def packed(lane: Index | None, read: Read) -> Read:
        """A weight is packed once for each dimension that vectors read it along."""
        weight, minor = program.buffers[read.tensor], dimension_of(read, lane)
        if not search.is_packed(read.tensor):
            return read
        name = weight.name if minor is None else f"{weight.name}@{minor}"
        buffers[name] = replace(weight, name=name, source=weight.name, minor=minor)
        return Read(name, read.subscripts)

    statements = [
        replace(statement.map_reads(partial(packed, lane)), lane=lane)
        for statement, lane in zip(program.statements, lanes, strict=True)
    ]
    return program.changed(statements, buffers.values())


def cycles(program: Program) -> float:
    """The model's cost of a program whose lanes are chosen."""
    minors = {name: buffer.minor for name, buffer in program.buffers.items()}
    return _Search(program, minors, None).total([s.lane for s in program.statements], minors)


def cycles_along_streams(program: Program) -> float:
    """The same for one stream, if each lane held a stream and all rows were transposed to suit."""
    moved = sum(
        buffer.numel * (2 if buffer.role is Role.STATE else 1)
        for buffer in program.buffers.values()
        if buffer.role in (Role.INPUT, Role.OUTPUT, Role.STATE)
    )
    computed = sum(s.points * (s.cost + 3 + 2 * len(s.reads)) for s in program.statements)
    return (computed + moved * _TILE / _LANES) / _LANES


def crossing(program: Program, access: Read, lane: Index | None, minor: int | None) -> Index | None:
    """The index that `access` runs along in memory, if a transpose can make that `lane`."""
    if minor is None or lane not in access.free or not program.is_plain(access):
        return None
    across = access.subscripts[minor].along
    return None if across == lane else across


class _Search:
    def __init__(self, program: Program, fixed: Mapping[str, int | None], preferred: str | None):
        self._program, self._preferred = program, preferred
        self._fixed = {name: minor for name, minor in fixed.items() if name in program.buffers}
        self._accesses: dict[str, list[tuple[int, Read]]] = {}
        for position, statement in enumerate(program.statements):
            if statement.kind is Kind.FOLD:
                self._fixed[statement.name] = len(statement.target.subscripts) - 1
            for access in self._laid_out(statement):
                self._accesses.setdefault(self.owner(access.tensor), []).append((position, access))

    def owner(self, name: str) -> str:
        return self._program.state_of.get(name, name)

    def is_packed(self, name: str) -> bool:
        return self._program.buffers[name].role is Role.WEIGHT and name not in self._fixed

    def best(self) -> tuple[Lanes, Minors]:
        statements, starts = self._program.statements, self._starts()
        alone = [self._best_lane(s, self._options(s), self._fixed) for s in statements]
        found = [self._improved(alone, start) for start in starts]
        # States with different needs each get their way if one start is laid over another.
        leader, _ = min(found, key=lambda pair: self.total(*pair))
        found += (self._improved(leader, start) for start in starts)
        return min(found, key=lambda pair: self.total(*pair))

    def _starts(self) -> Lanes:
        work: Counter[Index] = Counter()
        for statement in sorted(self._program.statements, key=lambda s: -s.work):
            for index in reversed(statement.free):
                work[index] += statement.work
        return [index for index, _ in work.most_common(_STARTS)] or [None]

    def _improved(self, others: Lanes, start: Index | None) -> tuple[Lanes, Minors]:
        """From `start` for the statements that can have it, and `others` for the rest."""
        statements = self._program.statements
        pairs = zip(statements, others, strict=True)
        lanes = [start if start in self._options(s) else other for s, other in pairs]
        for _ in range(2):
            minors = self._best_minors(lanes)
            lanes = [self._best_lane(s, self._options(s), minors) for s in statements]
        return lanes, self._best_minors(lanes)

    def total(self, lanes: Lanes, minors: Minors) -> float:
        pairs = zip(self._program.statements, lanes, strict=True)
        return sum(self._statement_cost(statement, lane, minors) for statement, lane in pairs)

    def _options(self, statement: Statement) -> Lanes:
        if statement.kind is Kind.FOLD:
            return [statement.over]
        preferred: Lanes = [i for i in statement.free if self._preferred in i.name.split("*")]
        return preferred or [*reversed(statement.free), None]

    def _best_lane(self, statement: Statement, options: Lanes, minors: Minors) -> Index | None:
        return min(options, key=lambda lane: self._statement_cost(statement, lane, minors))

    def _best_minors(self, lanes: Lanes) -> Minors:
        minors = dict(self._fixed)
        for name, accesses in self._accesses.items():
            if name not in minors and not self.is_packed(name):
                shape = self._program.buffers[name].shape
                costs = {
                    d: sum(self._turning_cost(access, lanes[at], d) for at, access in accesses)
                    for d in reversed(range(len(shape)))
                    if shape[d] > 1
                }
                minors[name] = min(costs, key=costs.__getitem__, default=None)
        return minors

    def _laid_out(self, statement: Statement) -> list[Read]:
        """The accesses whose speed depends on a layout; partial sums have theirs fixed."""
        reads = [] if statement.kind is Kind.TOTAL else statement.reads
        return reads if statement.kind is Kind.FOLD else [statement.target, *reads]

    def _statement_cost(self, statement: Statement, lane: Index | None, minors: Minors) -> float:
        size = lane.size if lane else 1
        registers = -(-size // _LANES)
        # Loop control, broadcasts and a sum's latency are shared by the registers of a vector.
        shared = 2 + 4 * (statement.over is not None) + len(statement.reads) / 2
        each = statement.cost + shared / min(registers, _REGISTERS)
        cost = statement.points // size * registers * each
        for access in self._laid_out(statement):
            if lane in access.free:
                loads = count(access.free) // size * registers
                minor = minors.get(self.owner(access.tensor), dimension_of(access, lane))
                cost += loads + self._turning_cost(access, lane, minor)
        return cost

    def _turning_cost(self, access: Read, lane: Index | None, minor: int | None) -> float:
        """What it adds that the lanes' elements are not neighbours."""
        if lane is None or lane not in access.free:
            return 0
        if minor is not None and dimension_of(access, lane) == minor:
            return 0
        elements = count(access.free)
        one_by_one = elements * (4 + 40 / lane.size)
        across = crossing(self._program, access, lane, minor)
        if across is None:
            return one_by_one
        tiles = -(-lane.size // _LANES) * -(-across.size // _LANES)
        each = _TILE if across.size > NARROW else _TILE * across.size // _LANES
        return elements // (lane.size * across.size) * tiles * each
