"""Ops that only move data. They run at import, on the ids of their operands."""

from __future__ import annotations

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import (
    LOWERINGS,
    Live,
    OpCall,
    Refused,
    UnsupportedOp,
    axis_of,
    lowers,
)
from recir.frontends.onnx.integers import EXACT, lies_within
from recir.frontends.onnx.library import evaluated
from recir.frontends.onnx.ops.elementwise import FOLDS
from recir.frontends.onnx.program import A, B, C, D, Value, constant
from recir.frontends.onnx.weights import fixed
from recir.ir.functions import atleast, floor, where

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVES = ["Compress", "DepthToSpace", "GatherND", "ReverseSequence"]
_MOVES += ["SpaceToDepth", "Split", "Tile", "Transpose", "Trilu"]
_LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)
_PAD_MODES = ("constant", "reflect", "edge", "wrap")
_COMBINATIONS = {"add": A + B, "mul": A * B, "max": FOLDS["Max"], "min": FOLDS["Min"]}


@lowers(*_MOVES)
def _moved(call: OpCall) -> list[Value]:
    """The first operand is the data. The others have to be constants."""
    operands = [call.builder.ids(call.value(0)), *map(call.fixed, range(1, len(call.operands)))]
    results = [ids.astype(np.int64) for ids in evaluated(call.node, call.opset, operands)]
    if any(shape not in (None, ids.shape) for shape, ids in zip(call.shapes, results, strict=True)):
        raise Refused("has operands that do not fit")
    return results


def spans_of(call: OpCall) -> dict[int, tuple[int, int, int]]:
    """The start, the end and the step of a `Slice`, by axis."""
    starts, ends = call.integers("starts", 1) or [], call.integers("ends", 2) or []
    rank, steps = len(call.operands[0].shape), call.integers("steps", 4) or [1] * len(starts)
    axes = [axis_of(axis, rank) for axis in call.integers("axes", 3) or range(len(starts))]
    # The standard makes this empty, and ONNX Runtime goes back to the first element.
    if any(step < 0 and end in _LARGEST_INTEGERS for end, step in zip(ends, steps, strict=True)):
        raise UnsupportedOp("backwards with the largest integer as its end")
    return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))


def sliced(call: OpCall, x: np.ndarray) -> np.ndarray:
    """Unlike in NumPy, a start before the first element is that element, also going backwards."""
    for axis, (start, end, step) in spans_of(call).items():
        x = x[(slice(None),) * axis + (slice(max(start, -x.shape[axis]), end, step),)]
    return x


@lowers("Slice")
def _slice(call: OpCall) -> Value:
    return sliced(call, call.builder.ids(call.value(0)))


@lowers("Scatter", "ScatterElements", "ScatterND")
def _scatter(call: OpCall) -> Value:
    builder, indices = call.builder, call.fixed(1)
    reduction = call.attributes.get("reduction", "none")
    assert indices is not None
    result, updates = builder.ids(call.value(0)).copy(), builder.ids(call.value(2))
    if call.op == "ScatterND":
        places = list(np.moveaxis(indices, -1, 0))
    else:
        places = list(np.indices(indices.shape, sparse=True))
        places[call.axis()] = indices
    targets = np.arange(result.size).reshape(result.shape)[tuple(places)]
    if targets.shape != updates.shape:
        raise Refused("has updates that do not fit its indices")
    targets, updates, flat = targets.ravel(), updates.ravel(), result.reshape(-1)
    if reduction == "none":
        flat[targets] = updates
        return result
    if reduction not in _COMBINATIONS:
        raise UnsupportedOp(f"with the reduction {reduction!r}")
    while targets.size:  # each round takes one update for each element
        builder.program.afford(targets.shape)
        met, first = np.unique(targets, return_index=True)
        flat[met] = builder.map(_COMBINATIONS[reduction], flat[met], updates[first])
        targets, updates = np.delete(targets, first), np.delete(updates, first)
    return result


@lowers(*RESHAPES)
def _reshape(call: OpCall) -> Value:
    call.fixed(1)
    return call.builder.untangled(call.value(0).reshape(call.shape))


@lowers("Expand")
def _expand(call: OpCall) -> Value:
    call.fixed(1)
    return np.broadcast_to(call.value(0), call.shape)


@lowers("Concat")
def _concat(call: OpCall) -> Value:
    return call.builder.joined([*map(call.value, range(len(call.operands)))], call.axis())


@lowers("Gather")
def _gather(call: OpCall) -> Value:
    data, axis, rows = call.value(0), call.axis(), call.operands[1]
    if not isinstance(rows, Live):
        return np.asarray(np.take(data, fixed(rows), axis))
    from_start = _places(call.builder, rows.ids, data.shape[axis])
    found = call.builder.lookup(np.moveaxis(data, axis, 0), from_start)
    picked = range(len(rows.shape))
    return np.moveaxis(found, picked, [axis + k for k in picked])


def _places(builder: ArrayBuilder, indices: Value, size: int) -> Value:
    """Counted from the start. An index that is out of range fails a guard."""
    if size > EXACT:
        raise UnsupportedOp("along more than 2^24 elements")
    bounds = builder.program.bounds(indices)
    if not lies_within(bounds, (-size, size - 1)):
        message = f"an index of {builder.label!r} is out of range, for a size of {size}"
        builder.require(atleast(A, -size) * atleast(size - 1, A), [indices], message)
    return builder.map(where(-A, A + size, A), indices)


def taken_along(builder: ArrayBuilder, data: Value, indices: Value) -> Value:
    """`np.take_along_axis` on the last axis, at indices that are known only at run time."""
    if data.size > 2**24:
        raise UnsupportedOp("in more than 2^24 elements")
    size = data.shape[-1]
    starts = constant(np.arange(0, data.size, size)).reshape(*data.shape[:-1], 1)
    return builder.lookup(data.ravel(), builder.map(A + B, _places(builder, indices, size), starts))


@lowers("GatherElements")
def _gather_elements(call: OpCall) -> Value:
    axis, given = call.axis(), call.operands[1]
    data, indices = (np.moveaxis(call.value(place), axis, -1) for place in (0, 1))
    data = data[tuple(map(slice, indices.shape[:-1]))]
    if isinstance(given, Live):
        return np.moveaxis(taken_along(call.builder, data, indices), -1, axis)
    return np.moveaxis(np.take_along_axis(data, np.moveaxis(given, axis, -1), -1), -1, axis)


@lowers("OneHot")
def _one_hot(call: OpCall) -> Value:
    call.fixed(1)
    axis, (off, on) = axis_of(call.attributes["axis"], len(call.shape)), call.value(2).reshape(2, 1)
    depth, each = call.shape[axis], call.builder.map
    which = each(where(atleast(-1, A), depth - floor(-A), floor(abs(A))), call.value(0))
    test = where(atleast(A, B) * atleast(B, A), C, D)
    return np.moveaxis(each(test, which[..., None], constant(np.arange(depth)), on, off), -1, axis)


def pads_of(call: OpCall) -> list[tuple[int, int]]:
    """What `Pad` adds before and after each axis."""
    rank, pads = len(call.operands[0].shape), call.integers("pads", 1) or []
    axes = [axis_of(axis, rank) for axis in call.integers("axes", 3) or range(rank)]
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def fill_of(call: OpCall) -> Value:
    """A zero is part of the graph, and no weight, since it makes the padding free."""
    given = call.operand(2)
    if given is None or (isinstance(given, np.ndarray) and not np.asarray(given).any()):
        return constant(call.attributes.get("value", 0) if given is None else given).reshape(())
    return call.value(2).reshape(())


@lowers("Pad")
def _pad(call: OpCall) -> Value:
    builder, pads, mode = call.builder, pads_of(call), call.choice("mode", _PAD_MODES)
    x = builder.ids(call.value(0))
    sized = list(zip(pads, x.shape, strict=True))
    x = x[tuple(slice(max(-a, 0), max(n + min(b, 0), 0)) for (a, b), n in sized)]
    # A cut that is longer than the axis goes on into the padding at the other end.
    widths = [(max(a + min(n + b, 0), 0), max(b + min(n + a, 0), 0)) for (a, b), n in sized]
    if mode != "constant":
        return np.pad(x, widths, mode)
    fill = builder.ids(fill_of(call))
    padded = [axis for axis, width in enumerate(widths) if any(width)]
    if padded and not fill:
        x = builder.paddable(x, padded)
    return np.pad(x, widths, constant_values=fill) if padded else x


MOVEMENT = frozenset(op for op, how in LOWERINGS.items() if how.__module__ == __name__)
