"""Convolutions and pooling, in any number of dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import OpCall, Refused, UnsupportedOp, lowers
from recir.frontends.onnx.ops.quantisation import dot
from recir.frontends.onnx.ops.reductions import norm
from recir.frontends.onnx.program import A, B, Value, constant
from recir.ir.functions import where

POOLS = ("MaxPool", "AveragePool", "LpPool")
_AUTO_PADS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")  # exporters write "" for NOTSET


@dataclass(frozen=True)
class Window:
    """The geometry of one spatial axis. A transposed convolution crops what others pad."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int  # of results

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation

    def taps(self) -> np.ndarray:
        """For each result and tap, the position that it reads."""
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation


def windows_of(call: OpCall) -> list[Window]:
    given, sizes = call.attributes, call.operands[0].shape[2:]
    rank, padding = len(sizes), call.choice("auto_pad", _AUTO_PADS) or "NOTSET"
    kernels = given["kernel_shape"] if call.op in POOLS else call.operands[1].shape[2:]
    pads = given.get("pads", [0] * 2 * rank) if padding == "NOTSET" else [0] * 2 * rank
    steps = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    found = []
    for axis, (size, kernel, stride, dilation) in enumerate(
        zip(sizes, kernels, *steps, strict=True)
    ):
        if min(kernel, stride, dilation) < 1:
            raise Refused("has a kernel, a stride or a dilation below 1")
        span, total = (kernel - 1) * dilation + 1, None
        before, after = pads[axis], pads[axis + rank]
        if call.op == "ConvTranspose":
            full = stride * (size - 1) + span + given.get("output_padding", [0] * rank)[axis]
            if "output_shape" in given:
                total = full - given["output_shape"][axis - rank]
            elif padding.startswith("SAME"):
                total = full - size * stride
        elif padding.startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        if total is not None:
            before = (max(total, 0) + (padding != "SAME_UPPER")) // 2
            after = total - before
        if call.op == "ConvTranspose":
            count = full - before - after
        else:
            room = size + before + after - span
            count = room // stride + 1
            # Rounding up adds a window, unless that would start in the padding.
            if given.get("ceil_mode") and room % stride and count * stride < size + before:
                count += 1
        if count < 1:
            raise Refused(f"has an empty result along axis {axis + 2}")
        found.append(Window(size, kernel, stride, dilation, before, after, count))
    return found


def gathered(builder: ArrayBuilder, x: Value, taps: Sequence[np.ndarray]) -> Value:
    """`x` at `taps[k]` along the k-th of its last axes, and 0 beyond its ends.

    Each of `taps` is a matrix. The result has the axes of their rows, then of their columns.
    """
    rank, lead = len(taps), x.ndim - len(taps)
    builder.program.afford((*x.shape[:lead], *(size for at in taps for size in at.shape)))
    places = []
    for axis, (at, size) in enumerate(zip(taps, x.shape[lead:], strict=True)):
        others = tuple(set(range(2 * rank)) - {axis, rank + axis})
        places.append(np.expand_dims(np.where((at >= 0) & (at < size), at, size), others))
    return np.pad(x, [(0, 0)] * lead + [(0, 1)] * rank)[_at_last(*places)]


def _at_last(*places: np.ndarray) -> Any:
    return (..., *places)


def _patches(call: OpCall, taps: Sequence[np.ndarray]) -> Value:
    """The input of a convolution as `[batch, group, 1, *positions, channel, *taps]`."""
    rank, x = len(taps), call.value(0)

    def view(x: Value) -> Value:
        grouped = x.reshape(len(x), call.attributes["group"], 1, -1, *x.shape[2:])
        return np.moveaxis(gathered(call.builder, grouped, taps), 3, 3 + rank)

    return call.builder.viewed(x, view, rank + 1, range(2, x.ndim))


def _check_channels(call: OpCall, read: int) -> None:
    if call.operands[0].shape[1] != read:
        raise Refused(f"has weights for {read} channels, not {call.operands[0].shape[1]}")


def _bias(call: OpCall, rank: int) -> Value | None:
    bias = call.optional(2)
    return None if bias is None else bias.reshape(call.attributes["group"], -1, *[1] * rank)


@lowers("Conv")
def _conv(call: OpCall) -> Value:
    windows, weights, groups = windows_of(call), call.value(1), call.attributes["group"]
    _check_channels(call, weights.shape[1] * groups)
    rank = len(windows)
    filters = weights.reshape(groups, -1, *[1] * rank, *weights.shape[1:])
    sums = dot(call.builder, filters, _patches(call, [w.taps() for w in windows]), rank + 1)
    result = call.builder.add(sums, _bias(call, rank))
    return result.reshape(len(result), len(weights), *result.shape[3:])


@dataclass(frozen=True)
class _Phases:
    """The results of a transposed convolution along one axis that have as many taps as each other.

    They form a grid with a row for each input position and a column for each phase of the stride.
    """

    results: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    reads: np.ndarray  # by row and tap
    weights: np.ndarray  # by column and tap


def _phases(window: Window) -> Iterator[_Phases]:
    stride, dilation = window.stride, window.dilation
    row, phase = np.divmod(np.arange(window.count) + window.before, stride)
    # With both a stride and a dilation, the kernel is taken with its gaps.
    gaps = dilation if stride > 1 else 1
    counts = np.maximum(((window.kernel - 1) * gaps - phase) // stride + 1, 0)
    for count in np.unique(counts):
        results, taps = np.flatnonzero(counts == count), np.arange(count)
        rows, columns = (np.arange(a[results].min(), a[results].max() + 1) for a in (row, phase))
        tap, gap = np.divmod(columns[:, None] + stride * taps, gaps)
        reads = rows[:, None] - dilation // gaps * taps
        places = row[results] - rows[0], phase[results] - columns[0]
        yield _Phases(results, *places, reads, np.where(gap, -1, tap))


@lowers("ConvTranspose")
def _conv_transpose(call: OpCall) -> Value:
    builder, windows, weights = call.builder, windows_of(call), call.value(1)
    _check_channels(call, len(weights))
    rank, groups, batch = len(windows), call.attributes["group"], len(call.value(0))
    filters = weights.reshape(groups, -1, *weights.shape[1:])
    shape = (batch, groups, weights.shape[1], *(window.count for window in windows))
    builder.program.afford(shape)
    result = np.zeros(shape, np.int64)
    for phases in itertools.product(*map(_phases, windows)):
        taken = np.moveaxis(gathered(builder, filters, [p.weights for p in phases]), 1, 2 + rank)
        patches = _patches(call, [p.reads for p in phases])
        sums = dot(
            builder,
            np.expand_dims(taken, tuple(range(2, 2 + rank))),
            np.expand_dims(patches, tuple(range(3 + rank, 3 + 2 * rank))),
            rank + 1,
        )
        grid = builder.ids(builder.add(sums, _bias(call, 2 * rank)))
        rows, columns = np.ix_(*(p.rows for p in phases)), np.ix_(*(p.columns for p in phases))
        result[_at_last(*np.ix_(*(p.results for p in phases)))] = grid[_at_last(*rows, *columns)]
    return result.reshape(batch, -1, *shape[3:])


@lowers(*POOLS)
def _pool(call: OpCall) -> Value:
    if call.wants(1):
        raise UnsupportedOp("with indices")
    builder, windows, x = call.builder, windows_of(call), call.value(0)
    rank = len(windows)
    builder.program.afford(tuple(size for w in windows for size in (w.count, w.kernel)))
    taps = [window.taps() for window in windows]
    patches = builder.viewed(x, lambda x: gathered(builder, x, taps), rank, range(2, x.ndim))
    inside = gathered(builder, np.ones(x.shape[2:], np.float32), taps)
    if call.op == "LpPool":
        return norm(builder, patches, rank, call.attributes["p"])
    if call.op == "MaxPool":
        formula = A if inside.all() else where(B, A, -math.inf)
        return builder.extreme("maxof", formula, [patches, inside], rank)
    if call.attributes["count_include_pad"]:
        padded = np.ones([w.before + w.size + w.after for w in windows], np.float32)
        inside = gathered(
            builder, padded, [at + w.before for at, w in zip(taps, windows, strict=True)]
        )
    counts = constant(inside.sum(tuple(range(rank, 2 * rank))))
    return builder.map(A / B, builder.reduce("sum", A, [patches], rank), counts)
