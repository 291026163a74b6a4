"""Reverse mode. The backward pass is one more program, which also repeats the forward one.

The gradient of `x` is the buffer `d.x`. Those of the outputs are inputs and those of the inputs
are outputs; those of states and weights are states that are carried from the last token to the
first.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce

from recir.ir import Expr, Index, IndexValue, Op, Read, Subscript, Sum, postorder, reads_of
from recir.passes.dead import drop_dead
from recir.passes.derivatives import SELECTIONS, chain_rule
from recir.passes.program import (
    PARTIALS,
    ZERO,
    Buffer,
    Kind,
    Program,
    Role,
    Statement,
    Temporaries,
    identity,
    indices_of,
    substitute,
    value_of,
)


def gradient_name(name: str) -> str:
    return f"d.{name}"


def differentiate(
    forward: Program, lanes: Mapping[str, Index | None], wanted: Collection[str]
) -> Program:
    """`forward` has been split. `lanes` has each statement's lane index, by target."""
    return _Reverse(forward, lanes, wanted).program()


class _Reverse:
    def __init__(
        self, forward: Program, lanes: Mapping[str, Index | None], wanted: Collection[str]
    ) -> None:
        self._forward, self._lanes = forward, lanes
        self._active = _active(forward, wanted)
        self._buffers: list[Buffer] = []
        self._statements: list[Statement] = []
        self._updates = dict(forward.updates)
        self._temporaries = Temporaries(forward.buffers)
        self._terms: dict[str, list[Expr]] = {name: [] for name in forward.buffers}
        self._selected: set[str] = set()  # buffers whose gradient may be a selection's zero
        self._weights = {n for n, b in forward.buffers.items() if b.role is Role.WEIGHT}
        self._summed_over = {statement.over for statement in forward.statements}
        self._at = {statement.name: statement.target.subscripts for statement in forward.statements}
        self._at |= {state: self._at[after] for state, after in forward.updates.items()}
        for name in forward.buffers:
            if name not in self._at:
                self._at[name] = identity(_natural_indices(forward, name))

    def program(self) -> Program:
        forward = self._forward
        active = [buffer for name, buffer in forward.buffers.items() if name in self._active]
        for buffer in active:
            if buffer.role is Role.OUTPUT:
                self._terms[buffer.name].append(self._declare(buffer, Role.INPUT))
            elif buffer.role in (Role.STATE, Role.WEIGHT):
                carried = self._declare(buffer, Role.STATE)
                self._terms[forward.updates.get(buffer.name, buffer.name)].append(carried)
        for statement in reversed(forward.statements):
            if statement.name in self._active and self._terms[statement.name]:
                self._pull_back(statement)
        for buffer in active:
            if buffer.role is Role.INPUT:
                self._assign(self._declare(buffer, Role.OUTPUT), buffer.name)
            elif buffer.role in (Role.STATE, Role.WEIGHT):
                name = gradient_name(buffer.name)
                self._updates[name] = f"{name}'"
                self._buffers.append(Buffer(f"{name}'", buffer.shape, Role.TEMP))
                self._assign(Read(f"{name}'", self._at[buffer.name]), buffer.name)
        unneeded = (
            replace(b, role=Role.TEMP) for b in forward.buffers.values() if b.role is Role.OUTPUT
        )
        whole = forward.changed(
            [*forward.statements, *self._statements],
            [*unneeded, *self._buffers, *self._temporaries.made],
        )
        carried_back = [state for state in self._updates if state not in forward.updates]
        return drop_dead(replace(whole, updates=self._updates), carried_back)

    def _declare(self, buffer: Buffer, role: Role) -> Read:
        name = gradient_name(buffer.name)
        self._buffers.append(Buffer(name, buffer.shape, role, reverse=role is Role.STATE))
        return Read(name, self._at[buffer.name])

    def _assign(self, target: Read, name: str) -> None:
        self._statements.append(Statement(target, _added(self._terms[name]), "gradient"))

    def _store(self, hint: str, indices: tuple[Index, ...], body: Expr) -> Read:
        target = self._temporaries.new(gradient_name(hint), indices)
        self._statements.append(Statement(target, body, "gradient"))
        return target

    def _pull_back(self, statement: Statement) -> None:
        name = statement.name
        seed = self._store(name, statement.free, _added(self._terms[name]))
        nodes = list(postorder(statement.body))
        active: set[Expr] = set()
        for expr in nodes:
            read = isinstance(expr, Read) and expr.tensor in self._active
            if read or any(arg in active for arg in expr.args):
                active.add(expr)
        terms: dict[Expr, list[Expr]] = {statement.body: [seed]}
        selected = {statement.body} if name in self._selected else set()
        for expr in reversed(nodes):
            if expr not in active or expr not in terms:
                continue
            gradient = _added(terms[expr])
            if isinstance(expr, Read):
                self._scatter(statement, expr, gradient)
                self._selected.update([expr.tensor] if expr in selected else [])
                continue
            assert isinstance(expr, Op)
            stored = expr is statement.body and statement.over is None
            reusable = stored and self._forward.is_intermediate(name)
            shares = chain_rule(expr, statement.target if reusable else expr, gradient)
            for arg, share in zip(expr.args, shares, strict=True):
                if share is None:
                    continue
                # An operand that was not picked may be NaN or infinite, and must not spread that.
                risky = expr in selected and share is not gradient and expr.name not in SELECTIONS
                terms.setdefault(arg, []).append(Op("gate", gradient, share) if risky else share)
                if expr in selected or expr.name in SELECTIONS:
                    selected.add(arg)

    def _scatter(self, statement: Statement, read: Read, gradient: Expr) -> None:
        """Adds `gradient`, which has a value at each point of the statement, to what was read."""
        kept = indices_of(read)
        summed = [index for index in statement.loops if index not in read.free]
        if summed:
            gradient = self._reduced(statement, read, summed, gradient)
        elif not self._forward.is_plain(read):
            gradient = self._store(read.tensor, kept, gradient)
        # Shifted reads of a stored gradient fall out of range just where no point read the element.
        values: dict[Index, Subscript] = {}
        misses: list[Expr] = []
        for (along, offset, _), mine in zip(read.subscripts, self._at[read.tensor], strict=True):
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
        self._terms[read.tensor].append(term)

    def _reduced(self, statement: Statement, read: Read, summed: list[Index], body: Expr) -> Read:
        kept, lane = indices_of(read), self._lanes.get(statement.name)
        summed = sorted(summed, key=lambda index: -index.size)
        if lane is not None and lane in summed and self._should_fold(lane, read, body):
            summed.remove(lane)
            # An index that the node never sums over, such as a head, stays whole until the end,
            # so that the work can still be tiled along it.
            inner = [index for index in summed if index in self._summed_over]
            summed = [index for index in summed if index not in inner]
            body = self._folded(read.tensor, (*summed, *kept), lane, _summed(inner, body))
        return self._store(read.tensor, kept, _summed(summed, body))

    def _folded(self, name: str, kept: tuple[Index, ...], lane: Index, body: Expr) -> Read:
        hint = gradient_name(name)
        partials = self._temporaries.named(hint, (*(index.size for index in kept), PARTIALS))
        row = Read(partials, (*identity(kept), Subscript(None)))
        total = self._temporaries.new(hint, kept)
        self._statements.append(Statement(row, body, "gradient", Kind.FOLD, lane))
        self._statements.append(Statement(total, row, "gradient", Kind.TOTAL))
        return total

    def _should_fold(self, lane: Index, read: Read, body: Expr) -> bool:
        """An ordered sum would need other lanes, and so a transpose of what is not a weight."""
        moving = [r for r in reads_of(body) if r.tensor not in self._weights and lane in r.free]
        narrow = all(index.size < PARTIALS // 2 for index in read.free)
        return lane.size >= PARTIALS // 2 and (narrow or any(r.free & read.free for r in moving))


def _active(program: Program, wanted: Collection[str]) -> set[str]:
    """The buffers that depend on a wanted one, now or through a state."""
    active = {name for name in wanted if name in program.buffers}
    while True:
        active = program.dependents(active)
        states = {n for pair in program.updates.items() if active & {*pair} for n in pair}
        if states <= active:
            return active
        active |= states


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


def _added(terms: list[Expr]) -> Expr:
    return reduce(lambda total, term: Op("add", total, term), terms) if terms else ZERO


def _coordinate(index: Index | None) -> Expr:
    return ZERO if index is None else IndexValue(index)
