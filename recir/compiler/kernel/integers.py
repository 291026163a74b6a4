"""Scalar int64 arithmetic as linear forms, which simplify themselves and know their range.

An `Int` belongs to no block: a printer writes it where it is used. A truth is an `Int` that is 0
or 1. `==` compares forms; `less`, `equal` and `inside` compare numbers when the kernel runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from recir.compiler.kernel.values import INTEGER, Value


class Term:
    """What is not linear. `op` is a key of `TERMS`, and `args` are the operands."""

    __slots__ = ("args", "key", "least", "most", "op")

    def __init__(self, op: str, args: tuple[Int, ...], least: int, most: int) -> None:
        self.op, self.args, self.least, self.most = op, args, least, most
        self.key: tuple[Any, ...] = (op, *(arg.key for arg in args))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Atom = Value | Term


class Int:
    """`constant` plus each atom times its factor. `values` are those in it, at any depth."""

    __slots__ = ("constant", "key", "least", "most", "terms", "values")
    type = INTEGER

    def __init__(self, constant: int = 0, terms: Iterable[tuple[Atom, int]] = ()) -> None:
        self.constant = self.least = self.most = constant
        self.terms = tuple(sorted((t for t in terms if t[1]), key=lambda t: t[0].key))
        self.key: tuple[Any, ...] = (constant, *[(a.key, factor) for a, factor in self.terms])
        values: list[Value] = []
        for atom, factor in self.terms:
            low, high = (atom.least, atom.most) if factor > 0 else (atom.most, atom.least)
            self.least += low * factor
            self.most += high * factor
            values += (
                [atom] if isinstance(atom, Value) else [v for a in atom.args for v in a.values]
            )
        self.values: tuple[Value, ...] = tuple(dict.fromkeys(values))

    @staticmethod
    def of(given: Int | Atom | int) -> Int:
        if isinstance(given, Int):
            return given
        if isinstance(given, int):
            return Int(int(given))
        return Int(given.least) if given.least == given.most else Int(0, [(given, 1)])

    @property
    def known(self) -> int | None:
        """The number, if it is a constant."""
        return None if self.terms else self.constant

    @property
    def step(self) -> int:
        """The greatest common divisor of the factors, which is 0 for a constant."""
        return math.gcd(*(factor for _, factor in self.terms))

    def is_multiple_of(self, number: int) -> bool:
        return math.gcd(self.step, self.constant) % number == 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Int) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __bool__(self) -> bool:
        raise TypeError("an Int has no truth until the kernel runs; see `known`")

    def __add__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return Int(self.constant + other, self.terms) if other else self
        return combination([(self, 1), (other, 1)])

    def __sub__(self, other: Int | int) -> Int:
        return self + -other

    def __rsub__(self, other: int) -> Int:
        return -self + other

    def __neg__(self) -> Int:
        return self * -1

    def __mul__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return self if other == 1 else combination([(self, other)])
        if not (self.terms and other.terms):
            return self * other.constant if self.terms else other * self.constant
        (a, b), scale = _sorted(self._over(self.step), other._over(other.step)), self.step
        corners = [x * y for x in (a.least, a.most) for y in (b.least, b.most)]
        product = _term("mul", (a, b), min(corners), max(corners))
        parts = [(product, scale * other.step), (self, other.constant), (other, self.constant)]
        return combination(parts, -self.constant * other.constant)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: Int | int) -> Int:
        """Rounds down. The divisor is positive."""
        by = Int.of(divisor)
        if by.terms:
            ends = [n // d for n in (self.least, self.most) for d in (max(1, by.least), by.most)]
            return _term("div", (self, by), min(ends), max(ends))
        whole, rest, _, size = self._divided(by.constant)
        # In (32 * a + b) // 256, a `b` below 32 plays no part.
        for unit in (factor for _, factor in rest.terms if factor > 1 and size % factor == 0):
            high = Int(0, [(atom, factor) for atom, factor in rest.terms if factor % unit == 0])
            if (low := rest - high).least >= 0 and low.most < unit:
                return whole + high._over(unit) // (size // unit)
        return whole + _term("div", (rest, Int(size)), rest.least // size, rest.most // size)

    def __mod__(self, divisor: Int | int) -> Int:
        """The remainder, from 0 to before the divisor, which is positive."""
        by = Int.of(divisor)
        if by.terms:
            return _term("mod", (self, by), 0, by.most - 1)
        _, rest, common, size = self._divided(by.constant)
        if rest.least // size == rest.most // size:
            remainder = rest - rest.least // size * size
        else:
            remainder = _term("mod", (rest, Int(size)), 0, size - 1)
        return remainder * common + self.constant % common

    def _over(self, factor: int, constant: int = 0) -> Int:
        return Int(constant, [(atom, own // factor) for atom, own in self.terms])

    def _divided(self, divisor: int) -> tuple[Int, Int, int, int]:
        """`self // divisor` is `whole + rest // size`, and `divisor` is `common * size`."""
        if divisor < 1:
            raise ValueError(f"a divisor must be positive, not {divisor}")
        quotient, remainder = divmod(self.constant, divisor)
        whole = Int(quotient, [(a, f // divisor) for a, f in self.terms if f % divisor == 0])
        rest = Int(0, [(a, f) for a, f in self.terms if f % divisor])
        common = math.gcd(divisor, rest.step)
        return whole, rest._over(common, remainder // common), common, divisor // common

    def replaced(self, values: Mapping[Any, Any]) -> Int:
        """This form with other integers in place of some of its values."""
        if not any(value in values for value in self.values):
            return self

        def changed(atom: Atom) -> Int:
            if isinstance(atom, Value):
                return Int.of(values.get(atom, atom))
            return TERMS[atom.op](*(arg.replaced(values) for arg in atom.args))

        return combination([(changed(atom), factor) for atom, factor in self.terms], self.constant)


def combination(parts: Iterable[tuple[Int, int]], constant: int = 0) -> Int:
    """The sum of each part times its factor."""
    factors: dict[Atom, int] = {}
    for part, scale in parts:
        constant += part.constant * scale
        for atom, factor in part.terms:
            factors[atom] = factors.get(atom, 0) + factor * scale
    return Int(constant, factors.items())


def least(first: Int | int, second: Int | int) -> Int:
    a, b = Int.of(first), Int.of(second)
    if (gap := a - b).most <= 0 or gap.least >= 0:
        return a if gap.most <= 0 else b
    scale, a, b = _common_factor(*_sorted(a, b))
    return _term("min", (a, b), min(a.least, b.least), min(a.most, b.most)) * scale


def greatest(first: Int | int, second: Int | int) -> Int:
    a, b = Int.of(first), Int.of(second)
    if (gap := a - b).most <= 0 or gap.least >= 0:
        return b if gap.most <= 0 else a
    scale, a, b = _common_factor(*_sorted(a, b))
    return _term("max", (a, b), max(a.least, b.least), max(a.most, b.most)) * scale


def less(first: Int | int, second: Int | int) -> Int:
    a, b = Int.of(first), Int.of(second)
    gap = a - b
    return _term("less", (a, b), int(gap.most < 0), int(gap.least < 0))


def equal(first: Int | int, second: Int | int) -> Int:
    a, b = Int.of(first), Int.of(second)
    gap = a - b
    possible = gap.least <= 0 <= gap.most and (not gap.terms or gap.constant % gap.step == 0)
    return _term("equal", (a, b), int(gap.known == 0), int(possible))


def inside(coordinate: Int | int, size: Int | int) -> Int:
    """Whether `0 <= coordinate < size`. The size is not negative."""
    at, stop = Int.of(coordinate), Int.of(size)
    above, below = less(-1, at), less(at, stop)
    return _term("inside", (at, stop), above.least * below.least, above.most * below.most)


def every(truths: Iterable[Int]) -> Int:
    result = Int(1)
    for truth in truths:
        result = select(truth, result, 0)
    return result


def select(test: Int, chosen: Int | int, otherwise: Int | int) -> Int:
    """`chosen` if `test` is not 0."""
    a, b = Int.of(chosen), Int.of(otherwise)
    if test.known is not None or a == b:
        return b if test.known == 0 else a
    scale, a, b = _common_factor(a, b)
    if (a.known, b.known, test.least, test.most) == (1, 0, 0, 1):
        return test * scale
    return _term("select", (test, a, b), min(a.least, b.least), max(a.most, b.most)) * scale


def _term(op: str, args: tuple[Int, ...], low: int, high: int) -> Int:
    return Int.of(Term(op, args, low, high))


def _sorted(a: Int, b: Int) -> tuple[Int, Int]:
    return (a, b) if a.key <= b.key else (b, a)


def _common_factor(a: Int, b: Int) -> tuple[int, Int, Int]:
    """Taking it out keeps a multiple known as one."""
    scale = math.gcd(a.step, a.constant, b.step, b.constant)
    return scale, a._over(scale, a.constant // scale), b._over(scale, b.constant // scale)


TERMS: dict[str, Callable[..., Int]] = {
    "mul": Int.__mul__,
    "div": Int.__floordiv__,
    "mod": Int.__mod__,
    "min": least,
    "max": greatest,
    "less": less,
    "equal": equal,
    "inside": inside,
    "select": select,
}
