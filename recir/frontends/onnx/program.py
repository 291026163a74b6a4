"""What a graph is lowered to before `emission.py` builds its node.

Every element of every tensor has a number, its id, and id 0 is +0. A value is an array of ids, or
of float32 if it is a constant. So NumPy does all data movement at import, and `reads.py` turns
whatever arrangement of ids results back into subscripts.

A copy holds integers as floats where their bounds allow that. A formula says how it reads each
operand, and the emitter converts.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from recir.errors import LimitError
from recir.frontends.onnx import integers
from recir.frontends.onnx.integers import Bounds
from recir.frontends.onnx.weights import Initializer, fixed
from recir.ir import Expr, Node, Op, Read, rewrite

Value = np.ndarray
Shape = tuple[int, ...]
Role = Literal["constant", "table", "weight", "input", "state", "let", "carried", "steps", "output"]

LARGEST = 2**26  # elements of one value, each of which has an id of 8 bytes
_MOST_WORK = 2**30  # elements of all values together
_MOST_TENSORS = 2**16


def placeholder(name: str) -> Expr:
    return Read(name, ())


A, B, C, D = map(placeholder, "0123")  # the operands of a formula
K, M, N = (Op("int", operand) for operand in (A, B, C))  # the first three, read as integers


def filled(formula: Expr, values: Mapping[str, Expr]) -> Expr:
    """The formula with these values for the placeholders that they name."""
    return rewrite(formula, lambda e: values.get(e.tensor, e) if isinstance(e, Read) else e)


def is_constant(value: Value) -> bool:
    return value.dtype != np.int64


def constant(values: object) -> Value:
    with np.errstate(over="ignore"):
        return np.asarray(fixed(values)).astype(np.float32, copy=False)


def content_of(value: Value) -> tuple[Shape, str, bytes]:
    """Equal for equal values."""
    return value.shape, value.dtype.char, hashlib.sha256(np.ascontiguousarray(value).data).digest()


def compact(value: Value) -> Value:
    """The value with length 1 along each axis that it does not vary on."""
    bits = value if value.dtype != np.float32 else value.view(np.int32)
    for axis, size in enumerate(value.shape):
        first = (slice(None),) * axis + (slice(0, 1),)
        if size > 1 and (bits.strides[axis] == 0 or (bits == bits[first]).all()):
            value, bits = value[first], bits[first]
    return value


class Quantised(NamedTuple):
    """`(codes - zero) * scale`. The parts broadcast to a tensor's shape, and codes have 8 bits."""

    codes: Value
    zero: Value
    scale: Value | None  # None for integers
    is_dynamic: bool = False  # what it is multiplied with is to be quantised first


@dataclass(eq=False)
class IdTensor:
    """A tensor of the node, whose elements have the ids from `base` on.

    A `table` is a constant that is kept whole, and a `weight` is an initializer of the file.
    `carried` is the state of an inner recurrence, and `steps` is what `inner` held at each step.
    """

    role: Role
    dims: Shape
    base: int
    label: str
    values: Value | None = None
    inner: IdTensor | None = None
    # A let has one. A state has its start, if that is not zero, and its update.
    definition: Definition | None = None
    start: Definition | None = None
    is_static: bool = False  # it holds floats that follow from weights and constants alone
    bounds: Bounds | None = None  # if it is known to hold whole numbers
    is_integer: bool = False  # an int64; the emitter adds the tensors that such ones are moved to
    guard: str | None = None
    quantised: Quantised | None = None
    inlined: Inlined | None = None  # which computes it, in place of a definition

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def ids(self) -> Value:
        return np.arange(self.base, self.base + self.size, dtype=np.int64).reshape(self.dims)


@dataclass(eq=False)
class Definition:
    """How a tensor is computed.

    `formula` has `A` for the first operand, `B` for the second, and so on. An operand has an axis
    for each inner recurrence around it, then the target's, then those that `reducer` runs over, and
    has length 1 where it does not vary. The reducer `at` is a lookup: the second operand replaces
    the first subscript of the first.
    """

    target: IdTensor
    formula: Expr
    operands: list[Value]
    steps: Steps
    reducer: str = ""
    reduced: Shape = ()


@dataclass(eq=False)
class Inlined:
    """A token of another node, or its `init` bodies. Tensors go by that node's names."""

    node: Node
    is_start: bool
    given: dict[str, IdTensor]
    results: dict[str, IdTensor] = field(default_factory=dict)


@dataclass(eq=False)
class Steps:
    """One token, or one step of an inner recurrence."""

    lengths: Shape = ()
    lets: list[IdTensor | Inlined | Steps] = field(default_factory=list)
    states: list[IdTensor] = field(default_factory=list)


class ArrayProgram:
    def __init__(self) -> None:
        self.variables: list[IdTensor] = []
        self.token = Steps()
        self.inputs: list[IdTensor] = []
        self.outputs: list[IdTensor] = []
        self.kept: list[IdTensor] = []  # the graph's own states, which stay even if unread
        self.guards: list[IdTensor] = []
        self.initializers: list[Initializer] = []
        self.fitted: dict[tuple, Any] = {}  # what `reads.fit` has found, by content
        self._bases = np.zeros(_MOST_TENSORS, np.int64)
        self._next = self._work = 0
        self.variable("constant", (), "zero").values = constant(0)

    def variable(self, role: Role, dims: Shape, label: str) -> IdTensor:
        if len(self.variables) == _MOST_TENSORS:
            raise LimitError(f"the graph needs more than {_MOST_TENSORS:,} tensors")
        self.afford(dims)
        made = IdTensor(role, tuple(map(int, dims)), self._next, label)
        made.is_static = role in ("constant", "weight")
        self._bases[len(self.variables)] = self._next
        self.variables.append(made)
        self._next += max(made.size, 1)
        return made

    def afford(self, shape: Shape) -> None:
        """Called before a value of this shape is made."""
        size = math.prod(max(int(length), 1) for length in shape)
        if size > LARGEST:
            raise LimitError(f"a value of shape {list(shape)} has more than 2^26 elements")
        self.spend(size)

    def spend(self, elements: int) -> None:
        """Called before work that takes about as long as making that many elements."""
        self._work += elements
        if self._work > _MOST_WORK:
            raise LimitError("importing the graph would handle more than 2^30 elements")

    def owners(self, ids: Value) -> Value:
        """For each id, its tensor's place in `variables`."""
        return np.asarray(np.searchsorted(self._bases[: len(self.variables)], ids, "right") - 1)

    def sources(self, value: Value) -> list[IdTensor]:
        if is_constant(value) or not value.size:
            return []
        low, high = self.owners(np.array([value.min(), value.max()]))
        places = [low] if low == high else np.flatnonzero(np.bincount(self.owners(value).ravel()))
        return [self.variables[place] for place in places]

    def is_static(self, value: Value) -> bool:
        if is_constant(value) or not value.size:
            return True
        is_likely = self.variables[self.owners(np.asarray(value.max()))].is_static
        return is_likely and all(source.is_static for source in self.sources(value))

    def bounds(self, value: Value) -> Bounds | None:
        """The least and the greatest element, or None unless all are known to be whole."""
        sources = self.sources(value)
        parts = [source.bounds for source in sources if source.role != "constant"]
        if None not in parts and (not sources or len(parts) < len(sources)):
            numbers = value if is_constant(value) else self.constants_in(value)
            if not (np.isfinite(numbers) & (numbers == np.floor(numbers))).all():
                return None
            parts += [(int(numbers.min()), int(numbers.max()))] if numbers.size else []
        return integers.joined(parts)

    def constants_in(self, ids: Value) -> Value:
        """The elements that are constants, and 0 for the rest."""
        found = np.zeros(ids.shape, np.float32)
        for source in self.sources(ids):
            if source.role == "constant" and source.values is not None:
                inside = (ids >= source.base) & (ids < source.base + source.size)
                found[inside] = source.values.ravel()[ids[inside] - source.base]
        return found
