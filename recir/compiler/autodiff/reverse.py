"""Reverse mode. The backward pass is one more program, which also repeats the forward one.

The gradient of `x` is the buffer `d.x`. Those of the outputs are inputs and those of the inputs
are outputs; those of states and weights are states that are carried from the last token to the
first. That of an inner recurrence is one that runs the other way.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from recir.compiler.autodiff import hazards
from recir.compiler.autodiff.derivatives import SELECTIONS, chain_rule
from recir.compiler.autodiff.hazards import Hazard
from recir.compiler.autodiff.sums import ORIGIN, Sums, added, gradient_name
from recir.compiler.buffers import Buffer, Role
from recir.compiler.program import ZERO, Kind, Program, Statement, substitute
from recir.compiler.simplify.dead import drop_dead
from recir.compiler.simplify.lower import first_extreme
from recir.ir import Const, Expr, IndexValue, Op, Read, Subscript

_ONE = Const.of(1)


def differentiate(forward: Program, wanted: Collection[str]) -> Program:
    """The backward program of a split one, whose statements alone decide the gradient's bits."""
    return _Reverse(forward, wanted).program()


class _Reverse:
    def __init__(self, forward: Program, wanted: Collection[str]) -> None:
        self._forward, self._sums = forward, Sums(forward)
        self._active = _active(forward, wanted)
        self._hazards = hazards.of_buffers(forward)
        self._buffers: list[Buffer] = []
        self._seeds: dict[str, Read] = {}  # the gradients of inner states before their steps

    def program(self) -> Program:
        forward, sums = self._forward, self._sums
        active = [buffer for name, buffer in forward.buffers.items() if name in self._active]
        for buffer in active:
            if buffer.role is Role.OUTPUT:
                sums.terms[buffer.name].append(self._given(buffer))
            elif buffer.role in (Role.STATE, Role.WEIGHT):
                carried = self._declare(buffer, Role.STATE)
                sums.terms[forward.updates.get(buffer.name, buffer.name)].append(carried)
        for statement in forward.statements:
            name = statement.name
            if statement.carried is not None and name in self._active and name in self._hazards:
                self._carry_back(statement)
        for statement in reversed(forward.statements):
            if statement.name in self._seeds:
                self._pull_back_start(statement)
            elif statement.name in self._active and sums.has(statement.name):
                self._pull_back(statement)
        carried_back = {}
        for buffer in active:
            if buffer.role is Role.INPUT:
                sums.assign(self._declare(buffer, Role.OUTPUT), buffer.name)
            elif buffer.role in (Role.STATE, Role.WEIGHT):
                name = gradient_name(buffer.name)
                carried_back[name] = f"{name}'"
                self._buffers.append(Buffer(f"{name}'", buffer.shape, Role.TEMP))
                sums.assign(Read(f"{name}'", sums.at[buffer.name]), buffer.name)
        outputs = (buffer for buffer in forward.buffers.values() if buffer.role is Role.OUTPUT)
        unneeded = (replace(buffer, role=Role.TEMP, home=None, start=0) for buffer in outputs)
        whole = forward.changed(
            [*forward.statements, *sums.statements],
            [*unneeded, *self._buffers, *sums.temporaries.made],
        )
        return drop_dead(replace(whole, updates={**forward.updates, **carried_back}), carried_back)

    def _declare(self, buffer: Buffer, role: Role) -> Read:
        name = gradient_name(buffer.name)
        self._buffers.append(Buffer(name, buffer.shape, role, reverse=role is Role.STATE))
        return Read(name, self._sums.at[buffer.name])

    def _given(self, output: Buffer) -> Read:
        """The caller's gradient of an output, which may be a part of the row."""
        if output.home is None:
            return self._declare(output, Role.INPUT)
        row, place = self._forward.buffers[output.home], Subscript(None)
        for subscript, size in zip(self._sums.at[output.name], output.shape, strict=True):
            place = place.times(size).plus(subscript)
        return Read(self._declare(row, Role.INPUT).tensor, (place.plus(output.start),))

    def _carry_back(self, carry: Statement) -> None:
        """An inner state after a step gets the gradient that it has before the next one."""
        assert carry.carried is not None
        sums, scan = self._sums, carry.scans[-1]
        seed = self._seeds[carry.name] = sums.new(carry.name, carry.free)
        steps_left: Expr = IndexValue(scan.over)
        if not scan.reverse:
            steps_left = Op("sub", Const.of(scan.over.size - 1), steps_left)
        following = substitute(seed, {scan.over: Subscript(scan.over, -1 if scan.reverse else 1)})
        target, body = sums.new(carry.name, carry.free), Op("where", steps_left, following, ZERO)
        scans = tuple(replace(each, reverse=not each.reverse) for each in carry.scans)
        sums.statements.append(Statement(target, body, ORIGIN, Kind.CARRY, scans=scans))
        sums.add(carry, Read(carry.carried.tensor, carry.target.subscripts), target)

    def _pull_back_start(self, carry: Statement) -> None:
        seed, scan, start = self._seeds[carry.name], carry.scans[-1], carry.body.args[2]
        self._sums.assign(seed, carry.name)
        if isinstance(start, Read) and start.tensor in self._active:
            first = Subscript(None, scan.over.size - 1 if scan.reverse else 0)
            self._sums.add(
                Statement(start, start, ORIGIN, scans=carry.scans[:-1]),
                start,
                substitute(seed, {scan.over: first}),
            )

    def _seed(self, statement: Statement) -> Expr:
        """The gradient of its body at each point."""
        name, over = statement.name, statement.over
        self._sums.assign(seed := self._sums.new(name, statement.free), name)
        if over is None or statement.kind is Kind.SUM:
            return seed
        term, best = statement.body, statement.target
        pair = (term, best) if statement.kind is Kind.MAX else (Op("neg", term), Op("neg", best))
        winner = self._sums.store(name, statement.free, first_extreme(over, *pair))
        return Op("where", Op("abs", Op("sub", IndexValue(over), winner)), ZERO, seed)

    def _pull_back(self, statement: Statement) -> None:
        name, seed, parts = statement.name, self._seed(statement), statement.exprs
        active: set[Expr] = set()
        for expr in parts:
            if expr.tensor in self._active if isinstance(expr, Read) else active & {*expr.args}:
                active.add(expr)
        at_risk = hazards.of_parts(statement, self._hazards[name])
        terms: dict[Expr, list[Expr]] = {statement.body: [seed]}
        for expr in reversed(parts):
            if expr not in active or expr not in terms:
                continue
            gradient = added(terms[expr])
            if isinstance(expr, Read):
                self._sums.add(statement, expr, gradient)
                continue
            assert isinstance(expr, Op)
            stored = expr is statement.body and statement.over is None
            value = statement.target if stored and self._forward.is_intermediate(name) else expr
            shares = _shares(expr, value, gradient, at_risk[expr])
            for arg, share in zip(expr.args, shares, strict=True):
                if share is not None:
                    terms.setdefault(arg, []).append(share)


def _shares(op: Op, value: Expr, gradient: Expr, hazard: Hazard) -> list[Expr | None]:
    """The chain rule, where a gradient or a slope of 0 passes nothing on, whatever the other is."""
    shares = chain_rule(op, value, gradient)
    if op.name in SELECTIONS or op.name in ("add", "sub", "neg"):
        return shares
    if Hazard.STEEP in hazard:
        pairs = zip(shares, chain_rule(op, value, _ONE), strict=True)
        shares = [share and slope and Op("gate", slope, share) for share, slope in pairs]
    # Beside any operation but a product, the test costs next to nothing.
    if op.name != "mul" or hazard & (Hazard.UNPICKED | Hazard.SATURATED):
        shares = [share and Op("gate", gradient, share) for share in shares]
    return shares


def _active(program: Program, wanted: Collection[str]) -> set[str]:
    """The buffers that depend on a wanted one, now or through a state."""
    active = {name for name in wanted if name in program.buffers}
    while True:
        active = program.dependents(active)
        states = {n for pair in program.updates.items() if active & {*pair} for n in pair}
        if states <= active:
            return active
        active |= states
