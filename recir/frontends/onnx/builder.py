"""The array operations that every op is lowered to: maps, reductions, lookups and guards."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeGuard

import numpy as np

from recir.compiler.limbs import limbs_of
from recir.frontends.onnx import integers, reads
from recir.frontends.onnx.definitions import OF_LIMBS, ProgramWriter
from recir.frontends.onnx.inlining import CONDITION, results_of
from recir.frontends.onnx.integers import Bounds
from recir.frontends.onnx.program import (
    A,
    B,
    Inlined,
    Shape,
    Value,
    compact,
    constant,
    is_constant,
)
from recir.ir import Expr, Node
from recir.ir.functions import atleast, literal, where

_LANES = 16
_LONG_SUM = 64
_LARGE = 1024  # elements
_EMPTY = {"sum": 0.0, "maxof": -math.inf, "minof": math.inf, "argmax": 0.0}


class ArrayBuilder(ProgramWriter):
    """Chooses the loops of each operation, and copies operands that would be slow to read."""

    def __init__(self) -> None:
        super().__init__()
        self._conditions: list[Value] = []

    def exact(self, whole: np.ndarray) -> Value:
        """Integer constants of any size."""
        numbers = np.asarray(whole).astype(np.int64)
        bounds = int(numbers.min()), int(numbers.max())
        if integers.fits_float(bounds):
            return constant(numbers)
        return self.map(OF_LIMBS, *map(constant, limbs_of(numbers)), bounds=bounds)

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
        """Reduces by `maxof` or `minof`, and gives NaN if any term is NaN."""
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
