"""A checked node."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from recir.ir.base import Expr, Index
from recir.ir.expr import ROUNDING_OPS, Op, postorder
from recir.lazy import lazy

DIALECT = "recir-1"
SECOND_DIALECT = "recir-2"  # which adds integers and guards
HIDDEN = "'"  # in the name of each tensor and index that the front end adds
RESET_INPUT = "reset" + HIDDEN  # the input that the runtime adds for resets at any token
LATENCY_KEY = "_latency"


def stated_latency(tokens: Fraction) -> dict[str, Any]:
    """The prose that `Node.exact_latency` reads."""
    stated = tokens.numerator if tokens.denominator == 1 else list(tokens.as_integer_ratio())
    return {LATENCY_KEY: stated} if tokens > 0 else {}


@dataclass(frozen=True)
class Tensor:
    """A declaration: a local name and the indices that give its shape."""

    name: str
    indices: tuple[Index, ...]
    is_integer: bool = field(default=False, kw_only=True)  # only a let or a state may be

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
class Scan:
    """An inner recurrence, flattened into neighbouring lets whose first indices are `over`.

    Those lets are computed together, for one value of `over` at a time, from the last if `reverse`.
    They read each other at that value. The exception is the let that holds an inner state `h`
    before the step, which comes first and reads the later let `h` one step back:
    `where(f, h[f - 1, i], start[i])`, or in reverse `where(last - f, h[f + 1, i], start[i])`.
    Nothing else reads a later let. `start` is a let before the scan, or the constant +0.
    """

    over: Index
    reverse: bool
    where: str  # such as "let[2]"; it tells two scans over one index apart


@dataclass(frozen=True)
class Output:
    """A part of the row."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Assignment:
    target: Tensor
    body: Expr
    where: str  # such as "update[1]"
    text: str  # empty in a node that was built and not parsed
    scans: tuple[Scan, ...] = ()  # around a let, outermost first
    label: str | None = None  # what it stands for outside, such as an op of a graph
    guard: str | None = None  # on a let that has to be positive everywhere: what it means if not


@dataclass(frozen=True)
class Node:
    """A read of a state means the state after the token in `readout`, and before it elsewhere.

    Several readouts are `parts`, which read as `readout` does. That is then flat, and its body is
    the constant +0: the row is the parts, flattened and joined in order.
    """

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
    parts: tuple[Assignment, ...] = ()
    outputs: tuple[Output, ...] = ()  # the row's parts by their outside names; () in a strict node
    dialect: str | None = None
    prose: Mapping[str, Any] = field(default_factory=dict, compare=False)  # JSON's `_` members

    @property
    def states(self) -> tuple[Tensor, ...]:
        return tuple(update.target for update in self.updates)

    @property
    def latency(self) -> int:
        """The tokens by which a row comes after the token that it belongs to, rounded up."""
        return math.ceil(self.exact_latency)

    @property
    def exact_latency(self) -> Fraction:
        """Rows of samples may be late by part of a token, which a node states as a ratio."""
        stated = self.prose.get(LATENCY_KEY)
        ratio = stated if isinstance(stated, list) and len(stated) == 2 else [stated, 1]
        return Fraction(*ratio) if all(type(n) is int and n > 0 for n in ratio) else Fraction(0)

    @property
    def assignments(self) -> tuple[Assignment, ...]:
        return (*self.init, *self.lets, *self.updates, *self.parts, self.readout)

    @lazy
    def tensors(self) -> dict[str, Tensor]:
        """Every input, weight, let, state and part, and the readout, by local name."""
        computed = (a.target for a in (*self.lets, *self.updates, *self.parts, self.readout))
        return {tensor.name: tensor for tensor in (*self.inputs, *self.weights, *computed)}

    @lazy
    def integers(self) -> frozenset[str]:
        """The names of the integer tensors."""
        return frozenset(name for name, tensor in self.tensors.items() if tensor.is_integer)

    @lazy
    def guards(self) -> tuple[Assignment, ...]:
        return tuple(let for let in self.lets if let.guard is not None)

    @lazy
    def expressions(self) -> tuple[Expr, ...]:
        """Each distinct expression of the bodies, operands first."""
        return tuple(postorder(*(assignment.body for assignment in self.assignments)))

    @lazy
    def rounding_cause(self) -> tuple[str, str] | None:
        """The first operation that makes the node ROUNDING and where it is; None if EXACT."""
        for assignment in self.assignments:
            for expr in postorder(assignment.body):
                if isinstance(expr, Op) and expr.name in ROUNDING_OPS:
                    return expr.name, assignment.where
        return None
