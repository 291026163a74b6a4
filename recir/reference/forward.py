"""The meaning of a node (IR_SPEC 6.10.3)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from recir import ir
from recir.fpmode import ieee_mode
from recir.reference.blocks import Block, cover, in_order, is_computed
from recir.reference.primitives import VALUES, Array

Tensors = dict[str, np.ndarray]
Functions = Mapping[str, Callable[..., Array]]  # the value of each primitive


class Sliceable(ABC):
    """A weight that is too large to copy. It gives the values in a box, as an array would."""

    shape: tuple[int, ...]

    @abstractmethod
    def __getitem__(self, slices: Any) -> np.ndarray: ...


def init(
    node: ir.Node,
    weights: Mapping[str, Any],
    dtype: DTypeLike = np.float32,
    functions: Functions = VALUES,
) -> Tensors:
    """The state before the first token."""
    with quiet_ieee():
        scope = Scope(shaped(node.weights, weights, dtype), dtype, functions)
        state = {
            tensor.name: np.zeros(tensor.shape, dtype_of(tensor, dtype)) for tensor in node.states
        }
        return state | scope.assign_all(node.init)


def step(
    node: ir.Node,
    weights: Mapping[str, Any],
    state: Mapping[str, Any],
    inputs: Sequence[Any],
    dtype: DTypeLike = np.float32,
    functions: Functions = VALUES,
) -> Tensors:
    """Every let, new state tensor and part of one token, and its readout, by local name."""
    with quiet_ieee():
        scope = token_scope(node, weights, state, inputs, dtype, functions)
        computed = scope.assign_lets(node.lets) | scope.assign_all(node.updates)
        outputs = scope.assign_all(node.parts or [node.readout])
        if node.parts:
            row = np.concatenate([part.ravel() for part in outputs.values()])
            outputs[node.readout.target.name] = row
        return computed | outputs


def run(
    node: ir.Node,
    weights: Mapping[str, Any],
    state: Mapping[str, Any],
    inputs: Sequence[Any],
    dtype: DTypeLike = np.float32,
) -> tuple[np.ndarray, Tensors]:
    """The `[T, w]` output rows and the final state. `state` is left as it is."""
    with quiet_ieee():
        weights = shaped(node.weights, weights, dtype)
        current = {name: array.copy() for name, array in shaped(node.states, state, dtype).items()}
    rows = np.empty((len(inputs[0]), node.readout.target.numel), dtype)
    for row, *token in zip(rows, *inputs, strict=True):
        computed = step(node, weights, current, token, dtype)
        row[:] = computed[node.readout.target.name].ravel()
        current = {name: computed[name] for name in current}
    return rows, current


def tabulate(indices: tuple[ir.Index, ...], body: ir.Expr) -> np.ndarray:
    """The float32 values, over `indices`, of an expression that reads no tensor."""
    with quiet_ieee():
        return Scope({}, np.float32).compute(ir.Tensor("", indices), body)


@contextmanager
def quiet_ieee() -> Iterator[None]:
    with ieee_mode(), np.errstate(all="ignore"):
        yield


def dtype_of(tensor: ir.Tensor, floats: DTypeLike) -> DTypeLike:
    return np.int64 if tensor.is_integer else floats


def shaped(
    tensors: Iterable[ir.Tensor], arrays: Mapping[str, Any], dtype: DTypeLike
) -> dict[str, Any]:
    """A `Sliceable` stays as it is."""
    given = ((tensor, arrays[tensor.name]) for tensor in tensors)
    return {
        t.name: x
        if isinstance(x, Sliceable)
        else np.ascontiguousarray(x, dtype_of(t, dtype)).reshape(t.shape)
        for t, x in given
    }


def added(total: np.ndarray, terms: np.ndarray, is_ours: bool = False) -> np.ndarray:
    """`total` plus each term in turn. The terms are overwritten if they are ours."""
    terms = np.array(terms, order="C", copy=None if is_ours else True)
    np.add(total, terms[:1], out=terms[:1])
    if total.size == 1:
        return np.add.accumulate(terms)[-1, ...]
    # NumPy reorders a sum only along the axis that lies last in memory.
    return np.add.reduce(terms, 0, initial=-np.zeros((), terms.dtype))


def token_scope(
    node: ir.Node,
    weights: Mapping[str, Any],
    state: Mapping[str, Any],
    inputs: Sequence[Any],
    dtype: DTypeLike,
    functions: Functions = VALUES,
) -> Scope:
    rows = {tensor.name: row for tensor, row in zip(node.inputs, inputs, strict=True)}
    given = shaped(node.inputs, rows, dtype) | shaped(node.weights, weights, dtype)
    return Scope(given | shaped(node.states, state, dtype), dtype, functions)


class Scope:
    """The tensors that a body reads."""

    def __init__(self, tensors: Tensors, dtype: DTypeLike, functions: Functions = VALUES) -> None:
        self.tensors, self._functions = tensors, functions
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def assign_all(self, assignments: Iterable[ir.Assignment]) -> Tensors:
        """Computes all the targets, and only then lets bodies see them."""
        new = {a.target.name: self.compute(a.target, a.body) for a in assignments}
        self.tensors |= new
        return new

    def assign_lets(self, lets: Sequence[ir.Assignment]) -> Tensors:
        new = {
            let.target.name: np.zeros(let.target.shape, dtype_of(let.target, self.dtype))
            for let in lets
        }
        self.tensors |= new
        for let, at in in_order(lets):
            for block in cover(let.target.indices, let.body, at):
                block.part_of(new[let.target.name])[...] = self.evaluate(let.body, block)[let.body]
        return new

    def compute(self, target: ir.Tensor, body: ir.Expr) -> np.ndarray:
        result = np.empty(target.shape, dtype_of(target, self.dtype))
        for block in cover(target.indices, body):
            block.part_of(result)[...] = self.evaluate(body, block)[body]
        return result

    def evaluate(self, body: ir.Expr, block: Block) -> dict[ir.Expr, Array]:
        """The value of each expression in `body`, operands first, but of none in a reduction."""
        values: dict[ir.Expr, Array] = {}
        for expr in _outside_reductions(body):
            if isinstance(expr, ir.Op) and expr.name == "float":
                values[expr] = values[expr.args[0]].astype(self.dtype)
            elif isinstance(expr, ir.Op):
                values[expr] = self._functions[expr.name](*(values[arg] for arg in expr.args))
            elif isinstance(expr, ir.Read):
                values[expr] = self._read(expr, block, values)
            elif isinstance(expr, ir.Const):
                values[expr] = self.dtype.type(expr.value)
            elif isinstance(expr, ir.Integer):
                values[expr] = np.int64(expr.value)
            elif isinstance(expr, ir.Sum):
                values[expr] = self._sum(expr, block)
            elif isinstance(expr, ir.Extreme):
                best, winner = self.extreme(expr, block)
                values[expr] = winner.astype(self.dtype) if expr.name == "argmax" else best
            elif isinstance(expr, ir.IndexValue):
                values[expr] = block.values_of(expr.index).astype(self.dtype)
        return values

    def extreme(self, expr: ir.Extreme, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The winning term, and the value of the index there."""
        shape = block.shape_of(expr.free)
        best, winner = None, np.zeros(shape, np.int64)
        for span, terms in self.terms(expr, block):
            field = np.concatenate([terms[:1] if best is None else best[None], terms])
            if field.dtype.kind == "i":
                scores = ~field if expr.name == "minof" else field
            else:
                scores = -field if expr.name == "minof" else field.copy()
                # np.argmax takes the first of equals, and the first NaN, which may only lead.
                scores[1:][np.isnan(terms)] = -np.inf
            place = np.argmax(scores, axis=0, keepdims=True)
            best = np.take_along_axis(field, place, 0)[0, ...]
            winner = np.where(place[0] > 0, span.start + place[0] - 1, winner)
        assert best is not None
        return best, winner

    def terms(self, expr: ir.Reduction, block: Block) -> Iterator[tuple[range, np.ndarray]]:
        """Runs of the index, each with its terms along a first axis."""
        shape = block.shape_of(expr.free)
        for inner in block.terms_of(expr):
            span, values = inner.spans[expr.index], self.evaluate(expr.body, inner)[expr.body]
            whole = (len(span), *shape)
            yield span, values if np.shape(values) == whole else np.broadcast_to(values, whole)

    def _read(self, read: ir.Read, block: Block, values: Mapping[ir.Expr, Array]) -> Array:
        tensor = self.tensors[read.tensor]
        if isinstance(tensor, Sliceable):
            box = block.box(read, tensor.shape, values)
            corner = zip(read.subscripts, box, strict=True)
            read = ir.Read(read.tensor, tuple(at.plus(-part.start) for at, part in corner))
            tensor = tensor[box]
        if is_computed(read):
            positions, inside = block.picks(read, tensor.shape, values)
            return np.where(inside, tensor.take(positions), tensor.dtype.type(0))
        window = block.window(read, tensor)
        shape = block.shape_of(read.free)
        if window and window[1].shape == shape:
            return window[1]
        padded = np.zeros(shape, tensor.dtype)
        if window:
            padded[window[0]] = window[1]
        return padded

    def _sum(self, expr: ir.Sum, block: Block) -> Array:
        total = np.zeros(block.shape_of(expr.free), np.int8)  # it takes the terms' type
        is_new = isinstance(expr.body, ir.Op) and expr.body.name == "mul"
        for _, terms in self.terms(expr, block):
            total = added(total.astype(terms.dtype), terms, is_new and terms.flags.writeable)
        return total


@lru_cache(maxsize=4096)
def _outside_reductions(body: ir.Expr) -> tuple[ir.Expr, ...]:
    return tuple(ir.postorder(body, stop=lambda expr: isinstance(expr, ir.Reduction)))
