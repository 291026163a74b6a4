"""The integer arithmetic on indices that picks an element of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from recir.ir.base import Expr, Index

LOOKUP_LIMIT = 2**30
MAX_REACH = 2**61  # of any subscript in a kernel, which leaves room in an int64


@dataclass(frozen=True)
class Quotient:
    """`of / by`, rounded down. Make one with `Subscript.divided`."""

    of: Subscript
    by: int


@dataclass(frozen=True)
class Remainder:
    """`of % by`, from 0 to `by - 1`. Make one with `Subscript.modulo`."""

    of: Subscript
    by: int


@dataclass(frozen=True)
class Lookup:
    """`at(value)`, rounded down. The whole read is +0 unless `abs(value) < LOOKUP_LIMIT`."""

    value: Expr


Atom = Index | Quotient | Remainder | Lookup
Term = tuple[Atom, int]  # with its factor


class Subscript(NamedTuple):
    """`along + offset`, or the constant `offset`, or `offset` plus the sum of `terms`.

    Only the last form, which is called computed, has `terms`; its `along` is None. `linear` and the
    methods that do arithmetic give the simplest form, so equal sums are equal subscripts.
    """

    along: Index | None
    offset: int = 0
    terms: tuple[Term, ...] = ()

    @classmethod
    def linear(cls, terms: Iterable[Term], offset: int = 0) -> Subscript:
        factors: dict[Atom, int] = {}
        for atom, factor in terms:
            factors[atom] = factors.get(atom, 0) + factor
        for atom, factor in factors.items():
            whole = Quotient(atom.of, atom.by) if isinstance(atom, Remainder) else None
            if whole is not None and factor and factors.get(whole) == factor * whole.by:
                others = (term for term in factors.items() if term[0] not in (atom, whole))
                return cls.linear(others, offset).plus(whole.of.times(factor))
        kept = sorted((term for term in factors.items() if term[1]), key=_order)
        if len(kept) == 1 and isinstance(kept[0][0], Index) and kept[0][1] == 1:
            return cls(kept[0][0], offset)
        return cls(None, offset, tuple(kept))

    @classmethod
    def looked_up(cls, value: Expr) -> Subscript:
        return cls(None, 0, ((Lookup(value), 1),))

    @property
    def summands(self) -> tuple[Term, ...]:
        """The terms, in whichever form it is."""
        return ((self.along, 1),) if self.along else self.terms

    @property
    def is_constant(self) -> bool:
        return self.along is None and not self.terms

    @property
    def first(self) -> int:
        """No coordinate that it takes is smaller."""
        return self.offset + sum(min(f * n for n in _bounds(atom)) for atom, f in self.terms)

    @property
    def last(self) -> int:
        """No coordinate that it takes is larger."""
        if self.along:
            return self.offset + self.along.size - 1
        return self.offset + sum(max(f * n for n in _bounds(atom)) for atom, f in self.terms)

    @property
    def reach(self) -> int:
        """No number that comes up while it is computed is further from 0."""
        sizes = (abs(f) * max(1, *map(abs, _bounds(atom))) for atom, f in self.summands)
        divisions = (atom for atom, _ in self.terms if isinstance(atom, Quotient | Remainder))
        return max([abs(self.offset) + sum(sizes), *(max(d.of.reach, d.by) for d in divisions)])

    def leaves(self) -> Iterator[Index | Lookup]:
        for atom, _ in self.summands:
            if isinstance(atom, Quotient | Remainder):
                yield from atom.of.leaves()
            else:
                yield atom

    def plus(self, other: Subscript | int) -> Subscript:
        if isinstance(other, int):
            return Subscript(self.along, self.offset + other, self.terms)
        return Subscript.linear((*self.summands, *other.summands), self.offset + other.offset)

    def times(self, factor: int) -> Subscript:
        return Subscript.linear(((a, f * factor) for a, f in self.summands), self.offset * factor)

    def divided(self, by: int) -> Subscript:
        """The quotient by a positive number, rounded down."""
        # Any divisor beyond the values gives 0 or -1, and a product of two may not fit an int64.
        by = min(by, max(MAX_REACH, self.last + 1, -self.first))
        whole, rest = self._parted(by)
        if rest.first // by == rest.last // by:
            return whole.plus(rest.first // by)
        for _, factor in rest.summands:
            common = math.gcd(factor, by)
            high, low = rest._parted(common)
            if common > 1 and low.first >= 0 and low.last < common:
                return whole.plus(high.divided(by // common))
        (atom, factor), *others = rest.summands
        if isinstance(atom, Quotient) and factor == 1 and not others:
            return whole.plus(atom.of.plus(rest.offset * atom.by).divided(atom.by * by))
        return whole.plus(Subscript(None, 0, ((Quotient(rest, by), 1),)))

    def modulo(self, by: int) -> Subscript:
        """The remainder by a positive number."""
        _, rest = self._parted(by)
        if rest.first // by == rest.last // by:
            return rest.plus(-(rest.first // by) * by)
        for _, factor in rest.summands:
            common = math.gcd(factor, by)
            high, low = rest._parted(common)
            if common > 1 and low.first >= 0 and low.last < common:
                return high.modulo(by // common).times(common).plus(low)
        (atom, factor), *others = rest.summands
        if isinstance(atom, Remainder) and factor == 1 and not others and atom.by % by == 0:
            return atom.of.plus(rest.offset).modulo(by)
        return Subscript(None, 0, ((Remainder(rest, by), 1),))

    def replaced(self, new: Callable[[Index | Lookup], Subscript | None]) -> Subscript:
        """This subscript with each index and lookup replaced by what `new` gives, if anything."""
        if self.along:
            found = new(self.along)
            return self if found is None else found.plus(self.offset)
        total = Subscript(None, self.offset)
        for atom, factor in self.terms:
            if isinstance(atom, Quotient):
                found = atom.of.replaced(new).divided(atom.by)
            elif isinstance(atom, Remainder):
                found = atom.of.replaced(new).modulo(atom.by)
            else:
                found = new(atom) or Subscript.linear([(atom, 1)])
            total = total.plus(found.times(factor))
        return total

    def _parted(self, by: int) -> tuple[Subscript, Subscript]:
        """`whole` and `rest`, such that it is `whole * by + rest`."""
        carried, offset = divmod(self.offset, by)
        whole = ((atom, f // by) for atom, f in self.summands if f % by == 0)
        rest = ((atom, f) for atom, f in self.summands if f % by)
        return Subscript.linear(whole, carried), Subscript.linear(rest, offset)


def _bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Quotient):
        return atom.of.first // atom.by, atom.of.last // atom.by
    if isinstance(atom, Remainder):
        return 0, atom.by - 1
    return (-LOOKUP_LIMIT, LOOKUP_LIMIT) if isinstance(atom, Lookup) else (0, atom.size - 1)


def _order(term: Term) -> tuple[int, str]:
    return -abs(term[1]), _label(term[0])


def _label(atom: Atom) -> str:
    if isinstance(atom, Quotient | Remainder):
        inner = [(_label(a), factor) for a, factor in atom.of.summands]
        return f"~{type(atom).__name__}{atom.by}{inner}{atom.of.offset}"
    return "~~" if isinstance(atom, Lookup) else atom.name
