"""Lists the loops that a strongly connected component of statements could enter next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recir.compiler.analysis import dependence
from recir.compiler.analysis.footprint import resident
from recir.compiler.analysis.products import find_products
from recir.compiler.analysis.ranges import stacked_along
from recir.compiler.buffers import Role
from recir.compiler.choices import Choices
from recir.compiler.program import REDUCTIONS, Axis, Kind, Program, Statement, Tokens, count, own
from recir.ir import Index
from recir.lazy import lazy

# From here on, loops are merged. Python compiles 20 nested loops, and those that cannot be merged
# need the rest: lanes, axes, a sum, the shifts of a state, and the lowering's own.
MAX_DEPTH = 9

Enclosing = tuple[Index, ...]  # the indices that the loops around have bound


class Candidate(NamedTuple):
    along: Index
    by_vectors: bool = False


@dataclass(frozen=True, eq=False)
class Component:
    """Statements that enter a loop together."""

    statements: Sequence[Statement]
    carried_axes: Mapping[Index, bool]  # along which they need themselves, and whether it descends

    @lazy
    def work(self) -> int:
        return sum(statement.work for statement in self.statements)

    def ways(self, index: Index) -> set[bool]:
        """Whether the loop over `index` must descend, for each reason that it has an order."""
        ways = {statement.descends(index) for statement in self.statements}
        return {way for way in (*ways, self.carried_axes.get(index)) if way is not None}


def unbound(statement: Statement, bound: Enclosing) -> list[Index]:
    indices = statement.loops if statement.kind is Kind.FOLD else statement.free
    return [index for index in indices if index not in bound]


class Candidates:
    def __init__(self, program: Program, choices: Choices) -> None:
        self._program, self._choices = program, choices
        self._products = find_products(program, choices.machine)

    def of(self, component: Component, bound: Enclosing) -> list[Candidate]:
        """The loops that a component may enter, in order of preference."""
        if not component.carried_axes:
            return self._of_statement(component.statements[0], bound)
        found = dependence.dependences(self._program, component.statements, bound)
        outermost, *inner = component.carried_axes
        time = self._program.tokens
        if outermost == time:
            return self._tiles(component, found, bound) or [Candidate(time)]
        if time is None or time not in inner:
            return [Candidate(outermost)]
        # Inside the steps of an inner recurrence, most of its work may be free of time.
        can_lead = (
            len(component.ways(outermost)) == 1
            and all(outermost in s.free for s in component.statements)
            and all(outermost not in (s.lane, s.across) for s in component.statements)
            and all(d.carried_by == outermost or d.is_pointwise(outermost) for d in found)
        )
        return [Candidate(outermost if can_lead else time)]

    def product_of(self, component: Component, bound: Enclosing) -> Statement | None:
        """The head of the product that keeps other statements out of its next loop."""
        product = None if component.carried_axes else self._products.get(component.statements[0])
        return product.head if product and product.shared_by not in bound else None

    def keeps_apart(self, component: Component, candidate: Candidate, bound: Enclosing) -> bool:
        first = component.statements[0]
        if component.carried_axes or any(scan.over == candidate.along for scan in first.scans):
            return False
        if isinstance(candidate.along, Tokens) and self._waits(first):
            return True
        if self.product_of(component, bound) is None:
            return candidate.along == first.across
        # A product with rows of its own makes its tiles inside any loop but that of its vectors.
        return candidate.by_vectors or isinstance(self._products[first].shared_by, Axis)

    def _waits(self, statement: Statement) -> bool:
        """Whether it is a long sum of so few vectors that it should take several tokens at once."""
        terms = statement.points // count(statement.free)
        is_long = statement.kind in REDUCTIONS and terms >= self._choices.heuristics.long_sum
        few = count(own(statement.free)) <= self._choices.vector_width
        return is_long and few and not isinstance(statement.lane, Tokens)

    def _of_statement(self, statement: Statement, bound: Enclosing) -> list[Candidate]:
        # As the innermost loop, the index of a stack is unrolled, and its tests are gone.
        left, last = unbound(statement, bound), statement.across or stacked_along(statement)
        product = self._products.get(statement)
        if product and product.shared_by not in bound:
            left, last = unbound(product.head, bound), product.shared_by
        indices = sorted((i for i in left if i != last), key=lambda i: i == statement.lane)
        if statement.kind is Kind.SCATTER:
            # Terms that may meet are added in the order of their indices.
            indices = [i for i in indices if statement.descends(i) is None] or indices[:1]
        if not indices and last in left:
            indices = [last]
        if not indices and statement.over and statement.over not in bound:
            indices = [statement.over]
        return [Candidate(index, index in (statement.lane, statement.across)) for index in indices]

    def _tiles(
        self, component: Component, found: list[dependence.Dependence], bound: Enclosing
    ) -> list[Candidate]:
        """Loops around that over time, so that a block of tokens stays on one part of the state."""
        time, tiles = self._program.tokens, self._choices.tile_time
        assert time is not None
        if len(bound) >= MAX_DEPTH - 2 or (self._is_led_by_rows if tiles is None else not tiles):
            return []
        each = [self._of_statement(s, (*bound, time)) for s in component.statements]
        return [
            candidate
            for candidate in each[0]
            if all(candidate in candidates for candidates in each)
            and all(candidate.along != s.over or s.kind is Kind.FOLD for s in component.statements)
            and all(candidate.along != s.across for s in component.statements)
            and all(d.is_pointwise(candidate.along) for d in found)
            and len(component.ways(candidate.along)) < 2
            and self._is_worth_tiling(component, candidate, bound)
        ]

    @lazy
    def _is_led_by_rows(self) -> bool:
        """Whether states and weights stay in the cache anyway, so that whole rows matter more."""
        program = self._program
        assert program.tokens is not None
        held = sum(resident(program, program.statements, {}).values())
        rows = sum(b.numel for b in program.buffers.values() if b.role in (Role.INPUT, Role.OUTPUT))
        most = min(self._choices.machine.first_level, 4 * rows // program.tokens.size)
        return program.streams is None and held <= most

    def _is_worth_tiling(
        self, component: Component, candidate: Candidate, bound: Enclosing
    ) -> bool:
        program, choices = self._program, self._choices
        if candidate.by_vectors:
            return choices.blocks(candidate.along.size).number > 1
        # What a group leaves for each token is read back token by token, so it should lie that way.
        largest = max(component.statements, key=lambda s: s.points)
        members = set(component.statements)
        leaves_rows = any(
            (s.points == largest.points and s.over is None) or reader.over == candidate.along
            for s in component.statements
            if s.name not in program.state_of
            for reader in program.readers[s.name]
            if reader not in members
        )
        taken = {i: choices.blocks(i.size).width if i == largest.lane else 1 for i in bound}
        held = sum(resident(program, component.statements, taken).values())
        return not leaves_rows or held > choices.machine.first_level
