"""Ops that slide a window along time. The positions that it reaches back to are a history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import onnx
from onnx import helper

from recir.frontends.onnx import library
from recir.frontends.onnx.call import Live, OpCall, Refused, is_fixed
from recir.frontends.onnx.lowering import applied
from recir.frontends.onnx.ops import windows
from recir.frontends.onnx.sequences.clock import Clock, Reach
from recir.frontends.onnx.sequences.frames import BY_LENGTH, at_length, on_frames
from recir.frontends.onnx.sequences.streams import (
    Frame,
    Stream,
    ceiling,
    check_not_final,
    follows_time,
    once_for_each,
)

_MOST_PADDING = 2**20  # positions


@dataclass(frozen=True)
class Sliding:
    """Window `j` reads `span` positions from `stride * j` on, and gives `results` positions."""

    span: int
    stride: int = 1
    results: int = 1
    dilation: int = 1

    def complete(self, positions: int) -> int:
        """How many windows lie within the first positions."""
        return ceiling(positions - self.span + 1, self.stride)


def slid(
    clock: Clock,
    x: Stream,
    sliding: Sliding,
    compute: Callable[[Any], Any],
    lengths: Sequence[int],
    skipped: int = 0,
) -> Stream:
    """Slides a window along a stream.

    `compute` takes the positions of some windows in a row, and gives their results. The result is
    without its first `skipped` positions, and has `lengths` then.
    """
    span, stride, results = sliding.span, sliding.stride, sliding.results
    clock.reaches(Reach.HISTORY if max(span, stride, results) > 1 else Reach.NONE)
    count = clock.whole(Fraction(x.rate, stride))  # of windows a token
    last = ceiling(lengths[0] + skipped, results) - 1
    clock.leaves_over(x, x.lengths[0] - last * stride - span)
    first = sliding.complete(x.lead)
    if x.copies:
        first = min(first, -count * x.first_token)

    def constants(taps: Sequence[np.ndarray]) -> list[np.ndarray]:
        whole = np.concatenate(taps, x.axis).take(np.arange(span) // sliding.dilation, x.axis)
        return np.split(compute(whole), results, x.axis)

    starts = range(0, first * stride, stride)
    early = once_for_each(constants, [x.prefix[k : k + span : sliding.dilation] for k in starts])
    reach = x.lead - first * stride
    positions = clock.window(x, max(reach, 0))[max(-reach, 0) :][: (count - 1) * stride + span]
    found = Stream(
        compute(Live(x.joined(clock.builder.ids(positions)), x.dtype)),
        x.axis,
        tuple(length + skipped for length in lengths),
        count * results,
        lead=first * results,
        prefix=tuple(position for part in early for position in part),
        lost=max(first - sliding.complete(x.lead - x.lost), 0) * results,
        culprit=x.culprit if x.lead < 0 or span == stride == 1 else clock.node,
    )
    return clock.ended(clock.sliced(found, skipped), lengths)


def shifted(clock: Clock, x: Stream, count: int, fill: Any = 0, mode: str = "constant") -> Stream:
    """Puts `count` positions of padding before a stream. A negative count cuts them off."""
    if count <= 0:
        return clock.sliced(x, -count)
    if count > _MOST_PADDING:
        raise Refused(f"pads time by {count:,} positions, which is more than 2^20")
    copies = {"constant": (), "edge": (count,) * count, "reflect": range(2 * count, count, -1)}
    if mode not in copies:
        raise Refused("pads time with the end of the sequence, so it looks ahead")
    return clock.padded(x, [np.full(x.shape_of(1), fill, x.dtype)] * count, tuple(copies[mode]))


def _applied_to_windows(
    clock: Clock,
    call: OpCall,
    node: onnx.NodeProto,
    x: Stream,
    sliding: Sliding,
    lengths: Sequence[int],
    skipped: int = 0,
) -> Stream:
    """Applies an op to a stream's windows. `node` is the call's without its padding along time."""
    others = call.operands[1:]
    for operand in others:
        check_not_final(operand)
    if not is_fixed(others) and x.lead >= sliding.span:  # no result is a constant then
        x = clock.delayed(x, sliding.span - 1)

    def compute(positions: Frame) -> Frame:
        return applied(clock.builder, node, call.opset, [positions, *others])[0]

    return slid(clock, x, sliding, compute, lengths, skipped)


def _convolved(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    """A convolution or a pool."""
    if x.axis < 2 or any(map(follows_time, call.operands[1:])):
        return None
    geometry, along = windows.windows_of(call), x.axis - 2
    window, other = geometry[along], windows.windows_of(at_length(call, 1))[along]
    reach, stride, before = window.reach, window.stride, window.before
    clock.reaches(Reach.HISTORY if reach or stride > 1 else Reach.NONE)
    x, changes, skipped = x.unmixed(), dict[str, Any](auto_pad=None, output_shape=None), 0
    if call.op == "ConvTranspose":
        # Each position gives `stride` results, to which the `back` positions before it add.
        back = reach // stride
        sliding = Sliding(back + 1, 1, stride, window.dilation if stride == 1 else 1)
        geometry[along] = replace(window, before=back * stride, after=max(reach + 1 - stride, 0))
        changes["output_padding"] = call.attributes.get("output_padding", [0] * len(geometry))[:]
        changes["output_padding"][along] = max(stride - reach - 1, 0)
        before, skipped = back - before // stride, before % stride
    else:
        clock.whole(Fraction(x.rate, stride))  # before the padding, which may follow a remainder
        sliding = Sliding(reach + 1, stride, 1, window.dilation)
        geometry[along] = replace(window, before=0, after=0)
    if window.before != other.before:
        raise Refused(BY_LENGTH)
    pads = [w.before for w in geometry] + [w.after for w in geometry]
    node, lengths = library.changed(call.node, pads=pads, **changes), (window.count, other.count)

    def result(x: Stream, node: onnx.NodeProto) -> Stream:
        x = shifted(clock, x, before, -np.inf if call.op == "MaxPool" else 0)
        return _applied_to_windows(clock, call, node, x, sliding, lengths, skipped)

    if call.op == "AveragePool" and before and not call.attributes["count_include_pad"]:
        one = np.ones(x.shape_of(1), x.dtype)
        ones = replace(x, frame=np.ones(x.frame.shape, x.dtype), prefix=(one,) * len(x.prefix))
        means = [result(each, library.changed(node, count_include_pad=1)) for each in (x, ones)]
        return on_frames(clock, helper.make_node("Div", [], ["result"]), 13, means, [x.axis])
    return [result(x, node)]


def _stft(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    if x.axis != 1 or any(map(follows_time, call.operands[1:])):
        return None
    (step,) = call.integers("step", 1) or [1]
    (span,) = call.integers("length", 3) or call.operands[2].shape
    if min(step, span) < 1:
        raise Refused("has a frame or a step below 1")
    x, sliding = x.unmixed(), Sliding(span, step)
    lengths = [sliding.complete(length) for length in x.lengths]
    return [_applied_to_windows(clock, call, call.node, x, sliding, lengths)]


def _blocks(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    """Moves blocks of positions into the channels, or out of them."""
    if x.axis < 2:
        return None
    x, size = x.unmixed(), call.attributes["blocksize"]
    sliding = Sliding(1, 1, size) if call.op == "DepthToSpace" else Sliding(size, size)
    lengths = [sliding.complete(length) * sliding.results for length in x.lengths]
    return [_applied_to_windows(clock, call, call.node, x, sliding, lengths)]


RULES = {
    **dict.fromkeys(["Conv", "ConvTranspose", *windows.POOLS], _convolved),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _blocks),
    "STFT": _stft,
}
