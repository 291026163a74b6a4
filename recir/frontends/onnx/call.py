"""One node of a graph with its operands, as the lowering of its op sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.integers import EXACT
from recir.frontends.onnx.program import Shape, Value, constant
from recir.frontends.onnx.weights import fixed, ids_of

UNFINISHED = "the final state of a recurrence over another length than the input's"


@dataclass(frozen=True)
class Live:
    """A tensor of the graph that is known only at run time."""

    ids: Value
    dtype: np.dtype
    # In a sequence graph, what makes this depend on where the sequence ends.
    final: str = ""

    @property
    def shape(self) -> Shape:
        return self.ids.shape


class UnsupportedOp(Exception):
    """A form of an op that recir lacks. The message completes the op's name: `with dropout`."""


class Refused(Exception):
    """A node that cannot be lowered as it stands. The message completes the node's name."""

    def __init__(self, message: str, culprit: str = "") -> None:
        super().__init__(message)
        self.culprit = culprit  # an earlier node, if that is the one to name


@dataclass
class OpCall:
    """An operand is a `Live`, a constant array, a list of these, or None if it is left out."""

    builder: ArrayBuilder
    node: onnx.NodeProto
    opset: int
    operands: list[Any]
    attributes: dict[str, Any]  # with the defaults of the op's schema
    shapes: list[Shape | None] = field(default_factory=list)  # of the results, by inference
    dtypes: list[np.dtype | None] = field(default_factory=list)

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def shape(self) -> Shape:
        """The shape of the first result."""
        if self.shapes[0] is None:
            raise UnsupportedOp("with a shape that depends on the data")
        return self.shapes[0]

    def operand(self, place: int) -> Any:
        return self.operands[place] if place < len(self.operands) else None

    def value(self, place: int) -> Value:
        return exact_value(self.builder, self.operands[place])

    def optional(self, place: int) -> Value | None:
        return None if self.operand(place) is None else self.value(place)

    def fixed(self, place: int) -> np.ndarray | None:
        """An operand that has to be a constant."""
        found = self.operand(place)
        if found is not None and not isinstance(found, np.ndarray):
            raise UnsupportedOp(f"with operand {place} known only at run time")
        return fixed(found)

    def integers(self, name: str, place: int) -> list[int] | None:
        """What is an attribute in early opsets and an operand in later ones."""
        found = self.attributes.get(name, self.fixed(place))
        return None if found is None else [int(number) for number in np.ravel(found)]

    def choice(self, name: str, known: Collection[str]) -> Any:
        """An attribute that has to be one of some words."""
        if (word := self.attributes[name]) not in known:
            raise UnsupportedOp(f"with {name} {word!r}")
        return word

    def axis(self) -> int:
        return axis_of(self.attributes["axis"], len(self.operands[0].shape))

    def wants(self, place: int) -> bool:
        return place < len(self.node.output) and bool(self.node.output[place])


Lowering = Callable[[OpCall], Value | Sequence[Value | None]]
LOWERINGS: dict[str, Lowering] = {}


def lowers(*ops: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def final_of(operands: Iterable[Any]) -> str:
    """The `Live.final` of a result that is computed from these operands."""
    finals = [o.final for o in operands if isinstance(o, Live) and o.final]
    return UNFINISHED if UNFINISHED in finals else next(iter(finals), "")


def value_of(operand: Live | np.ndarray) -> Value:
    if isinstance(operand, Live):
        return operand.ids
    if _is_long(operand):
        raise UnsupportedOp("with an integer constant beyond 2^24")
    return constant(operand) if (ids := ids_of(operand)) is None else ids


def exact_value(builder: ArrayBuilder, operand: Live | np.ndarray) -> Value:
    """The value of an operand, which is exact even for integers that a float32 would round."""
    return builder.exact(operand) if _is_long(operand) else value_of(operand)  # type: ignore[arg-type]


def _is_long(operand: Live | np.ndarray) -> bool:
    if isinstance(operand, Live) or operand.dtype.kind not in "iu" or ids_of(operand) is not None:
        return False
    return bool(operand.size) and max(int(operand.max()), -int(operand.min())) > EXACT


@dataclass(frozen=True)
class Unknown:
    """What follows from a node that could not be lowered. It lets the walk find further faults."""

    live: bool


def is_fixed(operand: Any) -> bool:
    if isinstance(operand, list):
        return all(map(is_fixed, operand))
    return operand is None or isinstance(operand, np.ndarray)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Refused(f"names axis {axis} of a tensor with {rank} dimensions")
    return axis % rank
