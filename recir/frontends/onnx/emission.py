"""Builds the node of an array program: each definition that an output needs becomes a body."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from recir import ir
from recir.frontends.language.warnings import QUIET_KEY
from recir.frontends.onnx import reads
from recir.frontends.onnx.program import (
    ArrayProgram,
    Definition,
    IdTensor,
    Shape,
    Steps,
    Value,
    content_of,
    filled,
)
from recir.frontends.onnx.stored import Lowered
from recir.ir.functions import floor, literal, where

_LETTERS = "ijklmnpqrsuvwabcdefghoxyz"


def emitted(program: ArrayProgram, **prose: Any) -> Lowered:
    emitter = _Emitter(program)
    return emitter.builder.node(prose={QUIET_KEY: True, **prose}), emitter.weights


def _needed(program: ArrayProgram) -> set[IdTensor]:
    found: set[IdTensor] = set()
    waiting = [*program.inputs, *program.outputs, *program.kept]
    while waiting:
        variable = waiting.pop()
        if variable not in found:
            found.add(variable)
            waiting += [variable.inner] if variable.inner else []
            for definition in filter(None, (variable.start, variable.definition)):
                waiting += (s for operand in definition.operands for s in program.sources(operand))
    return found


class _Emitter:
    def __init__(self, program: ArrayProgram) -> None:
        self.builder = builder = ir.Builder()
        self.weights: dict[str, Value] = {}
        self._program, self._live = program, _needed(program)
        self._by_content: dict[tuple, ir.Ref] = {}
        self._refs: dict[IdTensor, ir.Ref] = {}
        # The graph's own tensors choose first, then each op's last let, which is its result.
        ordered = [*program.kept, *program.inputs, *program.outputs, *program.variables[::-1]]
        self._names = {
            variable: builder.name(variable.label)
            for variable in dict.fromkeys(ordered)
            if variable in self._live and variable.role not in ("constant", "steps")
        }
        for variable, name in self._names.items():
            if variable.role == "input":
                self._refs[variable] = builder.input(
                    name, self._loops(variable.dims), variable.label
                )
            elif variable.values is not None:
                self._refs[variable] = self._declare(name, variable.values)
        self._fill(builder, program.token)
        for output in program.outputs:
            builder.output(*self._assignment(output.definition))

    def _fill(self, region: ir.Region, steps: Steps) -> None:
        states = [state for state in steps.states if state in self._live]
        for state in states:
            self._refs[state] = region.state(self._names[state])
            if state.start:
                region.init(*self._assignment(state.start)[:3])
        for item in filter(self._is_live, steps.lets):
            if isinstance(item, IdTensor):
                self._refs[item] = region.let(*self._assignment(item.definition))
            else:
                self._fill(region.scan(self._over(item.lengths)[-1]), item)
        for state in states:
            region.update(*self._assignment(state.definition))
        if region.over and not states:  # a scan needs a state, even if it only maps over its steps
            region.update(self.builder.name("idle"), [], literal(0))

    def _is_live(self, item: IdTensor | Steps) -> bool:
        if isinstance(item, IdTensor):
            return item in self._live
        return any(map(self._is_live, [*item.states, *item.lets]))

    def _over(self, lengths: Shape) -> list[ir.Index]:
        return [self.builder.index("t" * depth, size) for depth, size in enumerate(lengths, 1)]

    def _loops(self, sizes: Shape) -> list[ir.Index]:
        seen: Counter[int] = Counter()
        indices = []
        for size in sizes:
            repeats, letter = divmod(seen[size], len(_LETTERS))
            indices.append(self.builder.index(_LETTERS[letter] * (repeats + 1), size))
            seen[size] += 1
        return indices

    def _assignment(
        self, definition: Definition | None
    ) -> tuple[str, list[ir.Index], ir.Expr, str | None]:
        assert definition is not None
        target, name = definition.target, self._names[definition.target]
        own = self._loops((*target.dims, *definition.reduced))
        indices = [*self._over(definition.steps.lengths), *own]

        def operand(place: int) -> ir.Expr:
            return self._value(reads.fit(self._program, definition.operands[place]), indices, name)

        if definition.reducer == "at":
            row = reads.fit(self._program, definition.operands[0])
            assert isinstance(row, reads.Gather)
            rest = self._subscripts(row.subscripts[1:], indices, name)
            body: ir.Expr = self._ref(row.variable)(operand(1), *rest)
        else:
            used = (read.tensor for read in ir.reads_of(definition.formula))
            body = filled(definition.formula, {place: operand(int(place)) for place in used})
        for index in reversed(own[len(target.dims) :]):
            if index.size > 1:
                reducer = definition.reducer
                body = ir.Sum(index, body) if reducer == "sum" else ir.Extreme(reducer, index, body)
        return name, own[: len(target.dims)], body, None if name == target.label else target.label

    def _ref(self, variable: IdTensor) -> ir.Ref:
        return self._ref(variable.inner).steps if variable.inner else self._refs[variable]

    def _value(self, pattern: reads.Pattern, indices: list[ir.Index], reader: str) -> ir.Expr:
        if isinstance(pattern, reads.Numbers):
            if not pattern.positions:
                return literal(pattern.values.item())
            at = (_subscript(position, indices) for position in pattern.positions)
            return self._weight(pattern.values, reader)(*at)
        if isinstance(pattern, reads.Gather):
            return self._ref(pattern.variable)(
                *self._subscripts(pattern.subscripts, indices, reader)
            )
        if isinstance(pattern, reads.Overlay):
            first, *rest = (self._value(part, indices, reader) for part in pattern.parts)
            return sum(rest, first)
        high, low = (self._value(side, indices, reader) for side in (pattern.high, pattern.low))
        if isinstance(pattern, reads.Choice):
            return where(self._value(pattern.mask, indices, reader), high, low)
        edge = pattern.position.start + pattern.cut - 0.5
        return where(_as_value(pattern.position, indices) - edge, high, low)

    def _subscripts(
        self, given: Sequence[reads.Affine | reads.Numbers], indices: list[ir.Index], reader: str
    ) -> list[ir.Subscript | ir.Expr]:
        return [
            _affine(s, indices) if isinstance(s, reads.Affine) else self._value(s, indices, reader)
            for s in given
        ]

    def _weight(self, values: Value, reader: str) -> ir.Ref:
        key = content_of(values)
        if key not in self._by_content:
            self._by_content[key] = self._declare(self.builder.name(f"{reader}_w"), values)
        return self._by_content[key]

    def _declare(self, name: str, values: Value) -> ir.Ref:
        self.weights[name] = np.ascontiguousarray(values, np.float32)
        return self.builder.weight(name, self._loops(values.shape), name)


def _affine(affine: reads.Affine, indices: list[ir.Index]) -> ir.Subscript:
    total = ir.Subscript(None, affine.offset)
    for scale, position in affine.terms:
        total = total.plus(_subscript(position, indices).times(scale))
    return total


def _subscript(position: reads.AxisIndex, indices: list[ir.Index]) -> ir.Subscript:
    at = ir.Subscript(indices[position.axis])
    for symbol, n in position.steps:
        at = at.plus(-n) if symbol == "-" else at.divided(n) if symbol == "/" else at.modulo(n)
    return at.plus(-position.start)


def _as_value(position: reads.AxisIndex, indices: list[ir.Index]) -> ir.Expr:
    """Outside a subscript there is no `%`, and `/` does not round."""
    value: ir.Expr = ir.IndexValue(indices[position.axis])
    for symbol, n in position.steps:
        value = {"-": value - n, "/": floor(value / n), "%": value - n * floor(value / n)}[symbol]
    return value
