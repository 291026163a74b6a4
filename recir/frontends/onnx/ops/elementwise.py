"""Arithmetic, comparisons and activations. True is 1 and false is 0."""

from __future__ import annotations

import numpy as np
import onnx

from recir.frontends.onnx.builder import Builder
from recir.frontends.onnx.call import LOWERINGS, Call, Unsupported, lowers
from recir.frontends.onnx.program import Value, compact, constant, is_constant
from recir.frontends.onnx.writer import number

_SOFTPLUS = "relu({0}) + log1p(exp(-abs({0})))"
_COSH = "0.5 * exp(abs({0})) + 0.5 * exp(-abs({0}))"
_TRUNCATED = "where({0}, floor({0}), 0 - floor(-{0}))"
_EQUAL = "atleast({0}, {1}) * atleast({1}, {0})"

# A name in braces is an attribute.
FORMULAS = {
    "Abs": "abs({0})",
    "Acosh": "log({0} + sqrt({0} - 1) * sqrt({0} + 1))",
    "Add": "{0} + {1}",
    "And": "{0} * {1}",
    "Atanh": "0.5 * (log1p({0}) - log1p(-{0}))",
    "Ceil": "-floor(-{0})",
    "Celu": "where({0}, {0}, {alpha} * (exp({0} / {alpha}) - 1))",
    "Cos": "cos({0})",
    "Cosh": _COSH,
    "Elu": "where({0}, {0}, {alpha} * (exp({0}) - 1))",
    "Equal": _EQUAL,
    "Erf": "erf({0})",
    "Exp": "exp({0})",
    "Expm1": "tanh(0.5 * {0}) * (exp({0}) + 1)",
    "Floor": "floor({0})",
    "Greater": "where({0} - {1}, 1, 0)",
    "GreaterOrEqual": "atleast({0}, {1})",
    "HardSigmoid": "max(0, min(1, {alpha} * {0} + {beta}))",
    "HardSwish": "{0} * max(0, min(1, {0} / 6 + 0.5))",
    "IsInf": "{detect_positive} * atleast({0}, inf) + {detect_negative} * atleast(-{0}, inf)",
    "IsNaN": "1 - atleast({0}, {0})",
    "LeakyRelu": "where({0}, {0}, {alpha} * {0})",
    "Less": "where({1} - {0}, 1, 0)",
    "LessOrEqual": "atleast({1}, {0})",
    "Log": "log({0})",
    "Log1p": "log1p({0})",
    "Mish": f"{{0}} * tanh({_SOFTPLUS})",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Not": "1 - {0}",
    "Or": "max({0}, {1})",
    "PRelu": "where({0}, {0}, {1} * {0})",
    "Reciprocal": "1 / {0}",
    "Relu": "relu({0})",
    "Selu": "{gamma} * where({0}, {0}, {alpha} * (exp({0}) - 1))",
    "Shrink": "where({0} - {lambd}, {0} - {bias}, where(-{lambd} - {0}, {0} + {bias}, 0))",
    "Sigmoid": "sigmoid({0})",
    "Sign": "where({0}, 1, where(-{0}, -1, {0}))",
    "Sin": "sin({0})",
    "Sinh": f"tanh({{0}}) * ({_COSH})",
    "Softplus": _SOFTPLUS,
    "Softsign": "{0} / (1 + abs({0}))",
    "Sqrt": "sqrt({0})",
    "Sub": "{0} - {1}",
    "Swish": "{0} * sigmoid({alpha} * {0})",
    "Tan": "sin({0}) / cos({0})",
    "Tanh": "tanh({0})",
    "ThresholdedRelu": "where({0} - {alpha}, {0}, 0)",
    "Where": "where({0}, {1}, {2})",
    "Xor": "abs({0} - {1})",
}
_POWERS = {
    -1.0: "1 / {0}",
    -0.5: "1 / sqrt({0})",
    0.5: "sqrt({0})",
    1.0: "{0}",
    2.0: "{0} * {0}",
    3.0: "{0} * {0} * {0}",
}
# Unlike `max` and `min`, these keep a NaN on either side.
_FOLDS = {
    "Max": "where({1} - {0}, {1}, where(atleast({1}, {1}), {0}, {1}))",
    "Min": "where({0} - {1}, {1}, where(atleast({1}, {1}), {0}, {1}))",
    "Sum": "{0} + {1}",
    "Mean": "{0} + {1}",
}
# atan(t) / t as a polynomial in t^2, by Chebyshev interpolation on [0, 1].
_ATAN = [0.99999998, -0.33333037, 0.19991872, -0.14197798, 0.10618371, -0.074568548]
_ATAN += [0.042137623, -0.015731249, 0.0027662835]


def filled(formula: str, attributes: dict[str, float]) -> str:
    numbers = {name: number(value) for name, value in attributes.items()}
    return formula.format("{0}", "{1}", "{2}", **numbers)


def _is_integral(call: Call) -> bool:
    return call.operands[0].dtype.kind in "iu"


@lowers(*FORMULAS)
def _formula(call: Call) -> Value:
    formula = filled(FORMULAS[call.op], call.attributes)
    return call.builder.map(formula, *map(call.value, range(len(call.operands))))


@lowers(*_FOLDS)
def _fold(call: Call) -> Value:
    result = call.value(0)
    for place in range(1, len(call.operands)):
        result = call.builder.map(_FOLDS[call.op], result, call.value(place))
    return (
        call.builder.map(f"{{0}} / {len(call.operands)}", result) if call.op == "Mean" else result
    )


@lowers("Div")
def _div(call: Call) -> Value:
    quotient = call.builder.map("{0} / {1}", call.value(0), call.value(1))
    return call.builder.map(_TRUNCATED, quotient) if _is_integral(call) else quotient


@lowers("Mod")
def _mod(call: Call) -> Value:
    x, y, each = call.value(0), call.value(1), call.builder.map
    whole = each(_TRUNCATED, each("{0} / {1}", x, y))
    rest = each("where(atleast({2}, 0) * atleast(0, {2}), {0}, {0} - {1} * {2})", x, y, whole)
    if call.attributes["fmod"]:
        return rest
    return each("where(-{0} * {1}, {0} + {1}, {0})", rest, y)  # it takes the divisor's sign


@lowers("Pow")
def _pow(call: Call) -> Value:
    base, exponent = call.value(0), call.value(1)
    only = compact(exponent)
    special = _POWERS.get(only.item()) if is_constant(only) and only.size == 1 else None
    power = call.builder.map(special or "{0} ^ {1}", base, exponent)
    return call.builder.map(_TRUNCATED, power) if _is_integral(call) else power


@lowers("Clip")
def _clip(call: Call) -> Value:
    x = call.value(0)
    for place, name in ((1, "min"), (2, "max")):
        bound = constant(call.attributes[name]) if name in call.attributes else call.optional(place)
        if bound is not None:
            x = call.builder.map("max({1}, {0})" if name == "min" else "min({1}, {0})", x, bound)
    return x


@lowers("Round")
def _round(call: Call) -> Value:
    x = call.value(0)
    tie = "where(atleast({0} - {1}, 0.5), {1} - 2 * floor({1} / 2), 0)"
    below = call.builder.map("floor({0})", x)
    return call.builder.map(f"{{1}} + where({{0}} - {{1}} - 0.5, 1, {tie})", x, below)


@lowers("Gelu")
def _gelu(call: Call) -> Value:
    by_tanh = "tanh(0.7978846 * ({0} + 0.044715 * {0} * {0} * {0}))"
    step = by_tanh if call.attributes["approximate"] == "tanh" else "erf({0} * 0.70710678)"
    return call.builder.map(f"0.5 * {{0}} * (1 + {step})", call.value(0))


@lowers("Asinh")
def _asinh(call: Call) -> Value:
    small = "log1p(abs({0}) + {0} * {0} / (1 + sqrt(1 + {0} * {0})))"
    size = f"where(abs({{0}}) - 1e9, log(abs({{0}})) + 0.69314718, {small})"
    return call.builder.map(f"where(-{{0}}, -1, 1) * {size}", call.value(0))


def _atan(builder: Builder, x: Value) -> Value:
    folded = builder.map("min(abs({0}), 1 / abs({0}))", x)
    series = number(_ATAN[-1])
    for coefficient in _ATAN[-2::-1]:
        series = f"({series} * {{1}} + {number(coefficient)})"
    angle = builder.map(f"{{0}} * {series}", folded, builder.map("{0} * {0}", folded))
    return builder.map("where(-{0}, -1, 1) * where(abs({0}) - 1, pi / 2 - {1}, {1})", x, angle)


@lowers("Atan", "Asin", "Acos")
def _arc(call: Call) -> Value:
    builder, x = call.builder, call.value(0)
    if call.op == "Acos":
        half = _atan(builder, builder.map("sqrt((1 - {0}) / (1 + {0}))", x))
        return builder.map("2 * {0}", half)
    tangent = x if call.op == "Atan" else builder.map("{0} / sqrt((1 - {0}) * (1 + {0}))", x)
    return _atan(builder, tangent)


@lowers("Cast")
def _cast(call: Call) -> Value:
    target = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(call.attributes["to"]))
    source = call.operands[0].dtype
    if target.kind == "b" and source.kind != "b":
        return call.builder.map("1 - atleast({0}, 0) * atleast(0, {0})", call.value(0))
    if target.kind in "iu" and source.kind not in "biu":
        return call.builder.map(_TRUNCATED, call.value(0))
    return call.value(0)


@lowers("Dropout")
def _dropout(call: Call) -> list[Value]:
    ratio, training = call.operand(1), call.fixed(2)
    if training and not (isinstance(ratio, np.ndarray) and ratio == 0):
        raise Unsupported("in training mode")
    return [call.value(0), np.ones(call.value(0).shape, np.float32)]


# These round once at most, so NumPy gives the same bits for them on every machine.
EXACT = frozenset(["Add", "Cast", "Ceil", "Clip", "Div", "Floor", "Mul", "Neg", "Sqrt", "Sub"])
ELEMENTWISE = frozenset(op for op, how in LOWERINGS.items() if how.__module__ == __name__)
