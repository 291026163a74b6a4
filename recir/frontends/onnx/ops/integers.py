"""Ops on integers. Each is exact and wraps round in its type, or else a guard fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import LOWERINGS, OpCall, UnsupportedOp, lowers
from recir.frontends.onnx.integers import (
    EXACT,
    INT64,
    ONE,
    ZERO,
    NotWhole,
    bounds_of_type,
    fits_float,
    halved,
    less,
    lies_within,
    quotient,
)
from recir.frontends.onnx.program import A, IdTensor, K, M, N, Value, compact, is_constant
from recir.ir import Integer, Op
from recir.ir.functions import atleast, floor, literal, where

# These ops use their formulas for floats. Those in `_SIGNED` have no form for a uint64.
_AS_FLOATS = {"Abs", "Add", "Clip", "Max", "Min", "Mul", "Neg", "PRelu", "Relu", "Sign", "Sub"}
_AS_FLOATS |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "CumProd", "CumSum"}
_AS_FLOATS |= {"ReduceL1", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
_AS_FLOATS |= {"Einsum", "Gemm", "MatMul", "Scatter", "ScatterElements", "ScatterND"}
_SIGNED = {"ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK"}
# The standard computes these in floats, and truncates the result.
_IN_FLOATS = {"Erf", "Pow", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "Resize", "Shrink"}
_BITWISE = {
    "BitwiseAnd": Op("bitand", K, M),
    "BitwiseNot": Integer(-1) - K,
    "BitwiseOr": Op("bitor", K, M),
    "BitwiseXor": Op("bitxor", K, M),
}
_MOST_EXPONENT = 2**16


def lowered(call: OpCall) -> Sequence[Value | None]:
    """The results of an op whose first operand holds integers."""
    op, builder, is_unsigned = call.op, call.builder, _is_unsigned(call)
    if op in _SIGNED and is_unsigned:
        raise UnsupportedOp("of uint64")
    if op in _OWN:
        found = _OWN[op](call)
    elif op in _IN_FLOATS:
        found = _in_floats(call)
    elif op in _AS_FLOATS or op in _SIGNED:
        try:
            with builder.on_integers(is_unsigned):
                found = LOWERINGS[op](call)
        except NotWhole:
            raise UnsupportedOp("of integers, with a factor that is not whole") from None
    else:
        found = LOWERINGS[op](call)
        if op not in (*_BITWISE, "BitShift"):
            return found if isinstance(found, Sequence) else [found]
    first, *rest = found if isinstance(found, Sequence) else [found]
    dtype = call.dtypes[0] or call.operands[0].dtype
    assert first is not None
    return [first if dtype.kind == "b" else wrapped(builder, first, dtype), *rest]


def wrapped(builder: ArrayBuilder, value: Value, dtype: np.dtype) -> Value:
    low, high = bounds = bounds_of_type(dtype)
    if bounds == INT64 or lies_within(builder.program.bounds(value), bounds):
        return value
    return builder.map(Op("bitand", K - Integer(low), Integer(high - low)) + Integer(low), value)


def cast(builder: ArrayBuilder, x: Value, source: np.dtype, target: np.dtype) -> Value:
    """Casts a number to an integer, or an integer to a float32."""
    if target.kind in "iu":
        if source.kind == "b":
            return builder.map(Op("less", literal(0), A), x)
        if source.kind in "iu":
            return wrapped(builder, x, target)
        upper = where(atleast(A, 2.0**63), Op("int", A - 2.0**64), K)
        return wrapped(builder, builder.map(upper if target == np.uint64 else K, x), target)
    if source.itemsize < 4 or lies_within(
        builder.program.bounds(x), (0 if source == np.uint64 else -EXACT, EXACT)
    ):
        return x
    upper = 2 * Op("float", Op("bitor", halved(K), Op("bitand", K, ONE)))  # it rounds alike
    signed = Op("float", K)
    return builder.map(where(less(K, ZERO), upper, signed) if source == np.uint64 else signed, x)


def require_whole(builder: ArrayBuilder, given: IdTensor, dtype: np.dtype) -> None:
    """Guards an input, which comes as floats. A larger one may have been rounded."""
    least, most = bounds_of_type(dtype)
    low, high = 0 if dtype.kind == "u" else max(least, -EXACT), min(most, EXACT)
    holds = atleast(A, low) * atleast(high, A) * atleast(floor(A), A)
    message = f"the input {given.label!r} takes only whole numbers from {low:,} to {high:,}"
    builder.require(holds, [given.ids()], message)
    given.bounds = low, high


def require_float(builder: ArrayBuilder, dtype: np.dtype, value: Value, what: str) -> None:
    """Guards integers that are to be used as floats."""
    bounds, is_unsigned = builder.program.bounds(value), dtype == np.uint64
    if dtype.itemsize > 2 and not lies_within(bounds, (0 if is_unsigned else -EXACT, EXACT)):
        is_exact = Op("equal", Op("int", Op("float", K)), K)
        holds = where(less(K, ZERO), ZERO, is_exact) if is_unsigned else is_exact
        builder.require(holds, [value], f"{what} has an integer that a float32 cannot hold")


def _is_unsigned(call: OpCall) -> bool:
    return bool(call.operands[0].dtype == np.uint64)


def _in_floats(call: OpCall) -> Value:
    builder, what = call.builder, repr(call.builder.label)
    require_float(builder, call.operands[0].dtype, call.value(0), f"the operand of {what}")
    found = LOWERINGS[call.op](call)
    assert isinstance(found, np.ndarray)
    if not fits_float(builder.program.bounds(found)):
        message = f"{what} is computed in float32, and its result is beyond 2^24"
        builder.require(atleast(EXACT, abs(A)), [found], message)
    return builder.map(K, found, bounds=(-EXACT, EXACT))


def _divided(call: OpCall) -> Value:
    builder, x, y = call.builder, call.value(0), call.value(1)
    (least, _), (low, high) = (builder.program.bounds(each) or INT64 for each in (x, y))
    if not (y.all() if is_constant(y) else low > 0 or high < 0):
        builder.require(ONE - Op("equal", K, ZERO), [y], f"{builder.label!r} divides by zero")
    is_floored = call.op == "Mod" and not call.attributes["fmod"] and not _is_unsigned(call)
    if is_floored or min(least, low) >= 0:
        return builder.map(K / M if call.op == "Div" else Op("mod", K, M), x, y)
    whole = quotient(K, M, _is_unsigned(call))
    if call.op == "Div":
        return builder.map(whole, x, y)
    largest = min(max(-low, high), INT64[1])
    bounds = None if _is_unsigned(call) and low < 0 else (-largest, largest)
    return builder.map(K - whole * M, x, y, bounds=bounds)


def _power(call: OpCall) -> Value:
    """A power of integers, by squaring if it has one constant whole exponent."""
    builder, given = call.builder, call.operands[1]
    only = compact(call.fixed(1)) if isinstance(given, np.ndarray) else np.empty(0)  # type: ignore[arg-type]
    if only.size != 1 or only.item() not in range(_MOST_EXPONENT):
        return _in_floats(call)
    result = np.ones(call.shape, np.float32)
    for bit in f"{int(only.item()):b}":
        result = builder.map(K * K * M if bit == "1" else K * K, result, call.value(0))
    return result


@lowers(*_BITWISE)
def _bitwise(call: OpCall) -> Value:
    return call.builder.map(_BITWISE[call.op], *map(call.value, range(len(call.operands))))


@lowers("BitShift")
def _shift(call: OpCall) -> Value:
    """Shifts by a product or a quotient. Beyond the width, or below 0, only a sign is left."""
    builder, x, by, dtype = call.builder, call.value(0), call.value(1), call.operands[0].dtype
    is_left, width = call.choice("direction", ("LEFT", "RIGHT")) == "LEFT", 8 * dtype.itemsize
    most = width - (dtype.kind == "i" and not is_left)
    # An int64 cannot hold the divisor 2^63, so 64 bits are halved first.
    is_halved = not is_left and width == 64
    powers = np.array([2**k >> is_halved for k in range(width)] + [0], np.uint64)
    if is_constant(by):
        factor = builder.exact(powers[np.where(by < 0, most, np.minimum(by, most)).astype(int)])
    else:
        place = builder.map(where(less(K, Integer(most), True), K, Integer(most)), by)
        factor = builder.lookup(builder.exact(powers), place)
    if is_halved:
        half = halved(K) if _is_unsigned(call) else K / Integer(2)
        return builder.map(where(Op("equal", N, ZERO), K, half / M), x, factor, by)
    return builder.map(K * M if is_left else K / M, x, factor)


_OWN: dict[str, Callable[[OpCall], Value | Sequence[Value | None]]] = {
    "Div": _divided,
    "Mod": _divided,
    "Pow": _power,
}
ELEMENTWISE = frozenset([*_BITWISE, "BitShift"])
