"""Chooses the index that fills each statement's vectors, and the dimension each buffer runs along.

A sum may not be reordered, so a lane index is always a free one. The two choices depend on each
other; they are improved in turn from several starting points, and the cheapest outcome is kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from recir.compiler.analysis.costs import Minors, access_cost, arithmetic_cost, laid_out
from recir.compiler.analysis.reshapes import reshape_in
from recir.compiler.buffers import Buffer, Role
from recir.compiler.machine import Machine
from recir.compiler.plan import Plan
from recir.compiler.program import (
    Kind,
    Program,
    Statement,
    count,
    dimension_of,
    indices_in,
    stride_of,
)
from recir.compiler.schedule.axes import row_layouts
from recir.compiler.state.circular_buffers import NARROW_ROW
from recir.ir import Index, Read

Lanes = list[Index | None]


def choose_lanes(plan: Plan) -> Program:
    program, machine = plan.program, plan.choices.machine
    fixed = {name: layout.minor for name, layout in {**row_layouts(plan), **plan.fixed}.items()}
    search = _Search(program, fixed, plan.choices.lane, machine)
    lanes, minors = search.best()
    buffers = {
        name: replace(buffer, minor=minors.get(program.owner(name)))
        for name, buffer in program.buffers.items()
    }
    placed = list(zip(program.statements, lanes, strict=True))
    wanted: dict[str, Counter[int | None]] = {}
    for statement, lane in placed:
        for read in statement.reads:
            if search.is_packed(read.tensor):
                wanted.setdefault(read.tensor, Counter())[_along(read, lane)] += count(read.free)

    def packed(lane: Index | None, read: Read) -> Read:
        """A weight is packed once for each dimension that vectors read it along."""
        weight, minor = program.buffers[read.tensor], _along(read, lane)
        if read.tensor not in wanted:
            return read
        main, _ = wanted[read.tensor].most_common(1)[0]
        is_sparse = wanted[read.tensor][minor] * plan.heuristics.sparse_read < weight.numel
        if is_sparse and weight.numel > machine.second_level:
            minor = plan.packed.get(weight.name, main)
        name = weight.name if minor is None else f"{weight.name}@{minor}"
        buffers[name] = replace(weight, name=name, source=weight.name, minor=minor)
        return Read(name, read.subscripts)

    statements = [replace(s.map_accesses(partial(packed, lane)), lane=lane) for s, lane in placed]
    return program.changed(statements, buffers.values())


def _along(read: Read, lane: Index | None) -> int | None:
    found = stride_of(read, lane)
    return found and found[0]


def _of_size(options: Iterable[Index | None], size: int) -> Index | None:
    return next((index for index in options if index and index.size == size), None)


def _forced_minor(buffer: Buffer) -> int | None:
    ring = buffer.ring
    if ring is None or ring.axis is None or buffer.numel // ring.length > NARROW_ROW:
        return None
    return len(buffer.shape) + ring.axis


def _wrapping_axis(buffer: Buffer) -> int | None:
    """The axis of a history whose rows do not lie side by side, which no vector can cross."""
    ring = buffer.ring
    return None if not ring or ring.axis is None or ring.doubled else len(buffer.shape) + ring.axis


class _Search:
    def __init__(self, program: Program, fixed: Minors, preferred: str | None, machine: Machine):
        self._program, self._preferred, self._machine = program, preferred, machine
        forced = {n: m for n, b in program.buffers.items() if (m := _forced_minor(b)) is not None}
        self._fixed = {**forced, **{n: m for n, m in fixed.items() if n in program.buffers}}
        self._accesses: dict[str, list[tuple[int, Read]]] = {}
        self._owned: list[list[tuple[Read, str]]] = []
        self._serial: dict[str, set[int | None]] = {}  # dimensions that are written one at a time
        for position, statement in enumerate(program.statements):
            if statement.kind is Kind.FOLD:
                self._fixed[statement.name] = len(statement.target.subscripts) - 1
            steps = {dimension_of(statement.target, scan.over) for scan in statement.scans}
            steps.add(_wrapping_axis(program.buffers[program.owner(statement.name)]))
            self._serial.setdefault(program.owner(statement.name), set()).update(steps)
            self._owned.append([(a, program.owner(a.tensor)) for a in laid_out(statement)])
            for access, owner in self._owned[-1]:
                self._accesses.setdefault(owner, []).append((position, access))
        self._variants = [
            {lane: replace(statement, lane=lane) for lane in self._options(statement)}
            for statement in program.statements
        ]
        self._arithmetic = [
            {lane: arithmetic_cost(variant, machine) for lane, variant in variants.items()}
            for variants in self._variants
        ]
        self._known: dict[tuple[int, Index | None, Read, int | None], float] = {}

    def is_packed(self, name: str) -> bool:
        return self._program.buffers[name].role is Role.WEIGHT and name not in self._fixed

    def best(self) -> tuple[Lanes, Minors]:
        starts, alone = self._starts(), self._best_lanes(self._fixed)
        found = [self._improved(alone, start) for start in (*starts, None)]
        # States with different needs each get their way if one start is laid over another.
        leader, _ = min(found, key=lambda pair: self._total(*pair))
        found += (self._improved(leader, start) for start in starts)
        # Statements may walk one dimension under several names, which its size suggests.
        placed = zip(self._program.statements, leader, strict=True)
        _, main = max(placed, key=lambda pair: pair[0].work, default=(None, None))
        if main:
            pairs = zip(self._variants, leader, strict=True)
            alike = [_of_size(options, main.size) or lane for options, lane in pairs]
            found.append(self._improved(alike, main))
        return min(found, key=lambda pair: self._total(*pair))

    def _starts(self) -> Lanes:
        work: Counter[Index] = Counter()
        for statement in sorted(self._program.statements, key=lambda s: -s.work):
            for index in reversed(statement.free):
                work[index] += statement.work
        return [index for index, _ in work.most_common(self._machine.heuristics.lane_starts)]

    def _improved(self, others: Lanes, start: Index | None) -> tuple[Lanes, Minors]:
        """Searches from `start` for the statements that can have it, and `others` for the rest."""
        pairs = zip(self._variants, others, strict=True)
        lanes = [start if start and start in options else other for options, other in pairs]
        for _ in range(2):
            lanes = self._best_lanes(self._best_minors(lanes))
        return lanes, self._best_minors(lanes)

    def _total(self, lanes: Lanes, minors: Minors) -> float:
        return sum(self._cost(at, minors, lane) for at, lane in enumerate(lanes))

    def _options(self, statement: Statement) -> Lanes:
        if statement.kind is Kind.FOLD:
            return [statement.over]
        serial = [scan.over for scan in statement.scans]
        for access in statement.accesses:
            axis = _wrapping_axis(self._program.buffers[self._program.owner(access.tensor)])
            serial += [] if axis is None else indices_in(access.subscripts[axis])
        free = [i for i in statement.free if i not in serial and statement.descends(i) is None]
        free = [i for i in free if dimension_of(statement.target, i) is not None]
        preferred: Lanes = [i for i in free if self._preferred in i.name.split("*")]
        return preferred or [*reversed(free), None]

    def _best_lanes(self, minors: Minors) -> Lanes:
        return [
            min(options, key=partial(self._cost, at, minors))
            for at, options in enumerate(self._variants)
        ]

    def _best_minors(self, lanes: Lanes) -> Minors:
        minors = dict(self._fixed)
        for name, accesses in self._accesses.items():
            if name not in minors and not self.is_packed(name):
                shape = self._program.buffers[name].shape
                costs = {
                    d: sum(self._access_cost(at, lanes[at], access, d) for at, access in accesses)
                    for d in reversed(range(len(shape)))
                    if shape[d] > 1 and d not in self._serial.get(name, ())
                }
                minors[name] = min(costs, key=costs.__getitem__, default=None)
        return minors

    def _cost(self, at: int, minors: Minors, lane: Index | None) -> float:
        return self._arithmetic[at][lane] + sum(
            self._access_cost(
                at, lane, a, minors[owner] if owner in minors else self._wish(a, lane)
            )
            for a, owner in self._owned[at]
            if lane in a.free
        )

    def _wish(self, access: Read, lane: Index | None) -> int | None:
        """The dimension that a buffer would best run along for this access."""
        along, shape = _along(access, lane), self._program.buffers[access.tensor].shape
        if along is None and not self.is_packed(access.tensor):
            return (reshape := reshape_in(access, shape)) and reshape.minor
        return along

    def _access_cost(self, at: int, lane: Index | None, access: Read, minor: int | None) -> float:
        key = (at, lane, access, minor)
        if key not in self._known:
            statement = self._variants[at][lane]
            self._known[key] = access_cost(self._program, statement, access, minor, self._machine)
        return self._known[key]
