"""The few kinds of definition that every op is lowered to."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeGuard

import numpy as np

from recir.compiler.limbs import LIMB_BITS, limbs_of
from recir.frontends.onnx import integers, reads
from recir.frontends.onnx.inlining import CONDITION, results_of
from recir.frontends.onnx.integers import Bounds
from recir.frontends.onnx.program import (
    A,
    ArrayProgram,
    B,
    Definition,
    IdTensor,
    Inlined,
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
from recir.ir import Expr, Integer, Node
from recir.ir.functions import atleast, literal, where

_LANES = 16
_LONG_SUM = 64
_LARGE = 1024  # elements
_OF_LIMBS = K + M * Integer(2**LIMB_BITS) + N * Integer(2 ** (2 * LIMB_BITS))
_EMPTY = {"sum": 0.0, "maxof": -math.inf, "minof": math.inf, "argmax": 0.0}


class ArrayBuilder:
    def __init__(self) -> None:
        self.program = ArrayProgram()
        self.label = ""  # the graph's name for what is being built
        self._steps = self.program.token
        self._known: dict[tuple, IdTensor] = {}
        self._typed: Callable[[Expr], Expr] = lambda formula: formula
        self._conditions: list[Value] = []

    def weight(self, initializer: Initializer) -> Weight:
        """Floats, or integers that a float32 holds."""
        values = initializer.values
        tensor = self.program.variable("weight", values.shape, initializer.name)
        tensor.values = values
        if values.dtype.kind in "iu":
            low, high = integers.bounds_of_type(values.dtype)
            tensor.bounds = max(low, 1 - integers.EXACT), min(high, integers.EXACT - 1)
        return Weight.of(values, tensor.ids(), frozenset([initializer]))

    def exact(self, whole: np.ndarray) -> Value:
        """Integer constants of any size."""
        numbers = np.asarray(whole).astype(np.int64)
        bounds = int(numbers.min()), int(numbers.max())
        if integers.fits_float(bounds):
            return constant(numbers)
        return self.map(_OF_LIMBS, *map(constant, limbs_of(numbers)), bounds=bounds)

    @contextmanager
    def on_integers(self, is_unsigned: bool = False) -> Iterator[None]:
        """Inside, a formula for floats stands for the same arithmetic on integers."""
        outer, self._typed = self._typed, lambda f: integers.on_integers(f, is_unsigned)
        try:
            yield
        finally:
            self._typed = outer

    @contextmanager
    def assuming(self, condition: Value) -> Iterator[None]:
        """Inside, a guard can fail only while this scalar is positive."""
        self._conditions.append(condition)
        try:
            yield
        finally:
            self._conditions.pop()

    def require(self, formula: Expr, operands: Sequence[Value], message: str) -> None:
        """Adds a guard. The formula has to be 1 for every element, and is 0 otherwise."""
        holds = compact(self.map(formula, *operands))
        if holds.size:
            holds = self.reduce("minof", A, [holds], holds.ndim)
            for condition in self._conditions:
                holds = self.map(where(A, B, 1), condition, holds)
            self.program.guards.append(tensor := self.recorded(holds))
            tensor.guard = message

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

    def map(self, formula: Expr, *operands: Value, bounds: Bounds | None = None) -> Value:
        """Element by element, with broadcasting. With `bounds`, the results are whole numbers."""
        shape, aligned = _aligned(operands)
        if not math.prod(shape):
            return np.zeros(shape, np.int64)
        own = np.broadcast_shapes(*(operand.shape for operand in aligned))
        aligned = [self.untangled(operand) for operand in aligned]
        dims, _, aligned = self._factored(aligned, len(shape), ())
        return np.broadcast_to(self._let(dims, formula, aligned, bounds=bounds).reshape(own), shape)

    def add(self, first: Value, second: Value | None) -> Value:
        if second is None:
            return first
        if is_constant(first) and is_constant(second):
            return constant(first + second)
        if is_constant(second) and not second.any():
            return np.broadcast_to(first, np.broadcast_shapes(first.shape, second.shape))
        return self.map(A + B, first, second)

    def copy(self, value: Value, whole: Collection[int] = ()) -> Value:
        """The value in a tensor of its own, which has every axis of it that is longer than 1."""
        if not value.size:
            return value
        whole = range(value.ndim) if self._interleaves(value) else whole
        dims, _, operands = self._factored([value], value.ndim, whole)
        return self._let(dims, A, operands).reshape(value.shape)

    def untangled(self, value: Value) -> Value:
        """A copy if the value is interleaved, since whatever read it would run in short loops."""
        return self.copy(value) if self._interleaves(value) else value

    def dot(self, first: Value, second: Value, axes: int = 1) -> Value:
        """The sum of products over the last axes, without the terms that are all padding."""
        shape, operands = _aligned((first, second))
        for axis in range(len(shape) - axes, len(shape)):
            for operand in [o for o in operands if not is_constant(o) and o.shape[axis] > 1]:
                used = np.flatnonzero(np.moveaxis(operand, axis, 0).reshape(shape[axis], -1).any(1))
                if used.size and operand.shape[axis] == shape[axis]:
                    span = (slice(None),) * axis + (slice(used[0], used[-1] + 1),)
                    operands = [o[span] if o.shape[axis] > 1 else o for o in operands]
                    shape = (*shape[:axis], used[-1] + 1 - used[0], *shape[axis + 1 :])
                    break
        # With the longest sum innermost, a convolution is a matrix product for each tap.
        free = len(shape) - axes
        order = [*range(free), *sorted(range(free, len(shape)), key=shape.__getitem__)]
        spread = [np.broadcast_to(operand, shape).transpose(order) for operand in operands]
        return self.reduce("sum", A * B, spread, axes)

    def reduce(self, reducer: str, formula: Expr, operands: Sequence[Value], axes: int) -> Value:
        """Runs `reducer` over the last axes of the formula. `argmax` takes one axis."""
        shape, aligned = _aligned(operands)
        free = len(shape) - axes
        if not math.prod(shape):
            return np.full(shape[:free], _EMPTY[reducer], np.float32)
        own = np.broadcast_shapes(*(operand.shape[:free] for operand in aligned))
        whole = [free] if reducer == "argmax" else []
        for operand in (o for o in aligned if not is_constant(o)):
            # Joining the results costs less than joining a large operand, such as cached keys.
            if operand.size < max(_LARGE, 2 * math.prod(own)):
                continue
            join = reads.fit(self.program, operand)
            if _is_cut(join) and join.position.axis < free and reads.is_plain(join):
                halves = _halves(aligned, join, shape)
                parts = [self.reduce(reducer, formula, half, axes) for half in halves]
                return np.broadcast_to(self.joined(parts, join.position.axis), shape[:free])
        aligned = [
            o if self._is_simple(o, free if reducer == "sum" else o.ndim) else self.copy(o, whole)
            for o in aligned
        ]
        dims, reduced, aligned = self._factored(aligned, free, whole, shape[free:])
        if not reduced:
            found = self._let(dims, literal(0) if reducer == "argmax" else formula, aligned)
        else:
            found = self._reduced(reducer, formula, aligned, dims, reduced)
        return np.broadcast_to(found.reshape(own), shape[:free])

    def extreme(self, reducer: str, formula: Expr, operands: Sequence[Value], axes: int) -> Value:
        """Like `reduce` by `maxof` or `minof`, but NaN if any term is."""
        has_nan = self.reduce("maxof", 1 - atleast(formula, formula), operands, axes)
        found = self.reduce(reducer, formula, operands, axes)
        return self.map(where(A, math.nan, B), has_nan, found)

    def viewed(
        self, value: Value, view: Callable[[Value], Value], axes: int, whole: Collection[int]
    ) -> Value:
        """`view(value)`, for a sum over its last axes; of a copy, if that is simpler to read."""
        found = view(value)
        if self._is_simple(found, found.ndim - axes):
            return found
        # A dilated window takes a few rows of a long cache, and the others need no copy.
        seen = np.isin(value, compact(found))
        others = ({*range(value.ndim)} - {axis} for axis in range(value.ndim))
        part = np.ix_(*(seen.any(tuple(rest)) for rest in others))
        if 2 * value[part].size <= value.size:
            sparse = np.zeros_like(value)
            sparse[part] = self.copy(value[part], whole)
            if self._is_simple(found := view(sparse), found.ndim - axes):
                return found
        return view(self.copy(value, whole))

    def paddable(self, value: Value, axes: Collection[int]) -> Value:
        """The value, or a copy of it, such that zeros around `axes` are reads out of range."""
        long = [axis for axis in axes if value.shape[axis] > 1]
        padded = np.pad(value, [(int(axis in long),) * 2 for axis in range(value.ndim)])
        parts = reads.parts_of(reads.fit(self.program, padded))
        if any(isinstance(part, reads.Join) and part.position.axis in long for part in parts):
            return self.copy(value, long)
        return value

    def lookup(self, table: Value, rows: Value) -> Value:
        """`table[rows]`, and +0 for a row that is out of range."""
        if is_constant(table):
            tensor = self.program.variable("table", table.shape, self.label)
            tensor.values, tensor.bounds = table, self.program.bounds(table)
        else:
            tensor = self._whole(table)
        shape = (*rows.shape, *table.shape[1:])
        first = tensor.ids()[0].reshape((1,) * rows.ndim + table.shape[1:])
        operands = [first, rows.reshape(rows.shape + (1,) * (table.ndim - 1))]
        return self._let(shape, A, operands, "at")

    def inlined(
        self, node: Node, given: Mapping[str, Value], streams: int, is_start: bool = False
    ) -> dict[str, Value]:
        """A node's new states and readouts, or its first states, for each of some streams."""
        for condition in self._conditions if node.guards else ():
            both = self.map(where(A, B, 0), condition, given.get(CONDITION, constant(1)))
            given = {**given, CONDITION: both}
        made = Inlined(node, is_start, {name: self._whole(x) for name, x in given.items()})
        for target in (result.target for result in results_of(node, is_start)):
            tensor = self.program.variable("let", (streams, *target.shape), self.label)
            made.results[target.name], tensor.inlined = tensor, made
        self._steps.lets.append(made)
        return {name: tensor.ids() for name, tensor in made.results.items()}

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
            return _OF_LIMBS, list(map(constant, limbs_of(np.asarray(start).astype(np.int64))))
        return A, [numbers]

    def _reduced(
        self, reducer: str, formula: Expr, operands: list[Value], dims: Shape, reduced: Shape
    ) -> Value:
        free = len(dims)
        for pattern in (reads.fit(self.program, o) for o in operands if not is_constant(o)):
            if reducer == "sum" and _is_cut(pattern) and pattern.position.axis >= free:
                halves = _halves(operands, pattern, (*dims, *reduced))
                return self.add(*(self.reduce("sum", formula, h, len(reduced)) for h in halves))
        # Few long sums would wait for each addition, so lanes take partial sums first.
        if reducer != "argmax" and math.prod(dims) < _LANES / 2 and math.prod(reduced) >= _LONG_SUM:
            lanes = max(n for n in range(1, _LANES + 1) if reduced[-1] % n == 0)
            if lanes > math.prod(dims):
                full = [np.broadcast_to(o, (*o.shape[:-1], reduced[-1])) for o in operands]
                folded = [np.moveaxis(o.reshape(*o.shape[:-1], -1, lanes), -1, free) for o in full]
                rest = (*reduced[:-1], reduced[-1] // lanes)
                partial = self._let((*dims, lanes), formula, folded, reducer, rest)
                return self._let(dims, A, [partial], reducer, (lanes,))
        return self._let(dims, formula, operands, reducer, reduced)

    def _interleaves(self, value: Value) -> bool:
        return (
            not is_constant(value)
            and bool(value.size)
            and reads.interleaves(reads.fit(self.program, value))
        )

    def _is_simple(self, value: Value, free: int) -> bool:
        """Whether it is one read, or two that a sum over the axes from `free` on takes in turn."""
        if is_constant(value) or not value.size:
            return True
        pattern = reads.fit(self.program, value)
        if isinstance(pattern, reads.Join):
            return reads.is_plain(pattern) and pattern.position.axis >= free
        return not isinstance(pattern, reads.Overlay)

    def _factored(
        self, operands: list[Value], free: int, whole: Collection[int], reduced: Shape = ()
    ) -> tuple[Shape, Shape, list[Value]]:
        """The free and the reduced loops that read the operands most plainly, and the operands."""
        shape = (*np.broadcast_shapes(*(o.shape[:free] for o in operands)), *reduced)
        patterns = [reads.fit(self.program, o) for o in operands if not is_constant(o)]
        groups = [
            [] if size == 1 else [size] if axis in whole else reads.factors(patterns, axis, size)
            for axis, size in enumerate(shape)
        ]
        reshaped = [
            o.reshape([min(n, own) for own, ns in zip(o.shape, groups, strict=True) for n in ns])
            for o in operands
        ]
        dims, rest = (
            tuple(n for ns in part for n in ns) for part in (groups[:free], groups[free:])
        )
        return dims, rest, reshaped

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


def _aligned(operands: Sequence[Value]) -> tuple[Shape, list[Value]]:
    """Their common shape, and the operands at its rank, each as small as broadcasting allows."""
    shape = np.broadcast_shapes(*(np.shape(operand) for operand in operands))
    ranked = (np.asarray(o).reshape((1,) * (len(shape) - o.ndim) + o.shape) for o in operands)
    return shape, [compact(operand) for operand in ranked]


def _is_cut(pattern: reads.Pattern) -> TypeGuard[reads.Join]:
    return isinstance(pattern, reads.Join) and not pattern.position.steps


def _halves(operands: list[Value], join: reads.Join, shape: Shape) -> Iterator[tuple[Value, ...]]:
    """The operands on each side of the join, at the full shape."""
    spread = (np.broadcast_to(operand, shape) for operand in operands)
    return zip(*(np.split(o, [join.cut], join.position.axis) for o in spread), strict=True)
