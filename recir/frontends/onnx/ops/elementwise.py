"""Arithmetic, comparisons and activations. True is 1 and false is 0."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import LOWERINGS, OpCall, UnsupportedOp, lowers
from recir.frontends.onnx.ops import integers, quantisation
from recir.frontends.onnx.program import (
    A,
    B,
    C,
    Value,
    compact,
    constant,
    filled,
    is_constant,
    placeholder,
)
from recir.ir import Expr
from recir.ir.functions import (
    atleast,
    cos,
    erf,
    exp,
    floor,
    literal,
    log,
    log1p,
    maximum,
    minimum,
    relu,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)

_SOFTPLUS = relu(A) + log1p(exp(-abs(A)))
_COSH = 0.5 * exp(abs(A)) + 0.5 * exp(-abs(A))
IS_NONZERO = 1 - atleast(A, 0) * atleast(0, A)

# These stand for the attributes of the same names.
ALPHA, BETA, _GAMMA, _LAMBD, _BIAS, _POSITIVE, _NEGATIVE = map(
    placeholder, ["alpha", "beta", "gamma", "lambd", "bias", "detect_positive", "detect_negative"]
)
FORMULAS = {
    "Abs": abs(A),
    "Acosh": where(A - 1e38, log(A) + 0.69314718, log(A + sqrt(A - 1) * sqrt(A + 1))),
    "Add": A + B,
    "And": A * B,
    "Atanh": 0.5 * (log1p(A) - log1p(-A)),
    "Ceil": -floor(-A),
    "Celu": where(A, A, ALPHA * (exp(A / ALPHA) - 1)),
    "Cos": cos(A),
    "Cosh": _COSH,
    "Div": A / B,
    "Elu": where(A, A, ALPHA * (exp(A) - 1)),
    "Equal": atleast(A, B) * atleast(B, A),
    "Erf": erf(A),
    "Exp": exp(A),
    "Expm1": tanh(0.5 * A) * (exp(A) + 1),
    "Floor": floor(A),
    "Greater": where(A - B, 1, 0),
    "GreaterOrEqual": atleast(A, B),
    "HardSigmoid": maximum(0, minimum(1, ALPHA * A + BETA)),
    "HardSwish": A * maximum(0, minimum(1, A / 6 + 0.5)),
    "IsInf": _POSITIVE * atleast(A, math.inf) + _NEGATIVE * atleast(-A, math.inf),
    "IsNaN": 1 - atleast(A, A),
    "LeakyRelu": where(A, A, ALPHA * A),
    "Less": where(B - A, 1, 0),
    "LessOrEqual": atleast(B, A),
    "Log": log(A),
    "Log1p": log1p(A),
    "Mish": A * tanh(_SOFTPLUS),
    "Mul": A * B,
    "Neg": -A,
    "Not": 1 - A,
    "Or": maximum(A, B),
    "PRelu": where(A, A, B * A),
    "Reciprocal": 1 / A,
    "Relu": maximum(0, A),  # `relu` would make 0 of NaN
    "Selu": _GAMMA * where(A, A, ALPHA * (exp(A) - 1)),
    "Shrink": where(A - _LAMBD, A - _BIAS, where(-_LAMBD - A, A + _BIAS, 0)),
    "Sigmoid": sigmoid(A),
    "Sign": where(A, 1, where(-A, -1, A)),
    "Sin": sin(A),
    "Sinh": tanh(A) * _COSH,
    "Softplus": _SOFTPLUS,
    "Softsign": A / (1 + abs(A)),
    "Sqrt": sqrt(A),
    "Sub": A - B,
    "Swish": A * sigmoid(ALPHA * A),
    "Tan": sin(A) / cos(A),
    "Tanh": tanh(A),
    "ThresholdedRelu": where(A - ALPHA, A, 0),
    "Where": where(A, B, C),
    "Xor": abs(A - B),
}
_POWERS = {
    -1.0: 1 / A,
    -0.5: 1 / sqrt(A),
    0.5: sqrt(A),
    1.0: A,
    2.0: A * A,
    3.0: A * A * A,
}
# Unlike `max` and `min`, these keep a NaN on either side.
FOLDS = {
    "Max": where(B - A, B, where(atleast(B, B), A, B)),
    "Min": where(A - B, B, where(atleast(B, B), A, B)),
    "Sum": A + B,
    "Mean": A + B,
}
HALVES = {"float16": (11, 16), "bfloat16": (8, 128)}  # the digits, and the exponent of overflow
# atan(t) / t as a polynomial in t^2, by Chebyshev interpolation on [0, 1].
_ATAN = [0.99999998, -0.33333037, 0.19991872, -0.14197798, 0.10618371, -0.074568548]
_ATAN += [0.042137623, -0.015731249, 0.0027662835]


def with_attributes(formula: Expr, attributes: Mapping[str, float]) -> Expr:
    return filled(formula, {name: literal(value) for name, value in attributes.items()})


@lowers(*FORMULAS)
def _formula(call: OpCall) -> Value:
    formula = with_attributes(FORMULAS[call.op], call.attributes)
    return call.builder.map(formula, *map(call.value, range(len(call.operands))))


@lowers(*FOLDS)
def _fold(call: OpCall) -> Value:
    result = call.value(0)
    for place in range(1, len(call.operands)):
        result = call.builder.map(FOLDS[call.op], result, call.value(place))
    return call.builder.map(A / len(call.operands), result) if call.op == "Mean" else result


def _with_sign_of_first(magnitude: Expr) -> Expr:
    return where(A, magnitude, where(-A, -magnitude, A))


def _fmod(builder: ArrayBuilder, x: Value, y: Value) -> Value:
    """C's `fmod`, by long division with three bits a step. Each subtraction is exact."""
    known = np.abs(y[np.isfinite(y) & (y != 0)]) if is_constant(y) else np.array(2**-149)
    steps = math.ceil((128 - math.log2(known.min(initial=1))) / 3)
    shape = np.broadcast_shapes(x.shape, y.shape)
    if not math.prod(shape):
        return np.zeros(shape, np.int64)
    with builder.inner(steps, [builder.map(abs(A), np.broadcast_to(x, shape))]) as (rest,):
        root = builder.at_step(constant(2.0 ** np.arange(steps)[::-1]))  # its cube may overflow
        divisor, less = builder.map(abs(A) * B * B * B, y, root), A
        for multiple in (4 * B, 2 * B, B):
            less -= where(atleast(less, multiple), multiple, 0)
        builder.assign(rest, builder.map(less, rest.ids().reshape(shape), divisor))
    signed = where(abs(B), where(math.inf - abs(A), _with_sign_of_first(C), math.nan), math.nan)
    return builder.map(signed, x, y, builder.steps(rest, steps, shape)[-1, ...])


@lowers("Mod")
def _mod(call: OpCall) -> Value:
    x, y, each = call.value(0), call.value(1), call.builder.map
    rest = _fmod(call.builder, x, y)
    if call.attributes["fmod"]:
        return rest
    return each(where(where(B, -A, A), A + B, A), rest, y)  # it takes the divisor's sign


@lowers("Pow")
def _pow(call: OpCall) -> Value:
    """An exponent with a formula of its own is part of the graph, and no weight."""
    given = call.operands[1]
    only = compact(np.asarray(given)) if isinstance(given, np.ndarray) else np.empty(0)
    special = _POWERS.get(only.item()) if only.size == 1 else None
    exponent = constant(given) if special else call.value(1)
    return call.builder.map(special or A**B, call.value(0), exponent)


@lowers("Clip")
def _clip(call: OpCall) -> Value:
    x = call.value(0)
    for place, name in ((1, "min"), (2, "max")):
        bound = constant(call.attributes[name]) if name in call.attributes else call.optional(place)
        if bound is not None:
            x = call.builder.map(maximum(B, A) if name == "min" else minimum(B, A), x, bound)
    return x


@lowers("Round")
def _round(call: OpCall) -> Value:
    x = call.value(0)
    tie = where(atleast(A - B, 0.5), B - 2 * floor(B / 2), 0)
    below = call.builder.map(floor(A), x)
    return call.builder.map(where(abs(A) - 0.5, B + where(A - B - 0.5, 1, tie), 0 * A), x, below)


@lowers("Gelu")
def _gelu(call: OpCall) -> Value:
    by_tanh = tanh(0.7978846 * (A + 0.044715 * A * A * A))
    step = (
        by_tanh if call.choice("approximate", ("none", "tanh")) == "tanh" else erf(A * 0.70710678)
    )
    return call.builder.map(0.5 * A * (1 + step), call.value(0))


@lowers("Asinh")
def _asinh(call: OpCall) -> Value:
    small = log1p(abs(A) + A * A / (1 + sqrt(1 + A * A)))
    size = where(abs(A) - 1e9, log(abs(A)) + 0.69314718, small)
    return call.builder.map(where(-A, -1, 1) * size, call.value(0))


def _atan(builder: ArrayBuilder, x: Value) -> Value:
    folded = builder.map(minimum(abs(A), 1 / abs(A)), x)
    series = literal(_ATAN[-1])
    for coefficient in _ATAN[-2::-1]:
        series = series * B + coefficient
    angle = builder.map(A * series, folded, builder.map(A * A, folded))
    return builder.map(where(-A, -1, 1) * where(abs(A) - 1, math.pi / 2 - B, B), x, angle)


@lowers("Atan", "Asin", "Acos")
def _arc(call: OpCall) -> Value:
    builder, x = call.builder, call.value(0)
    if call.op == "Acos":
        half = _atan(builder, builder.map(sqrt((1 - A) / (1 + A)), x))
        return builder.map(2 * A, half)
    tangent = x if call.op == "Atan" else builder.map(A / sqrt((1 - A) * (1 + A)), x)
    return _atan(builder, tangent)


def _narrowed(builder: ArrayBuilder, x: Value, digits: int, exponent: int) -> Value:
    """The nearest float of so many binary digits, ties to even. 2^exponent is its overflow."""
    size, least_normal = abs(A), 2.0 ** (2 - exponent)
    scale = builder.map(where(size - 1, 2**-32, 1), x)  # so that the product below is finite
    spread = size * B * (2 ** (24 - digits) + 1)
    normal = (spread - (spread - size * B)) / B  # Veltkamp's splitting
    shift = least_normal * 2 ** (24 - digits)  # its last place is that of the subnormals
    rounded = builder.map(where(least_normal - size, (size + shift) - shift, normal), x, scale)
    overflow = 2.0**exponent * (1 - 2.0 ** -(digits + 1))
    return builder.map(_with_sign_of_first(where(overflow - size, B, math.inf)), x, rounded)


@lowers("Cast")
def _cast(call: OpCall) -> Value:
    target = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(call.attributes["to"]))
    source = call.operands[0].dtype
    if target.kind == "b" and source.kind != "b":
        return call.builder.map(IS_NONZERO, call.value(0))
    x = call.value(0)
    if target.kind in "iu" or source.kind in "iu":
        x = integers.cast(call.builder, x, source, target)
    if target.name in HALVES and source.kind != "b" and source != target:
        return _narrowed(call.builder, x, *HALVES[target.name])
    return x


@lowers("Dropout")
def _dropout(call: OpCall) -> list[Value]:
    ratio, training = call.operand(1), call.fixed(2)
    if training and not (isinstance(ratio, np.ndarray) and ratio == 0):
        raise UnsupportedOp("in training mode")
    return [call.value(0), np.ones(call.value(0).shape, np.float32)]


# These round once at most, so NumPy gives the same bits for them on every machine.
EXACT = frozenset(["Add", "Cast", "Ceil", "Clip", "Div", "Floor", "Mul", "Neg", "Sqrt", "Sub"])
ELEMENTWISE = frozenset(op for op, how in LOWERINGS.items() if how.__module__ == __name__)
ELEMENTWISE |= integers.ELEMENTWISE | quantisation.ELEMENTWISE
