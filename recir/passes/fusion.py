"""Builds the loop nests, sharing as many loops between statements as is legal.

At each depth the heaviest statement picks the index whose loop keeps the most data in one place,
takes along every statement that may join, and the same is then done inside that loop. Time is an
index like any other, except that a sequential group enters its loop as a whole. It does so last,
which runs a block of tokens on one part of the state while that part is in the cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from recir.ir import Index
from recir.lazy import lazy
from recir.passes import dependence, graph
from recir.passes.choices import Choices
from recir.passes.footprint import FIRST_LEVEL, resident
from recir.passes.nests import Loop, Nests
from recir.passes.program import STREAM, TIME, Kind, Program, Role, Statement, count

_MAX_DEPTH = 12  # Python compiles 20 nested loops, and the code generator needs some of its own

# A loop that a statement could enter next: its index, and whether it steps by vectors.
Offer = tuple[Index, bool]


@dataclass(frozen=True, eq=False)
class _Unit:
    """Statements that enter a loop together."""

    statements: Sequence[Statement]
    reverse: bool | None = None  # its direction in time, if it is sequential

    @lazy
    def work(self) -> int:
        return sum(statement.work for statement in self.statements)

    def descends(self, index: Index) -> bool | None:
        if index.name == TIME:
            return self.reverse
        ways = (statement.descends(index) for statement in self.statements)
        return next((way for way in ways if way is not None), None)


def build_nests(program: Program, choices: Choices, time: Index | None) -> Nests:
    if time is None:
        units = [_Unit([statement]) for statement in program.statements]
    else:
        units = [_Unit(g, _direction(program, g)) for g in dependence.sequential_groups(program)]
    return _Fuser(program, choices).nest(units, ())


def shares_weights(program: Program, statement: Statement) -> bool:
    """Whether it is a product with a weight matrix, which tokens or streams should share."""
    if statement.kind is not Kind.SUM:
        return False
    own = {index for index in statement.loops if index.name not in (TIME, STREAM)}
    weights = [r for r in statement.reads if program.buffers[r.tensor].role is Role.WEIGHT]
    others = [read for read in statement.reads if read not in weights]
    return (
        count(own) >= 256
        and any({statement.over, statement.lane} <= read.free for read in weights)
        and all(4 * count(read.free & own) <= count(own) for read in others)
    )


def _direction(program: Program, group: list[Statement]) -> bool | None:
    states = [program.state_of[s.name] for s in group if s.name in program.state_of]
    return program.buffers[states[0]].reverse if states else None


class _Fuser:
    def __init__(self, program: Program, choices: Choices) -> None:
        self.program, self.choices = program, choices

    def nest(self, units: list[_Unit], bound: tuple[Index, ...]) -> Nests:
        level = _Level(self, units, bound)
        loops: dict[int, Offer] = {}
        for seed in sorted(range(len(units)), key=lambda at: -units[at].work):
            if level.is_open(seed) and level.offers[seed]:
                options = [(level.grown(seed, offer), offer) for offer in level.offers[seed]]
                group, offer = max(options, key=lambda option: level.gain(option[0]))
                level.close(group)
                loops[group] = offer
        nests: list[Loop | Statement] = []
        for group in level.in_order():
            chosen = [units[at] for at in graph.members(group)]
            nests += (
                [self._loop(chosen, loops[group], bound)]
                if group in loops
                else chosen[0].statements
            )
        return tuple(nests)

    def _loop(self, units: list[_Unit], offer: Offer, bound: tuple[Index, ...]) -> Loop:
        index, vector = offer
        first = units[0].statements[0]
        jams = len(units) == 1 and units[0].reverse is None and self.jam_axis(first, bound) == index
        reverse = any(unit.descends(index) for unit in units)
        if index.name == TIME:
            units = [_Unit([statement]) for unit in units for statement in unit.statements]
        merged: tuple[Index, ...] = ()
        if len(bound) >= _MAX_DEPTH and not vector and index.name not in (TIME, STREAM):
            rest = self._unbound(first, (*bound, index))
            merged = tuple(i for i in rest if i not in (first.lane, first.across))
        jam = self._jam(first) if jams else 1
        body = self.nest(units, (*bound, index, *merged))
        return Loop(
            index, body, self.choices.blocks(index.size) if vector else None, merged, jam, reverse
        )

    def _jam(self, statement: Statement) -> int:
        assert statement.lane is not None
        width = self.choices.blocks(statement.lane.size).width
        registers = -(-width // self.choices.vector_width)
        return self.choices.jam or max(2, min(8, self.choices.register_file // 2 // registers))

    def jam_axis(self, statement: Statement, bound: tuple[Index, ...]) -> Index | None:
        """The axis along which a product with weights is done several at a time."""
        axes = [i for i in statement.free if i.name in (TIME, STREAM) and i != statement.lane]
        axis = min(axes, key=lambda index: index.name != STREAM, default=None)
        return axis if axis not in bound and shares_weights(self.program, statement) else None

    def offers(self, unit: _Unit, bound: tuple[Index, ...]) -> list[Offer]:
        """In order of preference."""
        first = unit.statements[0]
        if unit.reverse is None:
            return self._statement_offers(first, bound)
        time = next(index for index in first.free if index.name == TIME)
        tiles = self.choices.tile_time
        if len(bound) >= _MAX_DEPTH - 2 or (
            self._is_led_by_rows(unit) if tiles is None else not tiles
        ):
            return [(time, False)]
        each = [self._statement_offers(s, (*bound, time)) for s in unit.statements]
        inner = dependence.conflicts(self.program, unit.statements).values()
        common = [
            offer
            for offer in each[0]
            if all(offer in offers for offers in each)
            and self._is_worth_tiling(unit, offer, bound)
            and all(offer[0] != s.over or s.kind is Kind.FOLD for s in unit.statements)
            and all(offer[0] != s.across for s in unit.statements)
            and all(dependence.is_pointwise(c, offer[0]) for found in inner for c in found)
            and all(self._carries_pointwise(s, offer[0]) for s in unit.statements)
        ]
        return common or [(time, False)]

    @lazy
    def _held(self) -> int:
        return sum(resident(self.program, self.program.statements, {}).values())

    def _is_led_by_rows(self, unit: _Unit) -> bool:
        """Whether states and weights stay in the cache anyway, so that whole rows matter more."""
        buffers, time = self.program.buffers, unit.statements[0].free[0]
        rows = sum(b.numel for b in buffers.values() if b.role in (Role.INPUT, Role.OUTPUT))
        return time.name == TIME and self._held <= min(FIRST_LEVEL, 4 * rows // time.size)

    def _is_worth_tiling(self, unit: _Unit, offer: Offer, bound: tuple[Index, ...]) -> bool:
        index, vector = offer
        if vector:
            return self.choices.blocks(index.size).count > 1
        # What a group leaves for each token is read back token by token, so it should lie that way.
        largest = max(unit.statements, key=lambda statement: statement.points)
        leaves_rows = any(
            (s.points == largest.points and s.over is None) or reader.over == index
            for s in unit.statements
            if s.name not in self.program.state_of
            for reader in self.program.readers[s.name]
            if reader not in unit.statements
        )
        taken = {i: self.choices.blocks(i.size).width if i == largest.lane else 1 for i in bound}
        return (
            not leaves_rows
            or sum(resident(self.program, unit.statements, taken).values()) > FIRST_LEVEL
        )

    def _carries_pointwise(self, statement: Statement, index: Index) -> bool:
        storage = self.program.buffers[statement.name].storage
        own = (read for read in statement.reads if read.tensor == storage)
        return all(dependence.is_pointwise((statement.target, read), index) for read in own)

    def _unbound(self, statement: Statement, bound: tuple[Index, ...]) -> list[Index]:
        indices = statement.loops if statement.kind is Kind.FOLD else statement.free
        return [index for index in indices if index not in bound]

    def _statement_offers(self, statement: Statement, bound: tuple[Index, ...]) -> list[Offer]:
        unbound = self._unbound(statement, bound)
        last = statement.across or self.jam_axis(statement, bound)
        indices = sorted((i for i in unbound if i != last), key=lambda i: i == statement.lane)
        if not indices and last in unbound:
            indices = [last]
        if not indices and statement.over and statement.over not in bound:
            indices = [statement.over]
        return [(index, index in (statement.lane, statement.across)) for index in indices]


class _Level:
    """The units at one depth, as they are gathered into loops. Groups are sets of positions."""

    def __init__(self, fuser: _Fuser, units: list[_Unit], bound: tuple[Index, ...]) -> None:
        self._program, self._units = fuser.program, units
        self._accumulators = max(2, fuser.choices.register_file // 2 // fuser.choices.registers)
        self.offers = [fuser.offers(unit, bound) for unit in units]
        apart = not fuser.choices.fuse or len(bound) >= _MAX_DEPTH
        self._alone = [apart or self._goes_alone(fuser, at, bound) for at in range(len(units))]
        statements = [statement for unit in units for statement in unit.statements]
        unit_of = [at for at, unit in enumerate(units) for _ in unit.statements]
        self._conflicts: list[list[tuple[int, dependence.Conflict]]] = [[] for _ in units]
        pairs = set()
        for (a, b), found in dependence.conflicts(self._program, statements).items():
            earlier, later = unit_of[a], unit_of[b]
            if earlier != later:
                pairs.add((earlier, later))
                self._conflicts[earlier] += ((later, conflict) for conflict in found)
                self._conflicts[later] += ((earlier, conflict) for conflict in found)
        self._needs = dependence.needs_of(pairs, len(units))
        self._before = [0] * len(units)
        for at, needs in enumerate(self._needs):
            for needed in graph.members(needs):
                self._before[at] |= self._before[needed] | 1 << needed
        self._after = graph.reversed_edges(self._before)
        self._groups: list[int] = []
        self._closed = 0

    def _goes_alone(self, fuser: _Fuser, at: int, bound: tuple[Index, ...]) -> bool:
        unit = self._units[at]
        first = unit.statements[0]
        if unit.reverse is not None:
            return False
        return bool(fuser.jam_axis(first, bound)) or self.offers[at] == [(first.across, True)]

    def is_open(self, at: int) -> bool:
        return not self._closed >> at & 1

    def grown(self, seed: int, offer: Offer) -> int:
        """The units that can share this loop with `seed`."""
        group, before, after = 1 << seed, self._before[seed], self._after[seed]
        if self._alone[seed]:
            return group
        nearest_first = [*range(seed - 1, -1, -1), *range(seed + 1, len(self._units))]
        candidates = [
            at
            for at in nearest_first
            if self.is_open(at) and not self._alone[at] and offer in self.offers[at]
        ]
        for at in candidates * 2:
            wider = group | 1 << at
            # Nothing outside the loop may have to run in the middle of it.
            between = (before | self._before[at]) & (after | self._after[at]) & ~wider
            if wider != group and not between and self._may_join(at, group, offer[0]):
                group, before, after = wider, before | self._before[at], after | self._after[at]
        return group

    def _may_join(self, at: int, group: int, index: Index) -> bool:
        met = (conflict for other, conflict in self._conflicts[at] if group >> other & 1)
        if not all(dependence.is_pointwise(conflict, index) for conflict in met):
            return False
        unit = self._units[at]
        ways = {self._units[m].descends(index) for m in graph.members(group | 1 << at)}
        if {True, False} <= ways:
            return False
        if index.name == TIME:
            # A stranger gains nothing here, and may have a use for another loop over time.
            return any(group >> other & 1 for other, _ in self._conflicts[at])
        if unit.statements[0].kind is Kind.SUM and unit.statements[0].over == index:
            firsts = (self._units[m].statements[0] for m in graph.members(group))
            return sum(first.over == index for first in firsts) < self._accumulators
        return True

    def gain(self, group: int) -> int:
        """The elements that one unit of the group finds where another left them."""
        buffers = self._program.buffers
        touched = Counter(
            storage
            for at in graph.members(group)
            for storage in {
                buffers[access.tensor].storage
                for statement in self._units[at].statements
                for access in (statement.target, *statement.reads)
            }
        )
        return sum(buffers[name].numel * (units - 1) for name, units in touched.items())

    def close(self, group: int) -> None:
        """From now on the group counts as one: whatever needs a part of it needs all of it."""
        self._groups.append(group)
        self._closed |= group
        if group.bit_count() == 1:
            return
        before = after = 0
        for at in graph.members(group):
            before, after = before | self._before[at], after | self._after[at]
        for at in graph.members(after & ~group):
            self._before[at] |= before | group
        for at in graph.members(before & ~group):
            self._after[at] |= after | group

    def in_order(self) -> list[int]:
        rest = [1 << at for at in range(len(self._units)) if self.is_open(at)]
        groups = sorted([*self._groups, *rest], key=lambda bits: bits & -bits)
        return [groups[g] for g in graph.ordered(graph.contracted(self._needs, groups))]
