"""Ops that take the shape of their result: reshapes, and those that make a tensor along time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
import onnx
from onnx import helper

from recir.frontends.onnx.call import OpCall, Refused
from recir.frontends.onnx.ops import movement
from recir.frontends.onnx.program import Shape
from recir.frontends.onnx.sequences.clock import Clock, Reach
from recir.frontends.onnx.sequences.frames import ACROSS, BY_LENGTH, frame_by_frame, on_frames
from recir.frontends.onnx.sequences.streams import (
    ByLength,
    Stream,
    ceiling,
    check_not_final,
    follows_time,
    moved,
    once_for_each,
    size_of,
)
from recir.frontends.onnx.sequences.timing import Retry

_SPLITS = "splits the time axis, or fixes its length"
_SIZES = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Resize": 3}  # operands


def check_sizes(clock: Clock, call: OpCall) -> None:
    """Each size has to grow by a whole number a token. Shape inference would trip over others."""
    x, sizes = call.operands[0], call.operand(_SIZES.get(call.op, len(call.operands)))
    if not clock.is_open or not isinstance(sizes, ByLength | np.ndarray):
        return
    rates = [clock.whole(growth) for growth in clock.growth(sizes) if growth]
    if call.op != "Reshape" or not isinstance(x, Stream) or not size_of(x.frame):
        return
    given = np.ravel(sizes.at[0] if isinstance(sizes, ByLength) else sizes).tolist()
    if not rates and -1 in given and 0 not in given[x.axis : x.axis + 1]:
        kept = dict(enumerate(x.shape))
        rest = abs(math.prod(size or kept.get(axis, 1) for axis, size in enumerate(given)))
        rates = [clock.whole(Fraction(size_of(x.frame), rest))]
    if rates and (over := x.lengths[0] % Fraction(rates[0], x.rate).denominator):
        clock.leaves_over(x, over)
        clock.misfit(_SPLITS)


def _sized(
    clock: Clock, op: str, x: Stream, sizes: Callable[[int], Sequence[int]], axis: int
) -> Stream:
    """Applies an op to each frame. `sizes` gives its second operand for a number of positions."""
    operands = [x, lambda count: np.array(sizes(count), np.int64)]
    return on_frames(clock, helper.make_node(op, [], ["result"]), 13, operands, [axis])[0]


def _outline(x: Stream, shape: Shape, axis: int, size: int) -> Stream:
    """A stream without values, that keeps the time of `x` in an axis of that size a token."""
    sizes = [size if k == axis else own for k, own in enumerate(shape)]
    return replace(x, frame=np.broadcast_to(0, sizes), axis=axis)


def _reshape(clock: Clock, call: OpCall, shape: Shape, other: Shape) -> Stream:
    x = call.operands[0]
    if not isinstance(x, Stream) or 0 in (*shape, *x.shape):
        raise Refused(_SPLITS)
    slower, each = math.prod(x.frame.shape[: x.axis]) * x.outer, math.prod(x.shape_of(1))
    if x.lengths == (1, 1):
        if found := _guessed(clock, x, shape, slower):
            return found
        clock.is_guessed = True
    for axis in range(len(shape)):
        outer, misfit = divmod(slower, math.prod(shape[:axis]))
        # So many positions fill whole elements of the new axis, and so become one.
        group = Fraction(each // slower, math.prod(shape[axis + 1 :])).denominator
        size = size_of(x.frame) * Fraction(shape[axis], math.prod(shape))
        wanted = [Fraction(n * size, x.rate) for n in x.lengths]
        is_same = (shape[:axis], shape[axis + 1 :]) == (other[:axis], other[axis + 1 :])
        if misfit or not is_same or wanted != [shape[axis], other[axis]]:
            continue
        if group == 1 or (x.lengths[0] > group and not any(n % group for n in x.lengths)):
            x = _folded(clock, x, group)
            found = _outline(x, shape, axis, int(size))
            return replace(_sized(clock, "Reshape", x, found.shape_of, axis), outer=outer)
    positions, misfit = divmod(math.prod(shape), each)
    if shape == other and not misfit:
        clock.fix_length(x, positions)
        is_one_step = positions == 1 and x.lengths == clock.lengths
        if is_one_step and not clock.timing.is_one_position:  # whatever the file declares
            raise Retry(replace(clock.timing, is_one_position=True))
        if is_one_step and (found := _guessed(clock, x, shape, slower)):
            return found
    raise Refused(_SPLITS)


def _guessed(clock: Clock, x: Stream, shape: Shape, slower: int) -> Stream | None:
    """Guesses where a reshape puts the time axis.

    In an export of one position, time keeps its place among neighbouring axes of size 1.
    """
    places, own = _unit_axes(shape, slower), _unit_axes(x.frame.shape, slower)
    if x.axis not in own or not places:
        return None
    clock.is_guessed = True
    return _sized(clock, "Reshape", x, lambda _: shape, places[: own.index(x.axis) + 1][-1])


def _folded(clock: Clock, x: Stream, group: int) -> Stream:
    """The stream in which each `group` of positions counts as one."""
    if group == 1:
        return x
    clock.reaches(Reach.HISTORY)
    rate = clock.whole(Fraction(x.rate, group))
    late = clock.delayed(x, x.usable_lead // group * group)
    groups = [late.prefix[start : start + group] for start in range(0, late.lead, group)]
    return replace(
        late,
        lengths=tuple(length // group for length in late.lengths),
        rate=rate,
        lead=late.lead // group,
        prefix=tuple(once_for_each(lambda own: late.joined(np.stack(own)), groups)),
        lost=ceiling(late.lost, group),
    )


def _unit_axes(shape: Shape, slower: int) -> list[int]:
    """The axes of size 1 that have so many elements before them."""
    return [k for k, size in enumerate(shape) if size == 1 and math.prod(shape[:k]) == slower]


def _growing_axis(clock: Clock, shape: Shape, other: Shape) -> tuple[int, int]:
    """The one axis of a new tensor that follows time, and its rate."""
    axis, *more = (axis for axis in range(len(shape)) if shape[axis] != other[axis])
    rate, misfit = divmod(other[axis] - shape[axis], clock.tokens[1] - clock.tokens[0])
    if more or misfit or rate < 1:
        raise Refused("makes a tensor that does not grow steadily with the sequence")
    return axis, rate


def _expand(clock: Clock, call: OpCall, shape: Shape, other: Shape) -> Stream:
    x = call.operands[0]
    if call.op == "ConstantOfShape":
        fill = call.attributes.get("value")
        x = np.zeros(1, np.float32) if fill is None else onnx.numpy_helper.to_array(fill)
    if call.op == "Tile" and not isinstance(call.operands[1], ByLength):
        return frame_by_frame(clock, call)[0]
    if isinstance(x, ByLength):
        raise Refused(BY_LENGTH)
    if not isinstance(x, Stream):
        axis, rate = _growing_axis(clock, shape, other)
        check_not_final(x)
        raised = (1,) * (len(shape) - len(x.shape)) + x.shape
        repeats, misfit = divmod(rate, raised[axis])
        if misfit:
            raise Refused(ACROSS)
        counts = [repeats if k == axis else 1 for k in range(len(shape))]
        frame = moved(x, lambda frame: np.tile(frame.reshape(raised), counts))
        x = clock.ended(Stream(frame, axis, (), rate), (shape[axis], other[axis]))
    axis = x.axis + len(shape) - len(x.shape)
    grown = _outline(x, shape, axis, x.frame.shape[x.axis])
    if (grown.shape_at(0), grown.shape_at(1)) != (shape, other):
        raise Refused(ACROSS)
    if call.op == "Tile":
        counts = [size // own for size, own in zip(shape, x.shape, strict=True)]
        return _sized(clock, "Tile", x, lambda _: counts, axis)
    return _sized(clock, "Expand", x, grown.shape_of, axis)


def _range(clock: Clock, call: OpCall, shape: Shape, other: Shape) -> Stream:
    start, limit, step = call.operands
    if follows_time(start) or follows_time(step):
        raise Refused(BY_LENGTH)
    clock.whole((clock.growth(limit)[0] / Fraction(step.item())).limit_denominator())
    _, rate = _growing_axis(clock, shape, other)
    first = (start + step * np.arange(rate)).astype(start.dtype)
    frame = clock.counted(first, np.asarray(step * rate))
    return clock.ended(Stream(frame, 0, (), rate), (*shape, *other))


# These take the shapes of their result at both lengths.
RULES = {
    **dict.fromkeys(movement.RESHAPES, _reshape),
    **dict.fromkeys(["Expand", "ConstantOfShape", "Tile"], _expand),
    "Range": _range,
}
