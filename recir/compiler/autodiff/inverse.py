"""Finds the points at which a read with computed subscripts takes a given element.

The subscripts are equations in the read's indices, and each division adds a quotient and a
remainder to those unknowns. One unknown is settled at a time, in the way that leaves the fewest
cases to sum over. Like `order`, this decides a gradient's bits, and it looks at no name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recir.ir import Index, Quotient, Read, Remainder, Subscript

_NOTHING = Subscript(None)


class Inverse(NamedTuple):
    """The points at which a read takes one element.

    Each comes once as `cases` run through their values. Any other point is out of range or fails a
    check.
    """

    point: tuple[Subscript, ...]
    cases: list[Index]
    checks: list[Subscript]  # each has to be 0


def inverse(read: Read, indices: Sequence[Index], element: tuple[Subscript, ...]) -> Inverse:
    """Solves `read == element` for `indices`. The read must not look anything up."""
    system = _System()
    unknowns = {index: system.unknown(index.size) for index in indices}
    for subscript, coordinate in zip(read.subscripts, element, strict=True):
        linear = system.linear(subscript.replaced(unknowns.get))  # type: ignore[arg-type]
        system.equations.append(linear.plus(coordinate.times(-1)))
    system.solve()
    point = tuple(map(system.value, unknowns.values()))
    remainders = (system.value(r).divided(by) for (_, by), (_, r) in system.divisions.items())
    checks = dict.fromkeys([*system.equations, *remainders])
    return Inverse(point, system.cases, [check for check in checks if check != _NOTHING])


class _Step(NamedTuple):
    cases: int
    unknown: Index
    equation: int | None  # that it is divided out of; without one, each of its values is tried


class _System:
    def __init__(self) -> None:
        self.equations: list[Subscript] = []  # each is 0
        self.divisions: dict[tuple[Subscript, int], tuple[Subscript, Subscript]] = {}
        self.cases: list[Index] = []
        self._open: list[Index] = []
        self._values: dict[Index, Subscript] = {}

    def unknown(self, size: int) -> Subscript:
        self._open.append(Index(f"#u{len(self._open)}", size))
        return Subscript(self._open[-1])

    def value(self, subscript: Subscript) -> Subscript:
        return subscript.replaced(self._values.get)  # type: ignore[arg-type]

    def linear(self, subscript: Subscript) -> Subscript:
        total = Subscript(None, subscript.offset)
        for atom, factor in subscript.summands:
            if isinstance(atom, Quotient | Remainder):
                part = self._division(atom.of, atom.by)[isinstance(atom, Remainder)]
            else:
                part = Subscript.linear([(atom, 1)])
            total = total.plus(part.times(factor))
        return total

    def solve(self) -> None:
        while self._open:
            cases, unknown, at = min(self._steps(), key=lambda step: step.cases)
            value = case = Subscript(Index(f"#j{len(self.cases)}", cases) if cases > 1 else None)
            self.cases += [case.along] if case.along else []
            if at is not None:
                factor, rest, known = self._around(unknown, self.equations[at])
                most = known.plus(rest.first).times(-1)  # that `factor * unknown` can be
                value = most.divided(factor).plus(case.times(-1))
                left = most.modulo(factor).plus(case.times(factor)).plus(rest.first)
                self.equations[at] = rest.plus(left.times(-1))
            self._open.remove(unknown)
            self._values[unknown] = value
            self.equations = list(map(self.value, self.equations))

    def _division(self, of: Subscript, by: int) -> tuple[Subscript, Subscript]:
        if (of, by) not in self.divisions:
            least, whole = of.first // by, self.linear(of)
            quotient = self.unknown(of.last // by - least + 1).plus(least)
            self.divisions[of, by] = quotient, (remainder := self.unknown(by))
            self.equations.append(quotient.times(by).plus(remainder).plus(whole.times(-1)))
        return self.divisions[of, by]

    def _steps(self) -> Iterator[_Step]:
        for at, equation in enumerate(self.equations):
            for unknown in (index for index in self._open if index in dict(equation.summands)):
                factor, rest, _ = self._around(unknown, equation)
                yield _Step((rest.last - rest.first) // factor + 1, unknown, at)
        yield from (_Step(unknown.size, unknown, None) for unknown in self._open)

    def _around(self, unknown: Index, equation: Subscript) -> tuple[int, Subscript, Subscript]:
        """The equation as `factor * unknown + rest + known`, with a positive factor."""
        if dict(equation.summands)[unknown] < 0:
            equation = equation.times(-1)
        terms = dict(equation.summands)
        factor = terms.pop(unknown)
        rest = Subscript.linear((index, terms.pop(index, 0)) for index in self._open)
        return factor, rest, Subscript.linear(terms.items(), equation.offset)
