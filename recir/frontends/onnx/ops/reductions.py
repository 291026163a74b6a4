"""Reductions, softmax, the normalisations and running sums."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import OpCall, UnsupportedOp, axis_of, lowers
from recir.frontends.onnx.ops.movement import taken_along
from recir.frontends.onnx.program import (
    A,
    B,
    C,
    D,
    Value,
    constant,
    filled,
    is_constant,
    placeholder,
)
from recir.ir import Expr
from recir.ir.functions import atleast, exp, floor, literal, log, log1p, sqrt, where

# What is reduced, how, and what is then made of the result; `_COUNT` is the number of terms.
_COUNT = placeholder("count")
_REDUCTIONS = {
    "ReduceL1": (abs(A), "sum", A),
    "ReduceL2": (A * A, "sum", sqrt(A)),
    "ReduceLogSum": (A, "sum", log(A)),
    "ReduceMax": (A, "maxof", A),
    "ReduceMean": (A, "sum", A / _COUNT),
    "ReduceMin": (A, "minof", A),
    "ReduceSum": (A, "sum", A),
    "ReduceSumSquare": (A * A, "sum", A),
    "GlobalAveragePool": (A, "sum", A / _COUNT),
    "GlobalMaxPool": (A, "maxof", A),
}
REDUCTIONS = (*_REDUCTIONS, "ReduceLogSumExp", "ReduceProd", "GlobalLpPool", "ArgMax", "ArgMin")
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
NORMALISATIONS = (
    "LayerNormalization",
    "RMSNormalization",
    "InstanceNormalization",
    "GroupNormalization",
)


def axes_of(call: OpCall) -> list[int]:
    """The axes of the first operand along which the op mixes elements."""
    rank = len(call.operands[0].shape)
    if call.op.startswith("Global") or call.op == "InstanceNormalization":
        return list(range(2, rank))
    if call.op in ("GroupNormalization", "LRN"):
        return list(range(1, rank)) if call.op == "GroupNormalization" else [1]
    if call.op.startswith("Cum"):
        return [axis_of(axis, rank) for axis in call.integers("axis", 1) or []]
    if call.op in NORMALISATIONS or (call.op in SOFTMAXES and call.opset < 13):
        return list(range(call.axis(), rank))
    if "axis" in call.attributes:
        return [call.axis()]
    every = [] if call.attributes.get("noop_with_empty_axes") else range(rank)
    return sorted({axis_of(axis, rank) for axis in call.integers("axes", 1) or every})


def _last(value: Value, axes: Sequence[int]) -> Value:
    return np.moveaxis(value, axes, range(-len(axes), 0))


def _kept(
    builder: ArrayBuilder, reducer: str, formula: Expr, x: Value, axes: Sequence[int]
) -> Value:
    """A reduction that keeps its axes, with length 1."""
    found = builder.reduce(reducer, formula, [_last(x, axes)], len(axes))
    return np.expand_dims(found, tuple(axes))


def _mean(builder: ArrayBuilder, formula: Expr, x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    return builder.map(A / count, _kept(builder, "sum", formula, x, axes))


def norm(builder: ArrayBuilder, x: Value, axes: int, p: int) -> Value:
    """The p-norm over the last axes."""
    general = abs(A) ** p, A ** (1 / literal(p))
    term, root = {1: (abs(A), A), 2: (A * A, sqrt(A))}.get(p, general)
    return builder.map(root, builder.reduce("sum", term, [x], axes))


def _product(builder: ArrayBuilder, x: Value) -> Value:
    """Over the last axis, by halves."""
    while x.shape[-1] > 1:
        low, high, odd = np.split(x, [x.shape[-1] // 2, x.shape[-1] // 2 * 2], -1)
        x = builder.joined([builder.map(A * B, low, high), odd], -1)
    return x[..., 0] if x.shape[-1] else np.ones(x.shape[:-1], np.float32)


@lowers(*REDUCTIONS)
def _reduce(call: OpCall) -> Value:
    builder, axes, whole = call.builder, axes_of(call), call.value(0)
    x, count = _last(whole, axes), math.prod(whole.shape[axis] for axis in axes)
    if call.op == "ReduceProd":
        result = _product(builder, x.reshape(*x.shape[: x.ndim - len(axes)], count))
    elif call.op == "GlobalLpPool":
        result = norm(builder, x, len(axes), call.attributes["p"])
    elif call.op == "ReduceLogSumExp":
        peak = _kept(builder, "maxof", A, whole, axes)
        peak = builder.map(where(atleast(abs(A), math.inf), 0, A), peak)
        total = _kept(builder, "sum", A, builder.map(exp(A - B), whole, peak), axes)
        result = builder.map(log(A) + B, total, peak)
    elif call.op.startswith("Arg"):
        last = call.attributes.get("select_last_index")
        least_first = -1 - A if call.operands[0].dtype.kind in "iu" else -A  # so that none wraps
        term = A if call.op == "ArgMax" else least_first
        result = builder.reduce("argmax", term, [x[..., ::-1] if last else x], 1)
        result = builder.map(count - 1 - A, result, bounds=(0, count - 1)) if last else result
    else:
        term, reducer, after = _REDUCTIONS[call.op]
        is_float = call.operands[0].dtype.kind not in "biu"
        if reducer != "sum" and not is_float and not count:
            raise UnsupportedOp(f"of no elements of {call.operands[0].dtype}")
        reduce = builder.extreme if reducer != "sum" and is_float else builder.reduce
        result = reduce(reducer, term, [x], len(axes))
        if after is not A:
            result = builder.map(filled(after, {"count": literal(count)}), result)
    keep = call.attributes.get("keepdims", 1)
    shape = [1 if a in axes else n for a, n in enumerate(whole.shape) if keep or a not in axes]
    return result.reshape(shape)


@lowers("TopK")
def _top(call: OpCall) -> list[Value]:
    """Each step picks the first of the best that remain. NaN counts as the largest."""
    builder, axis, (count,) = call.builder, call.axis(), call.integers("k", 1) or [0]
    x = np.moveaxis(call.value(0), axis, -1)
    if not count or not x.size:
        return [np.zeros(call.shape, np.float32)] * 2
    key = where(atleast(A, A), A, math.inf)
    least_first = -1 - key if call.operands[0].dtype.kind in "iu" else -key
    keys = builder.map(key if call.attributes.get("largest", 1) else least_first, x)
    with builder.inner(count, [np.zeros(x.shape, np.float32)]) as (state,):
        taken = state.ids().reshape(x.shape)
        best = builder.reduce("maxof", where(A, -math.inf, B), [taken, keys], 1)[..., None]
        first = builder.reduce("argmax", where(A, 0, atleast(B, C)), [taken, keys, best], 1)
        places = constant(np.arange(x.shape[-1]))
        builder.assign(state, builder.map(where(abs(B - C), A, 1), taken, first[..., None], places))
        picked = builder.recorded(first)
    indices = np.moveaxis(builder.steps(picked, count, x.shape[:-1]), 0, -1)
    return [np.moveaxis(each, -1, axis) for each in (taken_along(builder, x, indices), indices)]


@lowers(*SOFTMAXES)
def _softmax(call: OpCall) -> Value:
    builder, axes, x = call.builder, axes_of(call), call.value(0)
    if call.op == "Hardmax":
        rows = _last(x, axes)
        flat = rows.reshape(*rows.shape[: x.ndim - len(axes)], -1)
        best = builder.reduce("argmax", A, [flat], 1)[..., None]
        hot = builder.map(where(abs(A - B), 0, 1), best, constant(np.arange(flat.shape[-1])))
        return np.moveaxis(hot.reshape(rows.shape), range(-len(axes), 0), axes)
    below = builder.map(A - B, x, _kept(builder, "maxof", A, x, axes))
    powers = builder.map(exp(A), below)
    if call.op == "Softmax":
        return builder.map(A / B, powers, _kept(builder, "sum", A, powers, axes))
    # The peak's own 1 is left out of the sum, where it would swallow the small terms.
    rest = _kept(builder, "sum", A - floor(A), powers, axes)
    peaks = _kept(builder, "sum", floor(A), powers, axes)
    return builder.map(A - B, below, builder.map(log1p(A + (B - 1)), rest, peaks))


def _by_channel(value: Value, rank: int) -> Value:
    return value.reshape(-1, *[1] * (rank - 2))


@lowers(*NORMALISATIONS)
def _normalise(call: OpCall) -> list[Value | None]:
    builder, axes, x = call.builder, axes_of(call), call.value(0)
    shape, scale, bias, mean = x.shape, call.value(1), call.optional(2), None
    if call.op == "GroupNormalization":
        x, axes = (
            x.reshape(len(x), call.attributes["num_groups"], -1, *shape[2:]),
            [*axes, x.ndim][1:],
        )
    if call.op in ("GroupNormalization", "InstanceNormalization"):
        # Opset 18 has one scale for each group, and later ones have one for each channel.
        scale, bias = (
            _by_channel(np.repeat(each, shape[1] // len(each)), len(shape))
            for each in (scale, call.value(2))
        )
    if call.op != "RMSNormalization":
        mean = _mean(builder, A, x, axes)
        x = builder.map(A - B, x, mean)
    variance = _mean(builder, A * A, x, axes)
    inverse = builder.map(1 / sqrt(A + call.attributes["epsilon"]), variance)
    scaled = builder.map(A * B, builder.map(A * B, x, inverse).reshape(shape), scale)
    return [builder.add(scaled, bias), mean, inverse]


@lowers("BatchNormalization")
def _batch_normalise(call: OpCall) -> Value:
    if call.attributes.get("training_mode") or any(map(call.wants, range(1, 5))):
        raise UnsupportedOp("in training mode")
    builder, x, epsilon = call.builder, call.value(0), call.attributes["epsilon"]
    given = scale, bias, mean, variance = [_by_channel(call.value(k), x.ndim) for k in range(1, 5)]
    if all(map(is_constant, given)):
        factor = constant(scale / np.sqrt(variance.astype(float) + epsilon))
    else:
        factor = builder.map(A / sqrt(B + epsilon), scale, variance)
    return builder.map((A - B) * C + D, x, mean, factor, bias)


@lowers("LpNormalization")
def _lp_normalise(call: OpCall) -> Value:
    x, axes = call.value(0), axes_of(call)
    length = np.expand_dims(norm(call.builder, _last(x, axes), 1, call.attributes["p"]), axes[0])
    return call.builder.map(where(atleast(0, B), 0, A / B), x, length)


@lowers("LRN")
def _local_response(call: OpCall) -> Value:
    builder, x, size = call.builder, call.value(0), call.attributes["size"]
    builder.program.afford((*x.shape, size))
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    padded = np.pad(builder.paddable(x, [1]), widths)
    near = np.lib.stride_tricks.sliding_window_view(padded, size, 1)
    alpha, beta, bias = (literal(call.attributes[name]) for name in ("alpha", "beta", "bias"))
    formula = A / (bias + alpha / size * B) ** beta
    return builder.map(formula, x, builder.reduce("sum", A * A, [near], 1))


# The formula and its start.
RUNNING = {"CumSum": (A + B, 0), "CumProd": (A * B, 1)}


@lowers(*RUNNING)
def _running(call: OpCall) -> Value:
    builder, (axis,), (formula, start) = call.builder, axes_of(call), RUNNING[call.op]
    order = slice(None, None, -1 if call.attributes["reverse"] else 1)
    x = np.moveaxis(call.value(0), axis, 0)[order]
    if not x.size:
        return call.value(0)
    with builder.inner(len(x), [np.full(x.shape[1:], start, np.float32)]) as (total,):
        before = total.ids().reshape(x.shape[1:])
        builder.assign(total, builder.map(formula, before, builder.at_step(x)))
        shown = builder.recorded(before) if call.attributes["exclusive"] else total
    return np.moveaxis(builder.steps(shown, len(x), x.shape[1:])[order], 0, axis)
