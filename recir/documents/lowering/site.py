"""What an op may ask for while it is written: its inputs, tensors, floats, lets and state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recir.documents.lowering.writer import Json, SlotTensor, Tensor, Value, Writer, literal
from recir.documents.steps import Step
from recir.formats.source import TensorSource
from recir.formats.stored import Shape, as_stored, stack


@dataclass(frozen=True)
class Scope:
    """The top level of the node, or an inner recurrence over the index `loop`."""

    writer: Writer
    tensors: TensorSource
    given: dict[str, str]  # the text of the current token's `tokens` and `pos`
    lets: list[str | Json]
    loop: tuple[str, ...] = ()


class Site:
    """One node of the document, in each turn of the scope's loop."""

    def __init__(self, scope: Scope, turns: Sequence[Step], inputs: Sequence[Value]) -> None:
        self._scope, self._turns, self._writer = scope, turns, scope.writer
        self.step, self.inputs, self.given = turns[0], inputs, scope.given
        self.index, self.size = scope.writer.index, scope.writer.sizes.__getitem__
        self._raw = self.step.node.raw
        self._label = f"{self.step.node.place} {self._raw['op']}"

    def __getitem__(self, key: str) -> Any:
        """An attribute that is the same in every turn."""
        return self.step.attributes[key]

    @property
    def width(self) -> int:
        """That of the first output."""
        width = self.step.output_widths[0]
        assert width is not None
        return width

    def number(self, key: str) -> str:
        """The text of a float attribute."""
        numbers = [turn.attributes[key] for turn in self._turns]
        if len(set(map(literal, numbers))) == 1:
            return literal(numbers[0])
        return self._by_turn(key, numbers)

    def is_zero(self, key: str) -> bool:
        return all(turn.attributes[key] == 0 for turn in self._turns)

    def stored_shape(self, key: str) -> Shape:
        return self._scope.tensors.shape(self[key])

    def weight(self, key: str, *indices: str) -> Tensor:
        """The tensor that an attribute names, stacked over the turns that differ in it."""
        names = [turn.attributes[key] for turn in self._turns]
        rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
        shape = [self._writer.sizes[index] for index in indices]
        parts = [self._scope.tensors.stored(name).reshape(shape) for name in rows]
        if len(rows) == 1:
            return Tensor(self._writer.weight(names[:1], parts[0], indices))
        if len(rows) == len(names):
            axis = at = self._scope.loop[0]
        else:
            axis = self.index("stored", len(rows))
            at = f"at({self._by_turn('layer', [rows[name] for name in names])})"
        return Tensor(self._writer.weight(list(rows), stack(parts), (axis, *indices)), (at,))

    def plus_bias(self, text: str, index: str) -> str:
        return text if self["bias"] is None else f"{text} + {self.weight('bias', index)(index)}"

    def let(self, about: str, indices: Sequence[str], body: str) -> Tensor:
        tensor = Tensor(self._writer.name(self._raw["op"], about))
        self._scope.lets.append(f"{tensor(*indices)} = {body}")
        self._writer.labels[tensor.name] = self._label
        return tensor

    def row(self, index: str, body: str, output: int = 0) -> Value:
        about = self.step.node.outputs[output]
        return Value(self.let(about, [index], body), self._writer.sizes[index])

    def state(self, name: str, shape: Sequence[int]) -> Tensor:
        """A tensor of the node's slot, as it is before the token."""
        slot = self._raw["state"]
        tensor = Tensor(self._writer.name(slot, name), self._scope.loop)
        applications = tuple(turn.application for turn in self._turns)
        self._writer.slots.append(SlotTensor(slot, name, tuple(shape), tensor.name, applications))
        self._writer.labels[tensor.name] = self._label
        return tensor

    def start(self, state: Tensor, indices: Sequence[str], body: str) -> None:
        self._writer.init.append(f"{state(*indices)} = {body}")

    def replace(self, state: Tensor, indices: Sequence[str], let: Tensor) -> Tensor:
        """Makes one of this site's lets the state after the token, and returns it."""
        seen_outside = Tensor(let.name, self._scope.loop)
        self._writer.update.append(f"{state(*indices)} = {seen_outside(*indices)}")
        return let

    def update(self, state: Tensor, indices: Sequence[str], body: str) -> Tensor:
        return self.replace(state, indices, self.let("next", indices, body))

    def _by_turn(self, about: str, numbers: Sequence[float]) -> str:
        loop = self._scope.loop
        table = as_stored(np.array([np.float32(number) for number in numbers]), about)
        return Tensor(self._writer.constant(about, table, loop))(*loop)
