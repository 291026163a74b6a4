"""The loops that a statement, or a group that needs itself, could enter next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recir.ir import Index
from recir.lazy import lazy
from recir.passes.analysis import dependence
from recir.passes.analysis.footprint import resident
from recir.passes.analysis.products import find_products
from recir.passes.buffers import Role
from recir.passes.choices import Choices
from recir.passes.program import REDUCTIONS, Kind, Program, Statement, Tokens, count, own

# From here on, loops are merged. Python compiles 20 nested loops, and those that cannot be merged
# need the rest: lanes, axes, a sum, the shifts of a state, and the lowering's own.
MAX_DEPTH = 9
_LONG = 16  # terms

Bound = tuple[Index, ...]


class Offer(NamedTuple):
    along: Index
    by_vectors: bool = False


@dataclass(frozen=True, eq=False)
class Unit:
    """Statements that enter a loop together."""

    statements: Sequence[Statement]
    carriers: Mapping[Index, bool]  # along which they need themselves, and whether it descends

    @lazy
    def work(self) -> int:
        return sum(statement.work for statement in self.statements)

    def ways(self, index: Index) -> set[bool]:
        """Whether the loop over `index` must descend, for each reason that it has an order."""
        ways = {statement.descends(index) for statement in self.statements}
        return {way for way in (*ways, self.carriers.get(index)) if way is not None}


def unbound(statement: Statement, bound: Bound) -> list[Index]:
    indices = statement.loops if statement.kind is Kind.FOLD else statement.free
    return [index for index in indices if index not in bound]


class Offers:
    def __init__(self, program: Program, choices: Choices) -> None:
        self._program, self._choices = program, choices
        self._products = find_products(program, choices.machine)

    def of(self, unit: Unit, bound: Bound) -> list[Offer]:
        """In order of preference."""
        if not unit.carriers:
            return self._of_statement(unit.statements[0], bound)
        found = dependence.dependences(self._program, unit.statements, bound)
        outermost, *inner = unit.carriers
        time = self._program.tokens
        if outermost == time:
            return self._tiles(unit, found, bound) or [Offer(time)]
        if time is None or time not in inner:
            return [Offer(outermost)]
        # Inside the steps of an inner recurrence, most of its work may be free of time.
        can_lead = (
            len(unit.ways(outermost)) == 1
            and all(outermost in s.free for s in unit.statements)
            and all(outermost not in (s.lane, s.across) for s in unit.statements)
            and all(d.carrier == outermost or d.is_pointwise(outermost) for d in found)
        )
        return [Offer(outermost if can_lead else time)]

    def product_of(self, unit: Unit, bound: Bound) -> Statement | None:
        """The head of the product that keeps other statements out of its next loop."""
        product = None if unit.carriers else self._products.get(unit.statements[0])
        return product.head if product and product.shared_by not in bound else None

    def keeps_apart(self, unit: Unit, offer: Offer, bound: Bound) -> bool:
        first = unit.statements[0]
        if unit.carriers or any(scan.over == offer.along for scan in first.scans):
            return False
        if isinstance(offer.along, Tokens) and self._waits(first):
            return True
        return self.product_of(unit, bound) is not None or offer.along == first.across

    def _waits(self, statement: Statement) -> bool:
        """Whether it is a long sum of so few vectors that it should take several tokens at once."""
        is_long = statement.kind in REDUCTIONS and statement.points >= _LONG * count(statement.free)
        few = count(own(statement.free)) <= self._choices.vector_width
        return is_long and few and not isinstance(statement.lane, Tokens)

    def _of_statement(self, statement: Statement, bound: Bound) -> list[Offer]:
        left, last = unbound(statement, bound), statement.across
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
        return [Offer(index, index in (statement.lane, statement.across)) for index in indices]

    def _tiles(self, unit: Unit, found: list[dependence.Dependence], bound: Bound) -> list[Offer]:
        """Loops around that over time, so that a block of tokens stays on one part of the state."""
        time, tiles = self._program.tokens, self._choices.tile_time
        assert time is not None
        if len(bound) >= MAX_DEPTH - 2 or (self._is_led_by_rows if tiles is None else not tiles):
            return []
        each = [self._of_statement(s, (*bound, time)) for s in unit.statements]
        return [
            offer
            for offer in each[0]
            if all(offer in offers for offers in each)
            and all(offer.along != s.over or s.kind is Kind.FOLD for s in unit.statements)
            and all(offer.along != s.across for s in unit.statements)
            and all(d.is_pointwise(offer.along) for d in found)
            and len(unit.ways(offer.along)) < 2
            and self._is_worth_tiling(unit, offer, bound)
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

    def _is_worth_tiling(self, unit: Unit, offer: Offer, bound: Bound) -> bool:
        program, choices = self._program, self._choices
        if offer.by_vectors:
            return choices.blocks(offer.along.size).count > 1
        # What a group leaves for each token is read back token by token, so it should lie that way.
        largest, members = max(unit.statements, key=lambda s: s.points), set(unit.statements)
        leaves_rows = any(
            (s.points == largest.points and s.over is None) or reader.over == offer.along
            for s in unit.statements
            if s.name not in program.state_of
            for reader in program.readers[s.name]
            if reader not in members
        )
        taken = {i: choices.blocks(i.size).width if i == largest.lane else 1 for i in bound}
        held = sum(resident(program, unit.statements, taken).values())
        return not leaves_rows or held > choices.machine.first_level
