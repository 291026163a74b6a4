"""Collects the terms of each buffer's gradient, and the statements that compute them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from recir.compiler.autodiff.inverse import inverse
from recir.compiler.autodiff.order import Order, Orders
from recir.compiler.buffers import Role
from recir.compiler.program import (
    PARTIALS,
    ZERO,
    Kind,
    Program,
    Statement,
    Temporaries,
    count,
    identity,
    indices_of,
    substitute,
    value_of,
)
from recir.ir import Const, Expr, Index, IndexValue, Op, Read, Subscript, Sum
from recir.ir.subscript import MAX_REACH
from recir.lazy import lazy

ORIGIN = "gradient"
# Beyond these, a gradient is scattered. They decide bits, like the numbers in `order`.
_MOST_TRIES = 4  # cases that a gather tries for each term that it finds
_MANY = 16  # statements that read a small part of one tensor

Scattered = list[tuple[Read, Expr]]  # reads, each with its gradient


def gradient_name(name: str) -> str:
    return f"d.{name}"


def added(terms: list[Expr]) -> Expr:
    return reduce(lambda total, term: Op("add", total, term), terms) if terms else ZERO


class Sums:
    """A buffer's `terms` are written at the subscripts `at`, and are added up in their order.

    What cannot be gathered for each element is scattered over that sum afterwards.
    """

    def __init__(self, forward: Program) -> None:
        self._forward, self._orders = forward, Orders(forward)
        self.statements: list[Statement] = []
        self.temporaries = Temporaries(forward.buffers)
        self.terms: dict[str, list[Expr]] = {name: [] for name in forward.buffers}
        self._scattered: dict[str, Scattered] = {}
        self.at = {statement.name: statement.target.subscripts for statement in forward.statements}
        self.at |= {state: self.at[after] for state, after in forward.updates.items()}
        for name in forward.buffers:
            if name not in self.at:
                self.at[name] = identity(_natural_indices(forward, name))

    def has(self, name: str) -> bool:
        return bool(self.terms[name]) or name in self._scattered

    def assign(self, target: Read, name: str) -> None:
        """Writes the whole gradient of the buffer `name`."""
        total, buffer = added(self.terms[name]), self._forward.buffers[name]
        if name not in self._scattered:
            self.statements.append(Statement(target, total, ORIGIN))
        elif buffer.role is Role.WEIGHT and isinstance(total, Read):
            # It is the gradient so far, so a token touches only the rows that it looked up.
            self._scatter(name, total.tensor, self._scattered[name], target.tensor)
        else:
            total = self._scatter_over(name, total, self._scattered[name])
            self.statements.append(Statement(target, total, ORIGIN))

    def new(self, name: str, indices: Iterable[Index]) -> Read:
        return self.temporaries.new(gradient_name(name), indices)

    def store(self, name: str, indices: Iterable[Index], body: Expr) -> Read:
        target = self.new(name, indices)
        self.statements.append(Statement(target, body, ORIGIN))
        return target

    def add(self, statement: Statement, read: Read, gradient: Expr) -> None:
        """Adds `gradient`, which has a value at each point of the statement, to what was read."""
        name, is_computed = read.tensor, any(subscript.terms for subscript in read.subscripts)
        # A computed subscript has its indices in the order of their names.
        kept = [i for i in (statement.loops if is_computed else indices_of(read)) if i in read.free]
        is_scattered = bool(read.args) or self._is_one_of_many(read)
        if len(kept) < len(statement.loops):
            order = self._orders.of(statement, read, gradient)
            gradient = self._reduced(name, kept, gradient, order)
        elif is_scattered or not self._forward.is_plain(read):
            gradient = self.store(name, kept, gradient)
        if is_scattered:
            self._add_scattered(statement, read, gradient)
        elif is_computed:
            self._add_computed(statement, read, gradient)
        else:
            self.terms[name].append(_gathered(read, gradient, self.at[name]))

    def _is_one_of_many(self, read: Read) -> bool:
        """Whether it is one of many small reads of a tensor, such as a layer of stacked weights."""
        is_small = _MANY * count(read.free) < self._forward.buffers[read.tensor].numel
        return is_small and len(self._forward.readers[read.tensor]) > _MANY

    def _add_scattered(self, reader: Statement, read: Read, gradient: Expr) -> None:
        name, writer = read.tensor, self._forward.writers.get(read.tensor)
        if writer is None or {*writer.scans} <= {*reader.scans}:
            self._scattered.setdefault(name, []).append((read, gradient))
        else:
            # It may reach any step of an inner recurrence, so it has to be done before the first.
            self.terms[name].append(self._scatter_over(name, ZERO, [(read, gradient)]))

    def _add_computed(self, reader: Statement, read: Read, gradient: Expr) -> None:
        assert isinstance(gradient, Read)
        name, elements = read.tensor, self._forward.buffers[read.tensor].numel
        found = inverse(read, indices_of(gradient), self.at[name])
        overflows = any(subscript.reach > MAX_REACH for subscript in (*found.point, *found.checks))
        tries = elements * count(found.cases)
        if overflows or tries > _MOST_TRIES * max(elements, count(read.free)):
            return self._add_scattered(reader, read, gradient)
        term: Expr = Read(gradient.tensor, found.point)
        for check in found.checks:
            term = Op("where", Read(self._one, (check,)), term, ZERO)
        self.terms[name].append(_summed(found.cases, term))

    @lazy
    def _one(self) -> str:
        """A buffer of one element, which tests a subscript for 0 as a read of it."""
        name = self.temporaries.named("one", (1,))
        self.statements.append(Statement(Read(name, (Subscript(None),)), Const.of(1), ORIGIN))
        return name

    def _scatter_over(self, name: str, total: Expr, scattered: Scattered) -> Read:
        base = self.temporaries.named(gradient_name(name), self._forward.buffers[name].shape)
        self.statements.append(Statement(Read(base, self.at[name]), total, ORIGIN))
        return Read(self._scatter(name, base, scattered), self.at[name])

    def _scatter(self, name: str, base: str, scattered: Scattered, last: str | None = None) -> str:
        """Adds to `base` where it lies, and returns the buffer that it has become."""
        made, home = self.temporaries.made, base
        for number, (read, gradient) in enumerate(scattered, 1):
            result = last if number == len(scattered) else None
            if result is None:
                result = self.temporaries.named(home, self._forward.buffers[name].shape)
                made[-1] = replace(made[-1], home=home)
            target, body = Read(result, read.subscripts), Read(base, read.subscripts)
            self.statements.append(
                Statement(target, Op("add", body, gradient), ORIGIN, Kind.SCATTER)
            )
            base = result
        return base

    def _reduced(self, name: str, kept: list[Index], gradient: Expr, order: Order) -> Read:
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
