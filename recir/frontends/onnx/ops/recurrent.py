"""LSTM, GRU and RNN. Directions, and nodes that differ only in their operands, run side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from recir.frontends.onnx.call import Live, OpCall, Refused, UnsupportedOp, lowers
from recir.frontends.onnx.ops.elementwise import ALPHA, BETA, FORMULAS, with_attributes
from recir.frontends.onnx.ops.quantisation import dot
from recir.frontends.onnx.program import A, B, C, D, Value, constant, filled
from recir.ir import Expr
from recir.ir.functions import literal, maximum, minimum, tanh, where

# The gates and the default activations.
CELLS = {
    "RNN": (1, ["Tanh"]),
    "GRU": (3, ["Sigmoid", "Tanh"]),
    "LSTM": (4, ["Sigmoid", "Tanh", "Tanh"]),
}
_ACTIVATIONS: dict[str, tuple[Expr, dict[str, float]]] = {
    **{n.lower(): (FORMULAS[n], {}) for n in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "affine": (ALPHA * A + BETA, {"alpha": 1, "beta": 0}),
    "scaledtanh": (ALPHA * tanh(BETA * A), {"alpha": 1, "beta": 1}),
    "leakyrelu": (FORMULAS["LeakyRelu"], {"alpha": 0.01}),
    "thresholdedrelu": (FORMULAS["ThresholdedRelu"], {"alpha": 1}),
    "hardsigmoid": (FORMULAS["HardSigmoid"], {"alpha": 0.2, "beta": 0.5}),
    "elu": (FORMULAS["Elu"], {"alpha": 1}),
}
_SMALL = 16  # hidden units; a larger cell fills the lanes alone


def group_key(node: onnx.NodeProto, operands: list[Any]) -> Any:
    """Equal for nodes that are better lowered together, and None for one that is better alone."""
    shapes = tuple(None if operand is None else operand.shape for operand in operands)
    if len(shapes) < 3 or not shapes[2] or shapes[2][-1] >= _SMALL:
        return None
    return node.op_type, frozenset(a.SerializeToString() for a in node.attribute), shapes


@lowers(*CELLS)
def _cell(call: OpCall) -> list[Value]:
    return side_by_side([call])[0]


def side_by_side(calls: Sequence[OpCall]) -> list[list[Value]]:
    """The results of each call."""
    direction = calls[0].attributes["direction"]
    ways = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    if any(len(call.value(1)) != len(ways) for call in calls):
        raise Refused(f"has weights that do not fit the direction {direction}")
    lanes = [_Lane(call, place, way) for call in calls for place, way in enumerate(ways)]
    results: dict[_Lane, list[Value]] = {}
    for formulas in dict.fromkeys(lane.formulas for lane in lanes):
        group = [lane for lane in lanes if lane.formulas == formulas]
        rows, *finals = _Cells(group).run()
        for place, lane in enumerate(group):
            results[lane] = [rows[:: lane.way, place], *(final[place] for final in finals)]
    found = []
    for call in calls:
        rows, *finals = map(
            np.stack, zip(*(results[n] for n in lanes if n.call is call), strict=True)
        )
        if call.attributes.get("layout"):
            found.append([rows.transpose(2, 1, 0, 3), *(final.swapaxes(0, 1) for final in finals)])
        else:
            found.append([rows.swapaxes(0, 1), *finals])
    return found


class _Lane:
    """One direction of one node."""

    def __init__(self, call: OpCall, place: int, way: int) -> None:
        self.call, self.way, self._place = call, way, place
        defaults = CELLS[call.op][1]
        names = [n.decode() for n in call.attributes.get("activations", [])] or defaults * 2
        given = {k: iter(call.attributes.get(f"activation_{k}", [])) for k in ("alpha", "beta")}
        formulas = []
        for name in names:
            if name.lower() not in _ACTIVATIONS:
                raise UnsupportedOp(f"with the activation {name!r}")
            formula, usual = _ACTIVATIONS[name.lower()]
            formulas.append(
                with_attributes(formula, {k: next(given[k], v) for k, v in usual.items()})
            )
        self.formulas = tuple(formulas[place * len(defaults) :][: len(defaults)])

    def operand(self, place: int) -> Value | None:
        """This direction's part, as in layout 0."""
        value = self.call.optional(place)
        if value is None:
            return None
        if place in (0, 5, 6) and self.call.attributes.get("layout"):
            value = value.swapaxes(0, 1)
        if place == 4:
            return value
        return value[:: self.way] if place == 0 else value[self._place]


class _Cells:
    """Values are `[lane, batch, gate, unit]`, less what they do not need."""

    def __init__(self, lanes: list[_Lane]) -> None:
        self._lanes, call = lanes, lanes[0].call
        self._op, self._attributes, self._builder = call.op, call.attributes, call.builder
        self._units = call.value(2).shape[-1]
        self._recurrent = self._by_gate(self._stacked(2))
        self._late_bias: Value | None = None

    def run(self) -> list[Value]:
        """The rows, and each final state."""
        builder, given = self._builder, self._projected()
        length, shape = len(given), (*given.shape[1:3], self._units)
        states = [
            np.zeros(shape, np.float32)
            if self._lacks(place)
            else self._stacked(place).reshape(shape)
            for place in ((5, 6) if self._op == "LSTM" else (5,))
        ]
        mask = self._mask(length)
        if length == 1:
            states = self._masked_step(given[0], states, None if mask is None else mask[0])
            histories = [state[None] for state in states]
        else:
            with builder.inner(length, states) as carried:
                states = [tensor.ids().reshape(shape) for tensor in carried]
                row = None if mask is None else builder.at_step(mask)
                states = self._masked_step(builder.at_step(given), states, row)
                for tensor, state in zip(carried, states, strict=True):
                    builder.assign(tensor, state)
            histories = [builder.steps(tensor, length, shape) for tensor in carried]
        rows = histories[0] if mask is None else builder.map(where(A, B, 0), mask, histories[0])
        return [rows, *(history[-1] for history in histories)]

    def _lacks(self, place: int) -> bool:
        return self._lanes[0].call.operand(place) is None

    def _stacked(self, place: int) -> Value:
        parts = (lane.operand(place) for lane in self._lanes)
        return self._builder.joined([part[None] for part in parts if part is not None])

    def _by_gate(self, value: Value) -> Value:
        return value.reshape(len(value), 1, CELLS[self._op][0], self._units, *value.shape[2:])

    def _projected(self) -> Value:
        """For each step, all that the gates get from the input and the biases."""
        builder, x = self._builder, self._stacked(0).swapaxes(0, 1)
        weights = self._by_gate(self._stacked(1))
        if weights.shape[-1] != x.shape[-1]:
            raise Refused(f"has weights for {weights.shape[-1]} inputs, not {x.shape[-1]}")
        projected = dot(builder, weights, x[..., None, None, :])
        if self._lacks(3):
            return projected
        first, second = map(self._by_gate, np.split(self._stacked(3), 2, 1))
        if self._attributes.get("linear_before_reset"):
            self._late_bias = second[:, :, 2]
            second = builder.joined([second[:, :, :2], np.zeros_like(second[:, :, 2:])], 2)
        return builder.add(projected, builder.add(first, second))

    def _mask(self, length: int) -> Value | None:
        """Whether each step is within its sequence; None if all are."""
        given = [lane.call.operand(4) for lane in self._lanes]
        if all(n is None or (not isinstance(n, Live) and (n >= length).all()) for n in given):
            return None
        steps = constant(np.stack([np.arange(length)[:: lane.way] for lane in self._lanes], 1))
        return self._builder.map(where(A - B, 1, 0), self._stacked(4), steps[..., None])[..., None]

    def _masked_step(self, given: Value, states: list[Value], mask: Value | None) -> list[Value]:
        step: Any = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[self._op]
        stepped = step(given, *states)
        if mask is None:
            return stepped
        pairs = zip(stepped, states, strict=True)
        return [self._builder.map(where(A, B, C), mask, new, old) for new, old in pairs]

    def _activated(self, which: int, x: Expr, *operands: Value, clipped: bool = True) -> Value:
        """An activation of the formula `x`."""
        if clipped and "clip" in self._attributes:
            bound = literal(self._attributes["clip"])
            x = maximum(-bound, minimum(bound, x))
        return self._builder.map(filled(self._lanes[0].formulas[which], {"0": x}), *operands)

    def _fed_back(self, h: Value, gates: slice = slice(None)) -> Value:
        return dot(self._builder, self._recurrent[:, :, gates], h[:, :, None, None, :])

    def _rnn(self, given: Value, h: Value) -> list[Value]:
        return [self._activated(0, A + B, given, self._fed_back(h))[:, :, 0]]

    def _gru(self, given: Value, h: Value) -> list[Value]:
        builder, late = self._builder, self._attributes["linear_before_reset"]
        fed = self._fed_back(h, slice(None if late else 2))
        update, reset = (self._activated(0, A + B, given[:, :, g], fed[:, :, g]) for g in (0, 1))
        if late:
            last = builder.add(fed[:, :, 2], self._late_bias)
            new = self._activated(1, A + B * C, given[:, :, 2], reset, last)
        else:
            last = self._fed_back(builder.map(A * B, reset, h), slice(2, 3))[:, :, 0]
            new = self._activated(1, A + B, given[:, :, 2], last)
        return [builder.map((1 - A) * B + A * C, update, new, h)]

    def _lstm(self, given: Value, h: Value, c: Value) -> list[Value]:
        builder = self._builder
        sums = builder.add(given, self._fed_back(h))

        def gate(place: int, cell: Value) -> Value:
            if self._lacks(7):
                return self._activated(0, A, sums[:, :, place])
            peepholes = self._stacked(7).reshape(-1, 1, 3, self._units)
            return self._activated(0, A + B * C, sums[:, :, place], peepholes[:, :, place], cell)

        enter, fresh = gate(0, c), self._activated(1, A, sums[:, :, 3])
        keep = builder.map(1 - A, enter) if self._attributes["input_forget"] else gate(2, c)
        c = builder.map(A * B + C * D, keep, c, enter, fresh)
        return [builder.map(A * B, gate(1, c), self._activated(2, A, c, clipped=False)), c]
