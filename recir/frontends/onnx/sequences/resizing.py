"""`Resize` by a fixed ratio, whose taps and weights repeat along time."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from recir.frontends.onnx.call import OpCall, Refused, axis_of
from recir.frontends.onnx.ops import signals
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.frames import ACROSS, BY_LENGTH, at_length, on_frames
from recir.frontends.onnx.sequences.gathers import Taps, picked
from recir.frontends.onnx.sequences.streams import Stream, ceiling, is_steady

_FINEST_SCALE = 1024  # the greatest denominator
_MARGIN = 4  # positions from an end, within which no tap is cut off


def _resize(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    if any(isinstance(operand, Stream) for operand in call.operands[1:]):
        return None
    first, second = (signals.resized_axes(at_length(call, probe)) for probe in (0, 1))
    wanted = [each.pop(x.axis, None) for each in (first, second)]
    if first != second or not all(map(is_steady, call.operands[1:])):
        raise Refused(ACROSS)
    x = _resized_across(clock, call, x)
    if wanted[0] is None and wanted[1] is None:
        return [x]
    if wanted[0] is None or wanted[1] is None:
        raise Refused(BY_LENGTH)
    return [_resized_along(clock, call, x.unmixed(), wanted[0], wanted[1])]


def _resized_across(clock: Clock, call: OpCall, x: Stream) -> Stream:
    """Along the other axes."""
    operands, rank = at_length(call, 0).operands, len(x.shape)
    place = max(k for k, given in enumerate(operands) if k and given is not None and given.size)
    is_time = [axis_of(axis, rank) == x.axis for axis in call.attributes.get("axes", range(rank))]
    numbers = operands[place]

    def unchanged(count: int) -> np.ndarray:
        own = x.shape_of(count)[x.axis] if numbers.dtype.kind == "i" else 1
        return np.where(is_time, own, numbers).astype(numbers.dtype)

    operands[0], operands[place] = x, unchanged
    return on_frames(clock, call.node, call.opset, operands, [x.axis])[0]


def _ratio(
    clock: Clock, call: OpCall, x: Stream, first: np.ndarray, second: np.ndarray
) -> Fraction:
    """`first` and `second` are the size or the scale, at each length."""
    if first.dtype.kind == "i":
        ratio = Fraction(first.item(), x.lengths[0])
        if ratio * x.lengths[1] != second.item():
            clock.misfit(BY_LENGTH)
    else:
        ratio = Fraction(first.item()).limit_denominator(_FINEST_SCALE)
        if first != second or first != np.float32(ratio):
            raise Refused(f"scales time by {first.item():.9g}, which is no simple fraction")
    mode = call.attributes.get("coordinate_transformation_mode")
    is_centred = mode == "half_pixel_symmetric" and x.lengths[0] % ratio.denominator
    clock.whole(Fraction(x.rate, ratio.denominator))
    if mode == "align_corners" or is_centred or 2 * ratio.denominator > x.lengths[0]:
        raise Refused("stretches the whole sequence, so it looks ahead in time")
    if call.attributes.get("exclude_outside") and call.attributes["mode"] == "cubic":
        raise Refused("has weights of its own for the first positions")
    return ratio


def _resized_along(
    clock: Clock, call: OpCall, x: Stream, wanted: np.ndarray, other: np.ndarray
) -> Stream:
    ratio = _ratio(clock, call, x, wanted, other)
    up, down = ratio.numerator, ratio.denominator
    # The results of one period, far from the ends of a sequence.
    margin = ceiling(_MARGIN, down)
    size = (2 * margin + 1) * down
    clock.builder.program.afford((int(size * ratio), _MARGIN))
    sized = np.array([int(size * ratio)]) if wanted.dtype.kind == "i" else wanted
    taps, weights = (each[margin * up :][:up] for each in signals.resampling(call, size, sized))
    newest = np.maximum.accumulate(taps.max(1))
    width = int((newest - np.where(taps < 0, size, taps).min(1)).max()) + 1
    reads = newest[:, None] + np.arange(1 - width, 1)
    weights = (weights[:, None] * (taps[:, None] == reads[..., None])).sum(2)
    found = Taps(reads - margin * down, down, weights)
    if call.attributes["mode"] == "nearest":
        found = Taps(found.reads[:, 0], down)
    return picked(clock, x, found, [length * up // down for length in x.lengths])


RULES = dict.fromkeys(["Resize", "Upsample"], _resize)
