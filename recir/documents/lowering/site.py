"""What an op may ask for while it is lowered: its inputs, tensors, floats, lets and state."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recir.documents.lowering.writer import POSITION, SlotTensor
from recir.documents.steps import Step
from recir.formats.source import TensorSource
from recir.formats.stored import Shape, StoredTensor, as_stored, stack
from recir.ir import Builder, Expr, Index, Read, Ref, Region, Subscript
from recir.ir.builder import Coordinate, subscript
from recir.ir.functions import literal, unravel


class Row(NamedTuple):
    """A value of the document, which is a span of a tensor in row-major order. Calling it reads."""

    tensor: Ref
    width: int
    offset: int = 0
    shape: Shape = ()  # of the tensor, if it has several axes

    def __call__(self, position: Coordinate) -> Read:
        at = subscript(position).plus(self.offset)
        return self.tensor(*unravel(at, self.shape)) if self.shape else self.tensor(at)


Value = Row | list[Row]


def rows_of(*values: Value) -> list[Row]:
    return [row for value in values for row in (value if isinstance(value, list) else [value])]


class ModelBuilder(Builder):
    """Builds the node of a model, and collects its weights and slots."""

    def __init__(self, tensors: TensorSource, ctx: int) -> None:
        super().__init__()
        self.tensors, self.ctx = tensors, ctx
        self.given: dict[str, Expr] = {}  # the current token's `tokens` and `pos`, as floats
        self.made: dict[Hashable, Ref] = {}  # the lets and tables that ops share
        self.stored: dict[str, StoredTensor] = {}  # by tensor name
        self.slots: list[SlotTensor] = []
        self._held: dict[tuple[tuple[str, ...], Shape], str] = {}

    @property
    def origins(self) -> dict[str, str]:
        return {local: names[0] for (names, _), local in self._held.items() if len(names) == 1}

    def name_of(self, *words: str) -> str:
        """A new identifier. Saved states depend on how it is spelled."""
        stem = "_".join(re.sub(r"[^A-Za-z0-9]+", "_", word)[:40] for word in words)
        return self.name(stem if stem[0].isalpha() else f"v{stem}")

    def input_row(self, value: str, width: int) -> Row:
        return Row(self.input(self.name_of("in", value), [self.index("c", width)], value), width)

    def shared(self, names: Sequence[str], stored: StoredTensor, indices: Sequence[Index]) -> str:
        """The local name of the file's tensors `names`, which are held once for each shape."""
        key = tuple(names), stored.shape
        if key not in self._held:
            self._held[key] = self.table(names[0], stored, indices).name
        return self._held[key]

    def table(self, about: str, stored: StoredTensor, indices: Sequence[Index]) -> Ref:
        name = self.name_of("w", about)
        self.stored[name] = stored
        return self.weight(name, indices, name)


class OpSite:
    """One node of the document, in each iteration of the scan over layers that it is in, if any."""

    def __init__(
        self,
        builder: ModelBuilder,
        region: Region,
        iterations: Sequence[Step],
        inputs: Sequence[Row],
    ) -> None:
        self._builder, self._region, self._iterations = builder, region, iterations
        self.step, self.inputs, self.given = iterations[0], inputs, builder.given
        self.index, self.ctx, self.position = builder.index, builder.ctx, Ref(POSITION)()
        self._raw = self.step.node.raw
        self._label = f"{self.step.node.place} {self._raw['op']}"

    def __getitem__(self, key: str) -> Any:
        """An attribute that is the same in every iteration."""
        return self.step.attributes[key]

    @property
    def width(self) -> int:
        """The width of the first output."""
        width = self.step.output_widths[0]
        assert isinstance(width, int)
        return width

    def number(self, key: str) -> Expr:
        """A float attribute."""
        numbers = [iteration.attributes[key] for iteration in self._iterations]
        if len(set(map(literal, numbers))) == 1:
            return literal(numbers[0])
        return self._by_iteration(key, numbers)

    def is_zero(self, key: str) -> bool:
        return all(iteration.attributes[key] == 0 for iteration in self._iterations)

    def stored_shape(self, key: str) -> Shape:
        return self._builder.tensors.shape(self[key])

    def weight(self, key: str, *indices: Index) -> Ref:
        """The tensor that an attribute names, stacked over the iterations that differ in it."""
        names = [iteration.attributes[key] for iteration in self._iterations]
        rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
        shape = [index.size for index in indices]
        parts = [self._builder.tensors.stored(name).reshape(shape) for name in rows]
        if len(rows) == 1:
            return Ref(self._builder.shared(names[:1], parts[0], indices))
        at: Coordinate
        if len(rows) == len(names):
            at = axis = self._region.over[0]
        else:
            axis = self.index("stored", len(rows))
            at = self._by_iteration("layer", [rows[name] for name in names])
        return Ref(self._builder.shared(list(rows), stack(parts), (axis, *indices)), (at,))

    def plus_bias(self, value: Expr, index: Index) -> Expr:
        return value if self["bias"] is None else value + self.weight("bias", index)(index)

    def let(self, about: str, indices: Sequence[Index], body: Expr) -> Ref:
        name = self._builder.name_of(self._raw["op"], about)
        return self._region.let(name, indices, body, self._label)

    def once(
        self, about: str, indices: Sequence[Index], body: Expr, is_integer: bool = False
    ) -> Ref:
        """A let that reads only the position and weights. Layers share it if it is the same."""
        builder, key = self._builder, (*indices, body)
        if body.free - set(indices):
            return self.let(about, indices, body)
        if key not in builder.made:
            name = builder.name_of(self._raw["op"], about)
            builder.made[key] = builder.let(name, indices, body, self._label, is_integer)
            if self._region is not builder:  # it has to come before the scan, which is open
                builder.lets.insert(-1, builder.lets.pop())
        return builder.made[key]

    def constants(self, about: str, numbers: tuple[float, ...], index: Index) -> Ref:
        if numbers not in self._builder.made:
            table = as_stored(np.array([np.float32(number) for number in numbers]), about)
            self._builder.made[numbers] = self._builder.table(about, table, [index])
        return self._builder.made[numbers]

    def flattened(self, index: Index, let: Ref, shape: Shape) -> Row:
        """A copy with one axis, so that a product does not divide its index at each term."""
        return self.row(index, let(*unravel(Subscript(index), shape)))

    def row(self, index: Index, body: Expr, output: int = 0) -> Row:
        return Row(self.let(self.step.node.outputs[output], [index], body), index.size)

    def cache(self, name: str) -> Ref:
        """A tensor of the node's slot, as it is before the token."""
        return Ref(self._builder.name_of(self._raw["state"], name), self._region.over)

    def state(self, name: str, shape: Sequence[int]) -> Ref:
        """A tensor of a recurrent slot, which `Model.slots` then lists."""
        slot, applications = (
            self._raw["state"],
            tuple(iteration.application for iteration in self._iterations),
        )
        state = self.cache(name)
        self._builder.slots.append(SlotTensor(slot, name, tuple(shape), state.name, applications))
        return state

    def init(self, state: Ref, indices: Sequence[Index], body: Expr) -> None:
        self._builder.init(state.name, (*self._region.over, *indices), body)

    def assign(self, state: Ref, indices: Sequence[Index], body: Expr) -> None:
        """Gives the state after the token. `body` may read this site's lets."""
        self._builder.update(state.name, (*self._region.over, *indices), body, self._label)

    def replace(self, state: Ref, indices: Sequence[Index], let: Ref) -> Ref:
        """Makes one of this site's lets the state after the token, and returns it."""
        self.assign(state, indices, let(*indices))
        return let

    def update(self, state: Ref, indices: Sequence[Index], body: Expr) -> Ref:
        return self.replace(state, indices, self.let("next", indices, body))

    def _by_iteration(self, about: str, numbers: Sequence[float]) -> Expr:
        table = as_stored(np.array([np.float32(number) for number in numbers]), about)
        return self._builder.table(about, table, self._region.over)(*self._region.over)
