"""Collects the terms of each buffer's gradient, and the statements that compute them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from recir.ir import Expr, Index, IndexValue, Op, Read, Subscript, Sum
from recir.passes.gradient.order import Order, Orders
from recir.passes.program import (
    PARTIALS,
    ZERO,
    Kind,
    Program,
    Statement,
    Temporaries,
    identity,
    indices_of,
    substitute,
    value_of,
)

ORIGIN = "gradient"


def gradient_name(name: str) -> str:
    return f"d.{name}"


def added(terms: list[Expr]) -> Expr:
    return reduce(lambda total, term: Op("add", total, term), terms) if terms else ZERO


class Sums:
    """A buffer's `terms` are written at the subscripts `at`, and are added up in their order."""

    def __init__(self, forward: Program) -> None:
        self._forward, self._orders = forward, Orders(forward)
        self.statements: list[Statement] = []
        self.temporaries = Temporaries(forward.buffers)
        self.terms: dict[str, list[Expr]] = {name: [] for name in forward.buffers}
        self.at = {statement.name: statement.target.subscripts for statement in forward.statements}
        self.at |= {state: self.at[after] for state, after in forward.updates.items()}
        for name in forward.buffers:
            if name not in self.at:
                self.at[name] = identity(_natural_indices(forward, name))

    def assign(self, target: Read, name: str) -> None:
        """Writes the whole gradient of the buffer `name`."""
        self.statements.append(Statement(target, added(self.terms[name]), ORIGIN))

    def new(self, name: str, indices: Iterable[Index]) -> Read:
        return self.temporaries.new(gradient_name(name), indices)

    def store(self, name: str, indices: Iterable[Index], body: Expr) -> Read:
        target = self.new(name, indices)
        self.statements.append(Statement(target, body, ORIGIN))
        return target

    def add(self, statement: Statement, read: Read, gradient: Expr) -> None:
        """Adds `gradient`, which has a value at each point of the statement, to what was read."""
        if len(read.free) < len(statement.loops):
            gradient = self._reduced(read, gradient, self._orders.of(statement, read, gradient))
        elif not self._forward.is_plain(read):
            gradient = self.store(read.tensor, indices_of(read), gradient)
        self.terms[read.tensor].append(_gathered(read, gradient, self.at[read.tensor]))

    def _reduced(self, read: Read, gradient: Expr, order: Order) -> Read:
        name, kept = read.tensor, indices_of(read)
        gradient = _summed(order.inner, gradient)
        if order.fold is not None:
            along = (*order.outer, *kept)
            shape = (*(index.size for index in along), PARTIALS)
            partials = self.temporaries.named(gradient_name(name), shape)
            row = Read(partials, (*identity(along), Subscript(None)))
            total = self.new(name, along)
            self.statements.append(Statement(row, gradient, ORIGIN, Kind.FOLD, order.fold))
            self.statements.append(Statement(total, row, ORIGIN, Kind.TOTAL))
            gradient = _summed(order.outer, total)
        return self.store(name, kept, gradient)


def _gathered(read: Read, gradient: Expr, at: tuple[Subscript, ...]) -> Expr:
    """The gradient of the element `at`, from that of each point of the read."""
    # Shifted reads of a stored gradient fall out of range just where no point read the element.
    values: dict[Index, Subscript] = {}
    misses: list[Expr] = []
    for (along, offset, _), mine in zip(read.subscripts, at, strict=True):
        if along is not None and along not in values:
            values[along] = Subscript(mine.along, -offset)
            continue
        first = values[along] if along else Subscript(None)
        apart = Op("sub", _coordinate(mine.along), _coordinate(first.along))
        if mine.along or first.along or first.offset + offset:
            distance = value_of(Subscript(None, first.offset + offset))
            misses.append(Op("abs", Op("sub", apart, distance)))
    term = substitute(gradient, values)
    for miss in misses:
        term = Op("where", miss, ZERO, term)
    return term


def _natural_indices(program: Program, name: str) -> list[Index]:
    """Indices for an input or weight: those that it is read by, so that its gradient fuses."""
    reads = [r for s in program.readers[name] for r in s.reads if r.tensor == name]
    indices: list[Index] = []
    for dimension, size in enumerate(program.buffers[name].shape):
        used = (read.subscripts[dimension].along for read in reads)
        fitting = (index for index in used if index and index.size == size and index not in indices)
        indices.append(next(fitting, Index(f"{name}#{dimension}", size)))
    return indices


def _summed(indices: list[Index], body: Expr) -> Expr:
    """The first index is summed over first."""
    return reduce(lambda inner, index: Sum(index, inner), indices, body)


def _coordinate(index: Index | None) -> Expr:
    return ZERO if index is None else IndexValue(index)
