"""Ops that carry the time axis through, and so work on each frame alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from recir.frontends.onnx.call import Live, OpCall, Refused
from recir.frontends.onnx.lowering import applied
from recir.frontends.onnx.program import Shape
from recir.frontends.onnx.sequences.axes import labels_of
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.streams import (
    ByLength,
    Stream,
    check_not_final,
    once_for_each,
)
from recir.frontends.onnx.sequences.tables import TOO_SHORT, as_stream, settled

ACROSS = "works across time, so it looks ahead"
BY_LENGTH = "depends on the length of the sequence, so it looks ahead in time"


@dataclass(frozen=True)
class _Extent:
    """A tensor as shape inference needs it."""

    shape: Shape
    dtype: np.dtype


def at_length(call: OpCall, probe: int) -> OpCall:
    """The call at one of the clock's lengths."""

    def one(operand: Any) -> Any:
        if isinstance(operand, Stream):
            return _Extent(operand.shape_at(probe), operand.dtype)
        return operand.at[probe] if isinstance(operand, ByLength) else operand

    return replace(call, operands=[one(operand) for operand in call.operands])


def frame_by_frame(clock: Clock, call: OpCall) -> list[Stream]:
    if any(isinstance(operand, ByLength) for operand in call.operands):
        raise Refused(BY_LENGTH)
    given, results = labels_of(call)
    labels = [list(own) for own in given] + [[]] * len(call.operands)
    streams = {k: o for k, o in enumerate(call.operands) if isinstance(o, Stream)}
    time, *others = {dict(enumerate(labels[k])).get(s.axis) for k, s in streams.items()}
    if others or time is None or time not in results[0]:
        raise Refused(ACROSS)
    sizes = (pair for k, s in streams.items() for pair in zip(labels[k], s.shape, strict=False))
    if (None, 1) in sizes:
        clock.check_not_guessed()
    like, operands = next(iter(streams.values())), list(call.operands)
    for place, operand in enumerate(operands):
        axis = labels[place].index(time) if time in labels[place] else None
        if operand is None or axis is None or place in streams:
            continue
        if operand.shape[axis] > 1:
            operands[place] = as_stream(clock, operand, axis, like)
        elif clock.exported_size(like) <= 1 and call.op != "PRelu":  # whose operand is its slopes
            raise Refused(TOO_SHORT)
    if not all(stream in clock.tables for stream in streams.values()):
        operands = [settled(clock, o) if isinstance(o, Stream) else o for o in operands]
    axes = [list(result).index(time) for result in results]
    return _earliest(clock, replace(call, operands=operands), axes)


def _earliest(clock: Clock, call: OpCall, axes: list[int]) -> list[Stream]:
    """First positions that are multiplied by zero need not be waited for.

    An interpolation that is spelt out reads the second position for its first results in that way.
    """
    found = on_frames(clock, call.node, call.opset, call.operands, axes)
    streams = [operand for operand in call.operands if isinstance(operand, Stream)]
    regular = {stream: clock.regular[stream] for stream in streams if stream in clock.regular}
    if not regular:
        return found
    count = max(count for _, count in regular.values())
    operands = [regular.get(o, [o])[0] if isinstance(o, Stream) else o for o in call.operands]
    others = on_frames(clock, call.node, call.opset, operands, axes)
    firsts = (s.prefix[:count] for s in streams if s.lead >= count and not s.copies)
    if call.op == "Mul" and any(not np.any(first) for first in firsts):
        return others
    clock.regular |= {one: (other, count) for one, other in zip(found, others, strict=True)}
    return found


def on_frames(
    clock: Clock, node: onnx.NodeProto, opset: int, operands: list[Any], axes: Sequence[int]
) -> list[Stream]:
    """Applies the node to the frames, and to each constant position before the first token.

    An operand that depends on the number of positions is given as a function of that.
    """
    streams = {k: operand for k, operand in enumerate(operands) if isinstance(operand, Stream)}
    if len({stream.outer for stream in streams.values()}) > 1:
        raise Refused(ACROSS)
    for operand in operands:
        check_not_final(operand)
    most = 0 if any(isinstance(operand, Live) for operand in operands) else None
    streams = dict(zip(streams, clock.aligned(list(streams.values()), most), strict=True))

    def results(frames: Sequence[Any], count: int = 1) -> list[Any]:
        chosen = {k: o(count) if callable(o) else o for k, o in enumerate(operands)}
        chosen |= zip(streams, frames, strict=True)
        return applied(clock.builder, node, opset, list(chosen.values()))

    like = next(iter(streams.values()))
    early = once_for_each(results, list(zip(*(s.prefix for s in streams.values()), strict=True)))

    def on_parts(parts: list[Stream]) -> list[Any]:
        return results([part.frame for part in parts], parts[0].rate)

    aligned = list(streams.values())
    has_integers = any(stream.dtype.kind in "iu" for stream in aligned)  # only they have guards
    frames = clock.guarded(aligned, on_parts) if has_integers else on_parts(aligned)
    return [
        replace(like, frame=frame, axis=axis, prefix=tuple(row[place] for row in early))
        for place, (frame, axis) in enumerate(zip(frames, axes, strict=False))
    ]
