"""Reductions, softmax, the normalisations and running sums."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from recir.frontends.onnx.builder import Builder
from recir.frontends.onnx.call import Call, Unsupported, axis_of, lowers
from recir.frontends.onnx.program import Value, constant, is_constant
from recir.frontends.onnx.writer import number

# What is reduced, how, and what is then made of the result; `{n}` is the number of terms.
_REDUCTIONS = {
    "ReduceL1": ("abs({0})", "sum", "{0}"),
    "ReduceL2": ("{0} * {0}", "sum", "sqrt({0})"),
    "ReduceLogSum": ("{0}", "sum", "log({0})"),
    "ReduceMax": ("{0}", "maxof", "{0}"),
    "ReduceMean": ("{0}", "sum", "{0} / {n}"),
    "ReduceMin": ("{0}", "minof", "{0}"),
    "ReduceSum": ("{0}", "sum", "{0}"),
    "ReduceSumSquare": ("{0} * {0}", "sum", "{0}"),
    "GlobalAveragePool": ("{0}", "sum", "{0} / {n}"),
    "GlobalMaxPool": ("{0}", "maxof", "{0}"),
}
REDUCTIONS = (*_REDUCTIONS, "ReduceLogSumExp", "ReduceProd", "GlobalLpPool", "ArgMax", "ArgMin")
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
NORMALISATIONS = (
    "LayerNormalization",
    "RMSNormalization",
    "InstanceNormalization",
    "GroupNormalization",
)


def axes_of(call: Call) -> list[int]:
    """The axes of the first operand along which the op mixes elements."""
    rank = len(call.operands[0].shape)
    if call.op.startswith("Global") or call.op == "InstanceNormalization":
        return list(range(2, rank))
    if call.op in ("GroupNormalization", "LRN", "BatchNormalization"):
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


def _kept(builder: Builder, reducer: str, formula: str, x: Value, axes: Sequence[int]) -> Value:
    """A reduction that keeps its axes, with length 1."""
    found = builder.reduce(reducer, formula, [_last(x, axes)], len(axes))
    return np.expand_dims(found, tuple(axes))


def _mean(builder: Builder, formula: str, x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    return builder.map(f"{{0}} / {count}", _kept(builder, "sum", formula, x, axes))


def norm(builder: Builder, x: Value, axes: int, p: float) -> Value:
    """The p-norm over the last axes."""
    general = f"abs({{0}}) ^ {p}", f"{{0}} ^ (1 / {p})"
    term, root = {1: ("abs({0})", "{0}"), 2: ("{0} * {0}", "sqrt({0})")}.get(int(p), general)
    return builder.map(root, builder.reduce("sum", term, [x], axes))


def _product(builder: Builder, x: Value) -> Value:
    """Over the last axis, by halves."""
    while x.shape[-1] > 1:
        low, high, odd = np.split(x, [x.shape[-1] // 2, x.shape[-1] // 2 * 2], -1)
        x = builder.joined([builder.map("{0} * {1}", low, high), odd], -1)
    return x[..., 0] if x.shape[-1] else np.ones(x.shape[:-1], np.float32)


@lowers(*REDUCTIONS)
def _reduce(call: Call) -> Value:
    builder, axes, whole = call.builder, axes_of(call), call.value(0)
    x, count = _last(whole, axes), math.prod(whole.shape[axis] for axis in axes)
    if call.op == "ReduceProd":
        result = _product(builder, x.reshape(*x.shape[: x.ndim - len(axes)], count))
    elif call.op == "GlobalLpPool":
        result = norm(builder, x, len(axes), call.attributes["p"])
    elif call.op == "ReduceLogSumExp":
        peak = _kept(builder, "maxof", "{0}", whole, axes)
        peak = builder.map("where(atleast(abs({0}), inf), 0, {0})", peak)
        total = _kept(builder, "sum", "{0}", builder.map("exp({0} - {1})", whole, peak), axes)
        result = builder.map("log({0}) + {1}", total, peak)
    elif call.op.startswith("Arg"):
        last = call.attributes.get("select_last_index")
        term = "{0}" if call.op == "ArgMax" else "-{0}"
        result = builder.reduce("argmax", term, [x[..., ::-1] if last else x], 1)
        result = builder.map(f"{count - 1} - {{0}}", result) if last else result
    else:
        if call.op == "ReduceMean" and call.operands[0].dtype.kind in "iu":
            raise Unsupported("of integers")
        term, reducer, after = _REDUCTIONS[call.op]
        result = builder.reduce(reducer, term, [x], len(axes))
        result = result if after == "{0}" else builder.map(after.format("{0}", n=count), result)
    keep = call.attributes.get("keepdims", 1)
    shape = [1 if a in axes else n for a, n in enumerate(whole.shape) if keep or a not in axes]
    return result.reshape(shape)


@lowers(*SOFTMAXES)
def _softmax(call: Call) -> Value:
    builder, axes, x = call.builder, axes_of(call), call.value(0)
    if call.op == "Hardmax":
        rows = _last(x, axes)
        flat = rows.reshape(*rows.shape[: x.ndim - len(axes)], -1)
        best = builder.reduce("argmax", "{0}", [flat], 1)[..., None]
        hot = builder.map("where(abs({0} - {1}), 0, 1)", best, constant(np.arange(flat.shape[-1])))
        return np.moveaxis(hot.reshape(rows.shape), range(-len(axes), 0), axes)
    below = builder.map("{0} - {1}", x, _kept(builder, "maxof", "{0}", x, axes))
    powers = builder.map("exp({0})", below)
    if call.op == "Softmax":
        return builder.map("{0} / {1}", powers, _kept(builder, "sum", "{0}", powers, axes))
    # The peak's own 1 is left out of the sum, where it would swallow the small terms.
    rest = _kept(builder, "sum", "{0} - floor({0})", powers, axes)
    peaks = _kept(builder, "sum", "floor({0})", powers, axes)
    return builder.map("{0} - {1}", below, builder.map("log1p({0} + ({1} - 1))", rest, peaks))


def _by_channel(value: Value, rank: int) -> Value:
    return value.reshape(-1, *[1] * (rank - 2))


@lowers(*NORMALISATIONS)
def _normalise(call: Call) -> list[Value | None]:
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
        mean = _mean(builder, "{0}", x, axes)
        x = builder.map("{0} - {1}", x, mean)
    variance = _mean(builder, "{0} * {0}", x, axes)
    inverse = builder.map(f"1 / sqrt({{0}} + {number(call.attributes['epsilon'])})", variance)
    scaled = builder.map("{0} * {1}", builder.map("{0} * {1}", x, inverse).reshape(shape), scale)
    return [builder.add(scaled, bias), mean, inverse]


@lowers("BatchNormalization")
def _batch_normalise(call: Call) -> Value:
    if call.attributes.get("training_mode") or any(map(call.wants, range(1, 5))):
        raise Unsupported("in training mode")
    builder, x, epsilon = call.builder, call.value(0), call.attributes["epsilon"]
    given = scale, bias, mean, variance = [_by_channel(call.value(k), x.ndim) for k in range(1, 5)]
    if all(map(is_constant, given)):
        factor = constant(scale / np.sqrt(variance.astype(float) + epsilon))
    else:
        factor = builder.map(f"{{0}} / sqrt({{1}} + {number(epsilon)})", scale, variance)
    return builder.map("({0} - {1}) * {2} + {3}", x, mean, factor, bias)


@lowers("LpNormalization")
def _lp_normalise(call: Call) -> Value:
    x, axes = call.value(0), axes_of(call)
    length = np.expand_dims(norm(call.builder, _last(x, axes), 1, call.attributes["p"]), axes[0])
    return call.builder.map("where(atleast(0, {1}), 0, {0} / {1})", x, length)


@lowers("LRN")
def _local_response(call: Call) -> Value:
    builder, x, size = call.builder, call.value(0), call.attributes["size"]
    builder.program.afford((*x.shape, size))
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    padded = np.pad(builder.paddable(x, [1]), widths)
    near = np.lib.stride_tricks.sliding_window_view(padded, size, 1)
    alpha, beta, bias = (number(call.attributes[name]) for name in ("alpha", "beta", "bias"))
    formula = f"{{0}} / ({bias} + {alpha} / {size} * {{1}}) ^ {beta}"
    return builder.map(formula, x, builder.reduce("sum", "{0} * {0}", [near], 1))


# The formula and its start.
RUNNING = {"CumSum": ("{0} + {1}", 0), "CumProd": ("{0} * {1}", 1)}


@lowers(*RUNNING)
def _running(call: Call) -> Value:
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
