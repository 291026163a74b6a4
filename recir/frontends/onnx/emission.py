"""Builds the node of an array program: each definition that an output needs becomes a body."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recir import ir
from recir.api.preconditions import fixed_tensors
from recir.formats.stored import type_of
from recir.frontends.language.warnings import QUIET_KEY
from recir.frontends.onnx import reads
from recir.frontends.onnx.inlining import Inliner
from recir.frontends.onnx.integers import (
    as_whole,
    fits_float,
    is_integer,
    moved_by,
    moving_integers,
    with_operands,
)
from recir.frontends.onnx.program import (
    ArrayProgram,
    Definition,
    IdTensor,
    Inlined,
    Shape,
    Steps,
    Value,
    content_of,
    is_constant,
)
from recir.frontends.onnx.stored import Lowered
from recir.ir.functions import floor, literal, where

_LETTERS = "ijklmnpqrsuvwabcdefghoxyz"


def emitted(program: ArrayProgram, **prose: Any) -> Lowered:
    emitter = _Emitter(program)
    fixed = {each.name: each.values for each in program.initializers if each.is_fixed}
    node = emitter.builder.node(prose={QUIET_KEY: True, **fixed_tensors(fixed), **prose})
    is_second = node.integers or node.guards or any(map(is_integer, node.expressions))
    return replace(node, dialect=ir.SECOND_DIALECT) if is_second else node, emitter.weights


def _needed(program: ArrayProgram) -> set[IdTensor]:
    """The tensors that the results depend on.

    It also makes an integer of each tensor that long integers are moved to.
    """
    found: set[IdTensor] = set()
    moved_to: dict[IdTensor, list[IdTensor]] = defaultdict(list)
    waiting = [*program.inputs, *program.outputs, *program.kept, *program.guards]
    while waiting:
        variable = waiting.pop()
        if variable in found:
            continue
        found.add(variable)
        waiting += variable.inlined.given.values() if variable.inlined else ()
        if variable.inner:
            waiting.append(variable.inner)
            moved_to[variable.inner].append(variable)
        for definition in filter(None, (variable.start, variable.definition)):
            is_move = definition.reducer in ("", "at") and variable.role != "output"
            moved = moved_by(definition.formula) if is_move else None
            for place, operand in enumerate(definition.operands):
                waiting += (sources := program.sources(operand))
                for source in sources if place in (moved or ()) else ():
                    moved_to[source].append(variable)
    waiting = [
        variable for variable in found if variable.is_integer and not fits_float(variable.bounds)
    ]
    while waiting:
        for variable in moved_to.pop(waiting.pop(), ()):
            variable.is_integer = True
            waiting.append(variable)
    return found


class _Emitter:
    def __init__(self, program: ArrayProgram) -> None:
        self.builder = builder = ir.Builder()
        self.weights: dict[str, np.ndarray] = {}
        self._program, self._live = program, _needed(program)
        self._by_content: dict[tuple, ir.Ref] = {}
        self._refs: dict[IdTensor, ir.Ref] = {}
        self._ahead = 0  # the lets so far that are static, which come first
        # The graph's own tensors choose first, then each op's last let, which is its result.
        weights = [variable for variable in program.variables if variable.role == "weight"]
        own = [*program.kept, *program.inputs, *program.outputs, *weights]
        self._names = {
            variable: builder.name(variable.label)
            for variable in dict.fromkeys([*own, *program.variables[::-1]])
            if variable in self._live and variable.role not in ("constant", "steps")
            if not variable.inlined
        }
        for variable, name in self._names.items():
            if variable.role == "input":
                self._refs[variable] = builder.input(
                    name, self._loops(variable.dims), variable.label
                )
            elif variable.values is not None:
                tensor = variable.label if variable.role == "weight" else None
                self._refs[variable] = self._declare(name, variable.values, tensor)
        for item in program.token.lets:
            if isinstance(item, IdTensor) and item.is_static and item in self._live:
                self._refs[item] = builder.let(*self._assignment(item.definition))
        self._ahead = len(builder.lets)
        self._fill(builder, program.token)
        for output in program.outputs:
            builder.output(*self._assignment(output.definition))

    def _fill(self, region: ir.Region, steps: Steps) -> None:
        states = [state for state in steps.states if state in self._live]
        for state in states:
            self._refs[state] = region.state(self._names[state])
            if state.start:
                start = self._assignment(state.start, as_stored=not region.over)
                region.init(*start[:3], state.is_integer)
        for item in filter(self._is_live, steps.lets):
            if isinstance(item, Inlined):
                self._inline(region, item)
            elif isinstance(item, Steps):
                self._fill(region.scan(self._over(item.lengths)[-1]), item)
            elif not item.is_static:
                let = self._assignment(item.definition)
                self._refs[item] = region.let(*let, item.is_integer, item.guard)
        for state in states:
            region.update(*self._assignment(state.definition), state.is_integer)
        if region.over and not states:  # a scan needs a state, even if it only maps over its steps
            region.update(self.builder.name("idle"), [], literal(0))

    def _inline(self, region: ir.Region, item: Inlined) -> None:
        first = next(iter(item.results.values()))
        given = {name: self._ref(tensor) for name, tensor in item.given.items()}
        inliner = Inliner(self.builder, item.node, given, self._loops(first.dims)[0], first.label)
        found = inliner.write(region, item.is_start)
        self._refs |= {tensor: found[name] for name, tensor in item.results.items()}

    def _is_live(self, item: IdTensor | Inlined | Steps) -> bool:
        if isinstance(item, Inlined):
            return not self._live.isdisjoint(item.results.values())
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
        self, definition: Definition | None, as_stored: bool = False
    ) -> tuple[str, list[ir.Index], ir.Expr, str | None]:
        """The name, indices, body and label of a definition's assignment.

        With `as_stored`, it reads the weights themselves, and no rearranged copy of them.
        """
        assert definition is not None
        target, name = definition.target, self._names[definition.target]
        own = self._loops((*target.dims, *definition.reduced))
        indices = [*self._over(definition.steps.lengths), *own]

        def operand(place: int, as_integer: bool) -> ir.Expr:
            value = definition.operands[place]
            pattern = reads.fit(self._program, value, as_stored or target.is_static)
            if as_integer and not any(s.is_integer for s in self._program.sources(value)):
                return as_whole(self._value(pattern, indices, name), self._program.bounds(value))
            return self._value(pattern, indices, name, as_integer)

        if definition.reducer == "at":
            row = reads.fit(self._program, definition.operands[0], as_stored=True)
            assert isinstance(row, reads.Gather)
            rest = self._subscripts(row.subscripts[1:], indices, name)
            body: ir.Expr = self._ref(row.variable)(operand(1, False), *rest)
            holds_integers = row.variable.is_integer
        else:
            formula = definition.formula
            formula = moving_integers(formula) if target.is_integer else formula
            body, holds_integers = with_operands(formula, operand), is_integer(formula)
        for index in reversed(own[len(target.dims) :]):
            if index.size > 1:
                reducer = definition.reducer
                body = ir.Sum(index, body) if reducer == "sum" else ir.Extreme(reducer, index, body)
        if holds_integers and not target.is_integer and definition.reducer != "argmax":
            body = ir.Op("float", body)
        return name, own[: len(target.dims)], body, None if name == target.label else target.label

    def _ref(self, variable: IdTensor) -> ir.Ref:
        return self._ref(variable.inner).steps if variable.inner else self._refs[variable]

    def _value(
        self, pattern: reads.Pattern, indices: list[ir.Index], reader: str, as_integer: bool = False
    ) -> ir.Expr:
        if isinstance(pattern, reads.Numbers):
            found = self._table(pattern, indices, reader)
            return as_whole(found, None) if as_integer else found
        if isinstance(pattern, reads.Gather):
            source = pattern.variable
            found = self._ref(source)(*self._subscripts(pattern.subscripts, indices, reader))
            if source.is_integer == as_integer:
                return found
            return ir.Op("int" if as_integer else "float", found)
        if isinstance(pattern, reads.Overlay):
            first, *rest = (self._value(p, indices, reader, as_integer) for p in pattern.parts)
            return sum(rest, first)
        sides = (self._value(s, indices, reader, as_integer) for s in (pattern.high, pattern.low))
        if isinstance(pattern, reads.Choice):
            return where(self._value(pattern.mask, indices, reader), *sides)
        edge = pattern.position.start + pattern.cut - 0.5
        return where(_as_value(pattern.position, indices) - edge, *sides)

    def _subscripts(
        self, given: Sequence[reads.Affine | reads.Numbers], indices: list[ir.Index], reader: str
    ) -> list[ir.Subscript | ir.Expr]:
        return [
            _affine(s, indices) if isinstance(s, reads.Affine) else self._value(s, indices, reader)
            for s in given
        ]

    def _table(self, table: reads.Numbers, indices: list[ir.Index], reader: str) -> ir.Expr:
        values, at = table.values, [_subscript(position, indices) for position in table.positions]
        if is_constant(values) and not at:
            return literal(values.item())
        if not is_constant(values) and (read := _regrouped(self._program, table)):
            return self._value(read, indices, reader)
        key = content_of(values)
        if key not in self._by_content:
            make = self._declare if is_constant(values) else self._rearranged
            self._by_content[key] = make(self.builder.name(f"{reader}_w"), values)
        return self._by_content[key](*at)

    def _rearranged(self, name: str, ids: Value) -> ir.Ref:
        """A let on weights alone, which `bind` computes."""
        own, lets = self._loops(ids.shape), self.builder.lets
        body = self._value(reads.fit(self._program, ids, as_stored=True), own, name)
        ref = self.builder.let(name, own, body)
        lets.insert(self._ahead, lets.pop())
        return ref

    def _declare(self, name: str, values: np.ndarray, tensor: str | None = None) -> ir.Ref:
        """Declares a weight.

        `tensor` is the name of an initializer, which keeps its type if a weight can.
        """
        is_kept = tensor is not None and type_of(values.dtype)
        tensor = tensor or name + "_" * (name in self.weights)
        self.weights[tensor] = np.asarray(values, values.dtype if is_kept else np.float32, "C")
        return self.builder.weight(name, self._loops(values.shape), tensor)


def _regrouped(program: ArrayProgram, table: reads.Numbers) -> reads.Gather | None:
    """A read of a tensor that is as quick as one of a copy: it only splits and permutes axes."""
    source, *others = program.sources(table.values)
    read = None if others else reads.affine_read(source, table.values, table.positions)
    lengths = dict(zip(table.positions, table.values.shape, strict=True))
    for subscript, size in zip(read.subscripts, source.dims, strict=True) if read else ():
        assert isinstance(subscript, reads.Affine)
        stride = 1
        for scale, position in sorted(subscript.terms, key=lambda term: term[0]):
            if scale != stride or subscript.offset % scale:
                return None
            last, stride = scale, scale * lengths.pop(position, 0)
        # The slowest axis may be a part, such as two gates of three.
        if subscript.terms and stride != size and (last == 1 or not stride or size % last):
            return None
    return read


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
