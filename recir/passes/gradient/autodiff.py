"""Reverse mode. The backward pass is one more program, which also repeats the forward one.

The gradient of `x` is the buffer `d.x`. Those of the outputs are inputs and those of the inputs
are outputs; those of states and weights are states that are carried from the last token to the
first.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from recir.ir import Const, Expr, Op, Read, postorder
from recir.passes.buffers import Buffer, Role
from recir.passes.gradient import hazards
from recir.passes.gradient.derivatives import SELECTIONS, chain_rule
from recir.passes.gradient.hazards import Hazard
from recir.passes.gradient.sums import Sums, added, gradient_name
from recir.passes.program import Program, Statement
from recir.passes.statements.dead import drop_dead

_ONE = Const.of(1)


def differentiate(forward: Program, wanted: Collection[str]) -> Program:
    """`forward` has been split. Its statements alone decide the gradient's bits; see `order`."""
    return _Reverse(forward, wanted).program()


class _Reverse:
    def __init__(self, forward: Program, wanted: Collection[str]) -> None:
        self._forward, self._sums = forward, Sums(forward)
        self._active = _active(forward, wanted)
        self._hazards = hazards.of_buffers(forward)
        self._buffers: list[Buffer] = []

    def program(self) -> Program:
        forward, sums = self._forward, self._sums
        active = [buffer for name, buffer in forward.buffers.items() if name in self._active]
        for buffer in active:
            if buffer.role is Role.OUTPUT:
                sums.terms[buffer.name].append(self._declare(buffer, Role.INPUT))
            elif buffer.role in (Role.STATE, Role.WEIGHT):
                carried = self._declare(buffer, Role.STATE)
                sums.terms[forward.updates.get(buffer.name, buffer.name)].append(carried)
        for statement in reversed(forward.statements):
            if statement.name in self._active and sums.terms[statement.name]:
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
        unneeded = (
            replace(b, role=Role.TEMP) for b in forward.buffers.values() if b.role is Role.OUTPUT
        )
        whole = forward.changed(
            [*forward.statements, *sums.statements],
            [*unneeded, *self._buffers, *sums.temporaries.made],
        )
        return drop_dead(replace(whole, updates={**forward.updates, **carried_back}), carried_back)

    def _declare(self, buffer: Buffer, role: Role) -> Read:
        name = gradient_name(buffer.name)
        self._buffers.append(Buffer(name, buffer.shape, role, reverse=role is Role.STATE))
        return Read(name, self._sums.at[buffer.name])

    def _pull_back(self, statement: Statement) -> None:
        name = statement.name
        self._sums.assign(seed := self._sums.new(name, statement.free), name)
        parts = list(postorder(statement.body))
        active: set[Expr] = set()
        for expr in parts:
            if expr.tensor in self._active if isinstance(expr, Read) else active & {*expr.args}:
                active.add(expr)
        at_risk = hazards.of_parts(self._forward, statement, self._hazards[name])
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
