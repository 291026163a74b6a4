"""Adds tensors and their definitions to an array program, in the recurrence that is open."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from recir.compiler.limbs import LIMB_BITS, limbs_of
from recir.frontends.onnx import integers
from recir.frontends.onnx.integers import Bounds
from recir.frontends.onnx.program import (
    A,
    ArrayProgram,
    Definition,
    IdTensor,
    K,
    M,
    N,
    Role,
    Shape,
    Steps,
    Value,
    compact,
    constant,
    content_of,
    is_constant,
)
from recir.frontends.onnx.weights import Initializer, Weight, ids_of
from recir.ir import Expr, Integer

OF_LIMBS = K + M * Integer(2**LIMB_BITS) + N * Integer(2 ** (2 * LIMB_BITS))


class ProgramWriter:
    """Writes each definition with the loops that it is given. Equal lets are written once."""

    def __init__(self) -> None:
        self.program = ArrayProgram()
        self.label = ""  # the graph's name for what is being built
        self._steps = self.program.token
        self._known: dict[tuple, IdTensor] = {}
        self._typed: Callable[[Expr], Expr] = lambda formula: formula

    def weight(self, initializer: Initializer) -> Weight:
        """Floats, or integers that a float32 holds."""
        values = initializer.values
        tensor = self.program.variable("weight", values.shape, initializer.name)
        tensor.values = values
        if values.dtype.kind in "iu":
            low, high = integers.bounds_of_type(values.dtype)
            tensor.bounds = max(low, 1 - integers.EXACT), min(high, integers.EXACT - 1)
        return Weight.of(values, tensor.ids(), frozenset([initializer]))

    @contextmanager
    def on_integers(self, is_unsigned: bool = False) -> Iterator[None]:
        """Inside, a formula for floats stands for the same arithmetic on integers."""
        outer, self._typed = self._typed, lambda f: integers.on_integers(f, is_unsigned)
        try:
            yield
        finally:
            self._typed = outer

    def ids(self, value: Value) -> Value:
        """The value as ids, so that it can be mixed with others."""
        if not is_constant(value):
            return value
        values = compact(value)
        if not values.any():
            return np.zeros(value.shape, np.int64)
        tensor = self.program.variable("constant", values.shape, self.label)
        tensor.values = values
        return np.broadcast_to(tensor.ids(), value.shape)

    def joined(self, values: Sequence[Value], axis: int = 0) -> Value:
        if not all(map(is_constant, values)):
            values = [self.ids(value) for value in values]
        return np.concatenate(values, axis)

    def state(self, shape: Shape, start: Value | None = None) -> IdTensor:
        """A state of the token. `start` is a constant of any type, which may be a `Weight`."""
        tensor = self.program.variable("state", shape, self.label)
        formula, operands = (A, []) if start is None else self._started(start)
        if any(operand.any() for operand in operands):
            tensor.start = self._definition(tensor, formula, operands, self.program.token)
            tensor.is_integer = integers.is_integer(formula)
        self.program.token.states.append(tensor)
        return tensor

    def assign(self, tensor: IdTensor, value: Value) -> None:
        """Gives a state its update, or an output its value."""
        fitted = value.reshape(tensor.dims)
        tensor.definition = self._definition(tensor, A, [fitted], self._steps)

    @contextmanager
    def inner(self, length: int, starts: Sequence[Value]) -> Iterator[list[IdTensor]]:
        """Opens an inner recurrence, and yields its states."""
        outer, known = self._steps, self._known
        steps = Steps((*outer.lengths, length))
        for start in starts:
            tensor = self._variable("carried", start.shape)
            tensor.start = self._definition(tensor, A, [start.reshape(tensor.dims)], outer)
            steps.states.append(tensor)
        self._steps, self._known = steps, dict(known)
        try:
            yield steps.states
        finally:
            self._steps, self._known = outer, known
        outer.lets.append(steps)

    def at_step(self, sequence: Value) -> Value:
        """The row of `sequence` for the current step of the inner recurrence."""
        tensor = self._variable("let", sequence.shape[1:])
        self._define(tensor, A, [sequence.reshape(len(sequence), *tensor.dims)])
        return tensor.ids().reshape(sequence.shape[1:])

    def recorded(self, value: Value) -> IdTensor:
        """A let of the current step that holds `value`, for `steps`."""
        tensor = self._variable("let", value.shape)
        self._define(tensor, A, [value.reshape(tensor.dims)])
        return tensor

    def steps(self, inner: IdTensor, length: int, shape: Shape) -> Value:
        """What a tensor of a finished inner recurrence held after each step."""
        tensor = self.program.variable("steps", (length, *inner.dims), inner.label)
        tensor.inner, tensor.bounds = inner, inner.bounds
        return tensor.ids().reshape(length, *shape)

    def _whole(self, value: Value) -> IdTensor:
        """A tensor that has exactly its shape and its elements, as floats if they fit."""
        for source in self.program.sources(value)[:1]:
            is_usable = source.role != "constant" and not source.is_integer
            if is_usable and np.array_equal(value, source.ids()):
                return source
        tensor = self.program.variable("let", value.shape, self.label)
        self._define(tensor, A, [value], may_be_static=True)
        return tensor

    def _started(self, start: np.ndarray) -> tuple[Expr, list[Value]]:
        """A start may read weights, but nothing that is computed from them."""
        ids = ids_of(start)
        if ids is not None and all(s.values is not None for s in self.program.sources(ids)):
            return A, [ids]
        numbers = constant(start)
        if start.dtype.kind in "iu" and np.abs(numbers).max(initial=0) >= integers.EXACT:
            return OF_LIMBS, list(map(constant, limbs_of(np.asarray(start).astype(np.int64))))
        return A, [numbers]

    def _variable(self, role: Role, shape: Shape) -> IdTensor:
        return self.program.variable(role, tuple(size for size in shape if size != 1), self.label)

    def _let(
        self,
        dims: Shape,
        formula: Expr,
        operands: list[Value],
        reducer: str = "",
        reduced: Shape = (),
        bounds: Bounds | None = None,
    ) -> Value:
        formula = formula if formula is A and reducer in ("", "at") else self._typed(formula)
        key = (dims, formula, reducer, reduced, bounds, *map(content_of, operands))
        if key not in self._known:
            self._known[key] = tensor = self.program.variable("let", dims, self.label)
            tensor.bounds = bounds
            self._define(tensor, formula, operands, reducer, reduced, reducer != "at")
        return self._known[key].ids()

    def _define(
        self,
        tensor: IdTensor,
        formula: Expr,
        operands: list[Value],
        reducer: str = "",
        reduced: Shape = (),
        may_be_static: bool = False,
    ) -> None:
        """What is static is defined once, outside any inner recurrence."""
        tensor.bounds = tensor.bounds or self._bounds(formula, operands, reducer, reduced)
        is_integer = integers.is_integer(formula) and reducer != "argmax"
        if may_be_static and (not is_integer or integers.fits_float(tensor.bounds)):
            tensor.is_static = all(map(self.program.is_static, operands))
        tensor.is_integer = is_integer and not tensor.is_static
        steps = self.program.token if tensor.is_static else self._steps
        tensor.definition = self._definition(tensor, formula, operands, steps, reducer, reduced)
        steps.lets.append(tensor)

    def _bounds(
        self, formula: Expr, operands: list[Value], reducer: str, reduced: Shape
    ) -> Bounds | None:
        count = math.prod(reduced)
        if reducer == "argmax":
            return 0, count - 1
        is_integer = integers.is_integer(formula)
        if not is_integer and (reducer == "sum" or integers.moved_by(formula) is None):
            return None
        found = integers.bounds_of(formula, list(map(self.program.bounds, operands)))
        if found and reducer == "sum":
            return integers.wrapped((found[0] * count, found[1] * count))
        return integers.joined([found, (0, 0)]) if reducer == "at" else found

    def _definition(
        self,
        tensor: IdTensor,
        formula: Expr,
        operands: list[Value],
        steps: Steps,
        reducer: str = "",
        reduced: Shape = (),
    ) -> Definition:
        rank = len(steps.lengths) + len(tensor.dims) + len(reduced)
        for operand in operands:
            self.program.afford(operand.shape)
        ranked = [o.reshape((1,) * (rank - o.ndim) + o.shape) for o in operands]
        return Definition(tensor, formula, ranked, steps, reducer, reduced)
