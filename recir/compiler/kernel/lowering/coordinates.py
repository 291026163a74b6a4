"""Where a subscript stands, in each lane, and what follows for range checks."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from recir.compiler.kernel.builder import KernelBuilder, narrowest
from recir.compiler.kernel.code import Operand
from recir.compiler.kernel.integers import Int, greatest, inside, least
from recir.compiler.kernel.values import BOOL, I32, I64, Constant, Element
from recir.ir import Expr, Index, Lookup, Quotient, Remainder, Subscript
from recir.ir.subscript import LOOKUP_LIMIT, Atom

_NEAR = 2**24  # times a stride of up to 2^38, such a coordinate still fits an int64


class Position(NamedTuple):
    """Where an index stands, or for a vector, where its first lane does."""

    at: Int
    lanes: int = 0  # 0 for a scalar
    valid: int = 1  # the lanes that are not padding
    copy: int = 0  # of a jammed body


Point = Mapping[Index, Position]
Values = Mapping[Expr, Operand]


class Coordinate(NamedTuple):
    """`at`, plus each valid lane's own offset; or else the integer vector `each`."""

    at: Int
    offsets: tuple[int, ...] = ()
    each: Operand | None = None

    @property
    def varies(self) -> bool:
        return self.each is not None or any(self.offsets)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value in any valid lane, if there is no `each`."""
        first, last = min(self.offsets, default=0), max(self.offsets, default=0)
        return self.at.least + first, self.at.most + last

    def is_within(self, size: int) -> bool:
        low, high = self.bounds
        return self.each is None and low >= 0 and high < size

    def is_outside(self, size: int) -> bool:
        low, high = self.bounds
        return self.each is None and (high < 0 or low >= size)


class Evaluator:
    """Evaluates one access's subscripts. `tests` and `masks` say whether its lookups are valid."""

    def __init__(self, builder: KernelBuilder, point: Point, values: Values, lanes: int) -> None:
        self._builder, self._point, self._values, self._lanes = builder, point, values, lanes
        self.tests: list[Int] = []
        self.masks: list[Operand] = []

    def coordinate(self, subscript: Subscript) -> Coordinate:
        if subscript.along:
            at, _, valid, _ = self._point[subscript.along]
            return Coordinate(at + subscript.offset, tuple(range(valid)) if valid > 1 else ())
        parts = [(self._atom(atom), factor) for atom, factor in subscript.terms]
        at = sum((part.at * factor for part, factor in parts), Int(subscript.offset))
        rows = [[k * factor for k in part.offsets] for part, factor in parts if part.offsets]
        even = Coordinate(at, tuple(map(sum, zip(*rows, strict=True))))
        uneven = [(part.each, factor) for part, factor in parts if part.each is not None]
        if not uneven:
            return even
        element = narrowest(-subscript.reach, subscript.reach)
        builder, total = self._builder, self.lanes_of(even, element)
        for each, factor in uneven:
            term = self.apply("mul", builder.convert(each, total.type.element), factor)
            total = builder.apply("add", total, term)
        return Coordinate(Int(), (), total)

    def clamped(self, coordinate: Coordinate, size: int) -> Coordinate:
        """A coordinate that is in range in the same lanes, and is never far out of range.

        An address is computed even where it is not used, and must not overflow.
        """
        (at, offsets, each), (low, high) = coordinate, coordinate.bounds
        if each is not None or (low >= -_NEAR and high < size + _NEAR):
            return coordinate
        first, last = min(offsets, default=0), max(offsets, default=0)
        if max(-first, last) > _NEAR:
            return Coordinate(Int(), (), self.lanes_of(coordinate))
        return Coordinate(least(greatest(at, -last - 1), size - first), offsets)

    def lanes_of(self, coordinate: Coordinate, element: Element = I32) -> Operand:
        """A coordinate's value in each lane, in a type at least as wide as `element`.

        The padding repeats the last lane.
        """
        builder, (at, offsets, each) = self._builder, coordinate
        if each is not None:
            return builder.convert(each, I64) if element is I64 else each
        if I64 in (narrowest(*coordinate.bounds), narrowest(at.least, at.most)):
            element = I64
        if not any(offsets):
            return builder.convert(at, element)
        steps = builder.series((*offsets, *offsets[-1:] * (self._lanes - len(offsets))))
        element = I64 if steps.type.element is I64 else element
        return builder.apply("add", builder.convert(at, element), builder.convert(steps, element))

    def apply(self, op: str, x: Operand, number: int) -> Operand:
        if op == "mul" and number == 1:
            return x
        return self._builder.apply(op, x, Constant.of(number, x.type.element))

    def between(self, x: Operand, start: int, stop: int) -> Operand:
        below = self.apply("lt", x, start)
        return self._builder.apply(
            "and", self._builder.apply("not", below), self.apply("lt", x, stop)
        )

    def all_of(self, test: Int, masks: list[Operand]) -> Operand:
        everything = [*self.masks, *masks]
        return reduce(
            lambda a, b: self._builder.apply("and", a, b),
            everything,
            self._builder.convert(test, BOOL),
        )

    def _atom(self, atom: Atom) -> Coordinate:
        if isinstance(atom, Lookup):
            return self._looked_up(self._values[atom.value])
        if isinstance(atom, Quotient | Remainder):
            return self._divided(atom)
        return self.coordinate(Subscript(atom))

    def _looked_up(self, value: Operand) -> Coordinate:
        whole = self._builder.math("floor_index", value)
        if whole.type.lanes > 1:
            self.masks.append(self.between(whole, 1 - LOOKUP_LIMIT, LOOKUP_LIMIT))
            return Coordinate(Int(), (), whole)
        at = self._builder.integer(whole, -(2**31), 2**31 - 1)
        self.tests.append(inside(at + LOOKUP_LIMIT - 1, 2 * LOOKUP_LIMIT - 1))
        return Coordinate(at)

    def _divided(self, atom: Quotient | Remainder) -> Coordinate:
        inner, by, is_quotient = self.coordinate(atom.of), atom.by, isinstance(atom, Quotient)
        at, offsets, rest = inner.at, inner.offsets, inner.at % by
        low, high = ([(end + k) // by for k in offsets] for end in (rest.least, rest.most))
        if inner.each is None and low == high:
            # Wherever the vector stands, the same lanes pass a multiple of the divisor.
            if is_quotient:
                return Coordinate(at // by, tuple(low))
            return Coordinate(rest, tuple(k - q * by for k, q in zip(offsets, low, strict=True)))
        builder = self._builder
        x = self.lanes_of(inner, narrowest(0, atom.of.reach + by))
        quotient = self.apply("div", x, by)
        if atom.of.first < 0:
            too_high = builder.apply("lt", x, self.apply("mul", quotient, by))
            quotient = builder.apply("select", too_high, self.apply("sub", quotient, 1), quotient)
        each = quotient if is_quotient else builder.apply("sub", x, self.apply("mul", quotient, by))
        return Coordinate(Int(), (), each)
