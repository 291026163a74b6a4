"""A checked node."""

from __future__ import annotations

import math
from dataclasses import dataclass

from recir.ir.expr import ROUNDING_OPS, Expr, Index, Op, postorder
from recir.lazy import lazy


@dataclass(frozen=True)
class Tensor:
    """A declaration: a local name and the indices that give its shape."""

    name: str
    indices: tuple[Index, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(index.size for index in self.indices)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.name}[{','.join(index.name for index in self.indices)}]"


@dataclass(frozen=True)
class Input(Tensor):
    value: str  # its name in the node's `in`


@dataclass(frozen=True)
class Weight(Tensor):
    tensor: str  # its name in a weight file, `{i}` not filled in


@dataclass(frozen=True)
class Assignment:
    target: Tensor
    body: Expr
    where: str  # such as "update[1]"
    text: str


@dataclass(frozen=True)
class Node:
    """A read of a state means the state after the token in `readout`, and before it elsewhere."""

    indices: tuple[Index, ...]
    inputs: tuple[Input, ...]
    weights: tuple[Weight, ...]
    init: tuple[Assignment, ...]
    lets: tuple[Assignment, ...]
    updates: tuple[Assignment, ...]
    readout: Assignment
    slot: str | None = None  # the node's `state`
    out: str | None = None
    by_application: bool = False  # "tensor_index": "application"

    @property
    def states(self) -> tuple[Tensor, ...]:
        return tuple(update.target for update in self.updates)

    @property
    def assignments(self) -> tuple[Assignment, ...]:
        return (*self.init, *self.lets, *self.updates, self.readout)

    @lazy
    def tensors(self) -> dict[str, Tensor]:
        """Every input, weight, let and state, and the readout, by local name."""
        computed = (*(let.target for let in self.lets), *self.states, self.readout.target)
        return {tensor.name: tensor for tensor in (*self.inputs, *self.weights, *computed)}

    @lazy
    def rounding_cause(self) -> tuple[str, str] | None:
        """The first operation that makes the node ROUNDING and where it is; None if EXACT."""
        for assignment in self.assignments:
            for expr in postorder(assignment.body):
                if isinstance(expr, Op) and expr.name in ROUNDING_OPS:
                    return expr.name, assignment.where
        return None
