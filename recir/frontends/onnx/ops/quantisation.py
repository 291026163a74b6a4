"""Quantisation, and products of quantised tensors, which are sums of integers.

A dequantised tensor remembers its codes, so a product finds them behind any movement of data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import LOWERINGS, Live, OpCall, Refused, UnsupportedOp, lowers
from recir.frontends.onnx.integers import Bounds, bounds_of_type, lies_within
from recir.frontends.onnx.ops.integers import wrapped
from recir.frontends.onnx.program import (
    A,
    B,
    C,
    D,
    IdTensor,
    K,
    M,
    N,
    Quantised,
    Value,
    compact,
    constant,
    is_constant,
)
from recir.ir import Expr, Integer, Op
from recir.ir.functions import maximum, minimum, where

ELEMENTWISE = frozenset(["DequantizeLinear", "QuantizeLinear"])

_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, ties to even
_CENTRED: Bounds = (-255, 255)
_LEAST_TERMS = 8  # of a sum, and results for each element; with fewer, floats are as quick
_LEAST_RESULTS = 32  # for each element whose code has to be found again


def _rounded(x: Expr) -> Expr:
    return x + _ROUNDER - _ROUNDER


def _clamped(x: Expr, bounds: Bounds) -> Expr:
    """An integer, in the form from which the compiler can tell its bounds."""
    return Op("int", maximum(minimum(x, bounds[1]), bounds[0]))


def _coded(builder: ArrayBuilder, x: Value, scale: Value, zero: Value, bounds: Bounds) -> Value:
    return builder.map(_clamped(_rounded(A / B) + C, bounds), x, scale, zero, bounds=bounds)


def spread(call: OpCall, values: np.ndarray) -> np.ndarray:
    """A scale or a zero point, in a shape that broadcasts to the first operand's."""
    shape = call.operands[0].shape
    if block := call.attributes.get("block_size"):
        return values.take(np.arange(shape[call.axis()]) // block, call.axis())
    return values.reshape((-1, *[1] * (len(shape) - 1 - call.axis())) if values.size > 1 else ())


def _parameters(call: OpCall) -> tuple[Value, Value]:
    zero = call.optional(2)
    return spread(call, call.value(1)), constant(0) if zero is None else spread(call, zero)


@lowers("QuantizeLinear")
def _quantise(call: OpCall) -> Value:
    dtype = call.dtypes[0]
    if dtype is None or dtype.kind not in "iu":
        raise UnsupportedOp(f"to {dtype}")
    builder, x, (scale, zero) = call.builder, call.value(0), _parameters(call)
    known = _codes_of(builder, x, x.ndim) if x.ndim else None
    bounds = bounds_of_type(dtype)
    is_alike = known and _is_same(known.zero, zero) and _is_same(known.scale, scale)
    if known and is_alike and lies_within(builder.program.bounds(known.codes), bounds):
        return known.codes  # it was only moved since it was dequantised
    return _coded(builder, x, scale, zero, bounds)


def _is_same(first: Value | None, second: Value) -> bool:
    return (
        first is not None and first.size == second.size == 1 and first.tobytes() == second.tobytes()
    )


@lowers("DequantizeLinear")
def _dequantise(call: OpCall) -> Value:
    scale, zero = _parameters(call)
    if call.operands[0].dtype.name in ("int8", "uint8"):
        return _remembered(call.builder, Quantised(call.value(0), zero, scale))
    return call.builder.map((A - B) * C, call.value(0), zero, scale)


def _remembered(builder: ArrayBuilder, parts: Quantised) -> Value:
    codes, zero, scale, _ = parts
    if scale is None:
        found = builder.map(K - M, codes, zero)
    else:
        found = builder.map((A - B) * C, codes, zero, scale)
    own = compact(found)
    for tensor in builder.program.sources(own) if own.size else ():
        first = tuple(map(slice, own.shape))
        laid_out = (
            None if x is None else np.broadcast_to(x, found.shape)[first] for x in parts[:3]
        )
        tensor.quantised = Quantised(*laid_out)  # type: ignore[arg-type]
    return found


def dynamic_codes(builder: ArrayBuilder, x: Value, axes: Sequence[int]) -> Quantised:
    """Unsigned bytes that span 0 and the values along these axes."""
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    low, high = (
        np.expand_dims(builder.reduce(reducer, A, [rows], len(axes)), tuple(axes))
        for reducer in ("minof", "maxof")
    )
    low = builder.map(minimum(A, 0), low)
    span = maximum(B, 0) - A
    scale = builder.map(where(span, span / 255, 1), low, high)
    zero = builder.map(_rounded(minimum(maximum(-A / B, 0), 255)), low, scale, bounds=(0, 255))
    return Quantised(_coded(builder, x, scale, zero, (0, 255)), zero, scale)


@lowers("DynamicQuantizeLinear")
def _quantise_dynamically(call: OpCall) -> list[Value]:
    x = call.value(0)
    codes, zero, scale, _ = dynamic_codes(call.builder, x, range(x.ndim))
    assert scale is not None
    return [codes, scale.reshape(()), zero.reshape(())]


@lowers("MatMulInteger", "ConvInteger")
def _integer_product(call: OpCall) -> Value:
    builder, operands = call.builder, []
    for place in (0, 1):
        codes, zero = call.value(place), call.optional(place + 2)
        if zero is None or zero.size == 1:
            zero = constant(0) if zero is None else zero.reshape(())
        elif call.op == "ConvInteger" and not place:
            raise Refused("has several zero points for its input")
        elif zero.ndim == 1 and (call.op == "ConvInteger" or not place):
            zero = zero.reshape(-1, *[1] * (1 if call.op == "MatMulInteger" else codes.ndim - 1))
        centred = _remembered(builder, Quantised(codes, zero, None))
        operands.append(Live(centred, np.dtype(np.int32)))
    with builder.on_integers():
        found = LOWERINGS[call.op.removesuffix("Integer")](replace(call, operands=[*operands]))
    assert isinstance(found, np.ndarray)
    return wrapped(builder, found, np.dtype(np.int32))


def dot(builder: ArrayBuilder, first: Value, second: Value, axes: int = 1) -> Value:
    """`builder.dot`, as a sum of integers if both sides are quantised."""
    sides = [compact(side) for side in np.broadcast_arrays(first, second)] if _any(builder) else []
    shape = np.broadcast_shapes(first.shape, second.shape)
    for x, w in sorted([sides, sides[::-1]] if sides else [], key=lambda p: -p[1].size):
        weights = _codes_of(builder, w, axes)
        if weights is None or not math.prod(shape):
            continue
        reuse, terms = math.prod(shape) // x.size, max(shape[-axes:])
        is_long = min(reuse, terms) >= _LEAST_TERMS
        if weights.is_dynamic:
            ranged = [k for k in range(x.ndim) if w.shape[k] == 1 or k >= x.ndim - axes]
            x = _remembered(builder, dynamic_codes(builder, x, ranged))
        if is_long and (found := _centred(builder, x, axes, reuse >= _LEAST_RESULTS)):
            return np.broadcast_to(_product(builder, *found, weights, shape, axes), shape[:-axes])
        if weights.is_dynamic:
            return builder.dot(np.broadcast_to(w, shape), x, axes)
    return builder.dot(first, second, axes)


def _any(builder: ArrayBuilder) -> bool:
    return any(tensor.quantised for tensor in builder.program.variables)


def _source_of(builder: ArrayBuilder, value: Value) -> IdTensor | None:
    """The one quantised tensor that it reads, apart from padding."""
    sources = [source for source in builder.program.sources(value) if source.base]
    return sources[0] if len(sources) == 1 and sources[0].quantised else None


def _seen_as(part: Value, source: IdTensor, ids: Value) -> Value:
    """What lies in `part` at the places of those elements of the source."""
    if compact(part).size == 1:
        return part.flat[:1].reshape((1,) * ids.ndim)
    return compact(part.reshape(-1)[np.maximum(ids - source.base, 0)])


def _codes_of(builder: ArrayBuilder, value: Value, axes: int) -> Quantised | None:
    """The codes behind a value, if all terms of a sum have one zero point and one scale."""
    source = _source_of(builder, value)
    if source is None or source.quantised is None or not value.all():
        return None
    *parts, is_dynamic = source.quantised
    codes, zero, scale = (None if x is None else _seen_as(x, source, value) for x in parts)
    assert codes is not None and zero is not None
    if any(x is not None and math.prod(x.shape[-axes:]) > 1 for x in (zero, scale)):
        return None
    return Quantised(np.broadcast_to(codes, value.shape), zero, scale, is_dynamic)


def _centred(
    builder: ArrayBuilder, value: Value, axes: int, may_divide: bool
) -> tuple[Value, Value | None] | None:
    """A value's codes less their zero point, as integers, and their scale."""
    source = _source_of(builder, value)
    if source is not None and source.quantised is not None:
        codes, zero, scale, _ = source.quantised
        scale = None if scale is None else _seen_as(scale, source, value)
        if scale is not None and math.prod(scale.shape[-axes:]) > 1:
            return None
        whole = builder.map(K - M, codes, zero)
        return np.where(value > 0, _seen_as(whole, source, value), 0), scale
    scale = _common_scale(builder, value) if may_divide else None
    if scale is None:
        return None
    return builder.map(_clamped(_rounded(A / B), _CENTRED), value, scale, bounds=_CENTRED), scale


def _common_scale(builder: ArrayBuilder, value: Value) -> Value | None:
    """The one scale of the quantised tensors that it holds copies of, as a history does."""
    program, scales = builder.program, []
    waiting, seen = program.sources(value), set[IdTensor]()
    while waiting:
        tensor = waiting.pop()
        if tensor.base and tensor not in seen:
            seen.add(tensor)
            if tensor.quantised and tensor.quantised.scale is not None:
                scales.append(compact(tensor.quantised.scale))
            elif (copied := _copied_by(tensor)) is None:
                return None
            else:
                waiting += program.sources(copied)
    is_one = all(x.size == 1 and x.tobytes() == scales[0].tobytes() for x in scales)
    return scales[0].reshape(()) if scales and is_one and program.is_static(scales[0]) else None


def _copied_by(tensor: IdTensor) -> Value | None:
    definition = tensor.definition
    if tensor.start or not definition or definition.formula is not A or definition.reducer:
        return None
    return None if is_constant(definition.operands[0]) else definition.operands[0]


def _product(
    builder: ArrayBuilder,
    x: Value,
    scale: Value | None,
    weights: Quantised,
    shape: tuple[int, ...],
    axes: int,
) -> Value:
    """The weights' zero point comes out of the sum, which leaves them unsigned bytes."""
    least = Integer(min(0, (builder.program.bounds(weights.codes) or (0, 0))[0]))
    longest = len(shape) - axes + int(np.argmax(shape[-axes:]))
    spread_out = (
        np.broadcast_to(v, (*v.shape[:-axes], *shape[-axes:])) for v in (x, weights.codes)
    )
    x, codes = (np.moveaxis(v, longest, -1) for v in spread_out)

    def outer(part: Value) -> Value:
        return part.reshape(part.shape[: max(part.ndim - axes, 0)])

    with builder.on_integers():
        sums = builder.reduce("sum", K * (M - least), [x, codes], axes)
        parts = sums, builder.reduce("sum", A, [x], axes), outer(weights.zero)
    exact = K - M * (N - least)
    if scale is None or weights.scale is None:
        return builder.map(exact, *parts)
    factor = builder.map(A * B, outer(scale), outer(weights.scale))
    return builder.map(Op("float", exact) * D, *parts, factor)
