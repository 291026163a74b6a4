"""Builds the loop nests, sharing as many loops between statements as is legal.

At each depth the heaviest statement picks the index whose loop keeps the most data in one place,
takes along every statement that may join, and the same is then done inside that loop. Time and the
steps of an inner recurrence are indices like any other, except that statements which need each
other along one enter its loop together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from recir.compiler.analysis import dependence, graph
from recir.compiler.choices import Choices
from recir.compiler.machine import MOST_LANES
from recir.compiler.plan import Item, Loop, Nests, Order, Range
from recir.compiler.program import REDUCTIONS, Axis, Program, Statement, Tokens
from recir.compiler.schedule.candidates import (
    MAX_DEPTH,
    Candidate,
    Candidates,
    Component,
    Enclosing,
    unbound,
)
from recir.compiler.schedule.transformations import vectorised
from recir.ir import Index
from recir.ir.text import spell

_Members = list[Component]
_Links = list[dependence.Dependence]


def build_nests(program: Program, choices: Choices) -> tuple[Nests, list[str]]:
    """Returns the nests, and the reasons why the outermost loops are no fewer."""
    fuser = _Fuser(program, choices)
    return fuser.nest(program.statements, ()), fuser.notes


class _Fuser:
    def __init__(self, program: Program, choices: Choices) -> None:
        self.program, self.choices, self.candidates = program, choices, Candidates(program, choices)
        self.notes: list[str] = []

    def nest(self, statements: Sequence[Statement], bound: Enclosing) -> Nests:
        groups = dependence.sequential_groups(self.program, statements, bound)
        components = [Component(g, dependence.carried_axes(self.program, g, bound)) for g in groups]
        size = self.choices.heuristics.fusion_window
        windows = (components[at : at + size] for at in range(0, len(components), size))
        return tuple(item for window in windows for item in self._items(window, bound))

    def _items(self, components: list[Component], bound: Enclosing) -> Iterator[Item]:
        level = _Level(self, components, bound)
        loops: dict[int, Candidate] = {}
        for seed in sorted(range(len(components)), key=lambda at: -components[at].work):
            if level.is_open(seed) and level.candidates[seed]:
                options = [(level.grown(seed, each), each) for each in level.candidates[seed]]
                group, candidate = max(options, key=lambda option: level.gain(option[0]))
                level.close(group)
                loops[group] = candidate
        if not bound and self.program.tokens is None:
            self.notes += dict.fromkeys(level.reasons(loops))
        for group in level.in_order():
            chosen = [components[at] for at in graph.members(group)]
            if group in loops:
                yield self._loop(chosen, loops[group], bound)
            else:
                yield from chosen[0].statements

    def _loop(self, components: list[Component], candidate: Candidate, bound: Enclosing) -> Loop:
        statements = [statement for each in components for statement in each.statements]
        index, first = candidate.along, statements[0]
        reverse = any(True in component.ways(index) for component in components)
        merged: tuple[Index, ...] = ()
        is_plain = not (candidate.by_vectors or reverse or isinstance(index, Axis))
        if len(bound) >= MAX_DEPTH and len(statements) == 1 and is_plain:
            rest = unbound(first, (*bound, index))
            apart = (first.lane, first.across, *(i for i in rest if isinstance(i, Axis)))
            merged = tuple(i for i in rest if i not in apart and not first.descends(i))
        body = self.nest(statements, (*bound, index, *merged))
        loop = Loop(index, body, (), Order.BACKWARD if reverse else Order.FORWARD, merged=merged)
        loop = replace(loop, ranges=(Range(0, loop.stop),))
        return self._vectorised(loop) if candidate.by_vectors else loop

    def _vectorised(self, loop: Loop) -> Loop:
        choices = self.choices
        if not isinstance(loop.along, Tokens):
            blocks = choices.blocks(loop.size)
            return vectorised(loop, blocks.width, blocks.last)
        # A sum along tokens has nothing else to do while it waits for an addition.
        registers = choices.registers * (1 + any(s.over for s in loop.statements))
        lanes = min(registers * choices.vector_width, 1 << loop.size.bit_length() - 1, MOST_LANES)
        return vectorised(loop, lanes, choices.vector_width)


class _Level:
    """The components at one depth, as they are gathered into loops. A group is a bit set."""

    def __init__(self, fuser: _Fuser, components: list[Component], bound: Enclosing) -> None:
        choices = fuser.choices
        self._program, self._components, self._bound = fuser.program, components, bound
        self._candidates, self._neighbours = fuser.candidates, choices.heuristics.fusion_neighbours
        self._accumulators = max(2, choices.machine.register_file // 2 // choices.registers)
        self._fuses = choices.fuse and len(bound) < MAX_DEPTH
        self.candidates = [fuser.candidates.of(component, bound) for component in components]
        self._statements = [statement for each in components for statement in each.statements]
        component_of = [at for at, component in enumerate(components) for _ in component.statements]
        self._links: list[list[tuple[int, dependence.Dependence]]] = [[] for _ in components]
        self._needs = [0] * len(components)
        for found in dependence.dependences(self._program, self._statements, bound):
            earlier, later = component_of[found.first], component_of[found.second]
            if earlier != later:
                self._needs[later] |= 1 << earlier
                self._links[earlier].append((later, found))
                self._links[later].append((earlier, found))
        self._before = _closure(self._needs, range(len(components)))
        self._after = _closure(graph.reversed_edges(self._needs), range(len(components))[::-1])
        self._groups: list[int] = []
        self._closed = 0

    def is_open(self, at: int) -> bool:
        return not self._closed >> at & 1

    def grown(self, seed: int, candidate: Candidate) -> int:
        """The components that can share this loop with `seed`."""
        group, before, after = 1 << seed, self._before[seed], self._after[seed]
        size = len(self._components)
        around = (at for far in range(1, size) for at in (seed - far, seed + far) if 0 <= at < size)
        able = (at for at in around if self.is_open(at) and candidate in self.candidates[at])
        nearest = islice((at for at in able if self._suits(at, seed, candidate)), self._neighbours)
        candidates = sorted(nearest, key=lambda at: at > seed)
        for at in candidates * 2:
            wider = group | 1 << at
            # Nothing outside the loop may have to run in the middle of it.
            between = (before | self._before[at]) & (after | self._after[at]) & ~wider
            if wider != group and not between and not self._obstacle(at, group, candidate.along):
                group, before, after = wider, before | self._before[at], after | self._after[at]
        return group

    def _suits(self, at: int, seed: int, candidate: Candidate) -> bool:
        pair, bound = (self._components[at], self._components[seed]), self._bound
        mine, theirs = (self._candidates.product_of(each, bound) for each in pair)
        apart = (self._candidates.keeps_apart(each, candidate, bound) for each in pair)
        return self._fuses and ((mine is not None and mine is theirs) or not any(apart))

    def _obstacle(self, at: int, group: int, index: Index) -> dependence.Dependence | str | None:
        """What makes it illegal or unprofitable for a component to join the group's loop."""
        met = [found for other, found in self._links[at] if group >> other & 1]
        members = [self._components[member] for member in graph.members(group)]
        joining = self._components[at], members, met, index
        return _conflict(*joining) or self._loss(*joining)

    def _loss(
        self, component: Component, members: _Members, met: _Links, index: Index
    ) -> str | None:
        first = component.statements[0]
        is_serial = isinstance(index, Tokens) or any(index in m.carried_axes for m in members)
        if is_serial and not met:
            return "it gains nothing there, and may have a use for a loop of its own"
        if first.kind in REDUCTIONS and first.over == index:
            sums = sum(member.statements[0].over == index for member in members)
            return "the sums would not fit the registers" if sums >= self._accumulators else None
        return None

    def reasons(self, loops: dict[int, Candidate]) -> Iterator[str]:
        """Why each statement that needs a loop's result is not in that loop."""
        for group, candidate in loops.items():
            for member in graph.members(group):
                for at, found in self._links[member]:
                    first, second = (self._statements[n] for n in (found.first, found.second))
                    if not group >> at & 1 and first in self._components[member].statements:
                        why = self._reason(at, group, candidate, found)
                        yield f"{second.name} is not fused with {first.name}: {why}"

    def _reason(
        self, at: int, group: int, candidate: Candidate, found: dependence.Dependence
    ) -> str:
        index = candidate.along
        obstacle = self._obstacle(at, group, index) if found.is_pointwise(index) else found
        if isinstance(obstacle, dependence.Dependence):
            read = spell(obstacle.read)
            if obstacle.write is self._statements[obstacle.second].target:
                return f"it overwrites {read}, which every {index.name} has to read first"
            return f"it reads {read}, which may come from any {index.name}"
        if obstacle or not self._fuses:
            return obstacle or "the schedule says so"
        if candidate not in self.candidates[at]:
            return f"its own loops cannot start with the same one over {index.name}"
        return "another loop had it first, or has to run between them"

    def gain(self, group: int) -> int:
        """The elements that one component of the group finds where another left them."""
        buffers = self._program.buffers
        touched = Counter(
            storage
            for at in graph.members(group)
            for storage in {
                buffers[access.tensor].storage
                for statement in self._components[at].statements
                for access in statement.accesses
            }
        )
        return sum(buffers[name].numel * (components - 1) for name, components in touched.items())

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
        rest = [1 << at for at in range(len(self._components)) if self.is_open(at)]
        groups = sorted([*self._groups, *rest], key=lambda bits: bits & -bits)
        return [groups[g] for g in graph.ordered(graph.contracted(self._needs, groups))]


def _conflict(
    component: Component, members: _Members, met: _Links, index: Index
) -> dependence.Dependence | str | None:
    """What makes it illegal for a component to share a loop with others that it has `met`."""
    if apart := next((found for found in met if not found.is_pointwise(index)), None):
        return apart
    ways = component.ways(index)
    if ways and any(len(ways | member.ways(index)) > 1 for member in members):
        return f"they need {index.name} to run in opposite directions"
    return None


def _closure(edges: list[int], order: Sequence[int]) -> list[int]:
    """All that each position leads to. In `order`, a position comes after those."""
    reached = [0] * len(edges)
    for at in order:
        for other in graph.members(edges[at]):
            reached[at] |= reached[other] | 1 << other
    return reached
