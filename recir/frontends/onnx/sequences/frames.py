"""Ops that carry the time axis through, and so work on each frame alone."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from recir.frontends.onnx.call import Live, OpCall, Refused
from recir.frontends.onnx.lowering import applied
from recir.frontends.onnx.program import Shape, compact, constant
from recir.frontends.onnx.sequences.axes import labels_of
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.streams import (
    ByLength,
    Stream,
    check_not_final,
    moved,
    once_for_each,
)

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
    if clock.is_guessed and (None, 1) in sizes:
        raise Refused("works along an axis of size 1 that may be time; export more than one step")
    like, operands = next(iter(streams.values())), list(call.operands)
    for place, operand in enumerate(operands):
        axis = labels[place].index(time) if time in labels[place] else None
        if operand is not None and axis is not None and operand.shape[axis] > 1:
            operands[place] = as_stream(clock, operand, axis, like)
    axes = [list(result).index(time) for result in results]
    return on_frames(clock, call.node, call.opset, operands, axes)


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
    is_guarded = any(stream.dtype.kind in "iu" for stream in streams.values())
    with clock.sparing(like) if is_guarded else nullcontext():
        frames = results([stream.frame for stream in streams.values()], like.rate)
    return [
        replace(like, frame=frame, axis=axis, prefix=tuple(row[place] for row in early))
        for place, (frame, axis) in enumerate(zip(frames, axes, strict=False))
    ]


def as_stream(clock: Clock, operand: Any, axis: int, like: Stream) -> Stream:
    """A tensor as long as a sequence of fixed length, which has to count or repeat itself."""
    if isinstance(operand, Stream):
        return operand
    check_not_final(operand)
    sizes = list(operand.shape)
    sizes[axis], rate = like.frame.shape[like.axis], like.rate
    outline = Stream(np.broadcast_to(0, sizes), axis, (), rate, like.outer, mover=clock.node)
    positions = outline.split(operand.ids if isinstance(operand, Live) else operand)
    outline = replace(outline, lengths=(len(positions),) * 2)
    if len(compact(positions)) == 1:
        frame = outline.joined(positions[:1].repeat(rate, 0))
        return replace(outline, frame=moved(operand, lambda _: frame))
    if isinstance(operand, np.ndarray):
        numbers = positions if positions.dtype.kind in "iu" else constant(positions)
        if not np.diff(numbers, 2, axis=0).any():
            step = numbers[1:2] - numbers[:1]
            start = np.concatenate([numbers[:1] + k * step for k in range(rate)])
            counting = outline.joined(clock.counted(start, rate * step).ids)
            return replace(outline, frame=Live(counting, operand.dtype))
        if found := _periodic(clock, outline, positions):
            return found
    raise Refused("reads a tensor that has its own value for each token of one fixed length")


def _periodic(clock: Clock, outline: Stream, positions: np.ndarray) -> Stream | None:
    """A constant that is the same for each token but near its ends, as overlapped windows are."""
    length, rate = len(positions), outline.rate
    middle = length // 2
    changes = (positions[rate:] != positions[:-rate]).reshape(max(length - rate, 0), -1).any(1)
    start = int(np.flatnonzero(changes[:middle]).max(initial=-1)) + 1
    stop = middle + int(np.flatnonzero(changes[middle:]).min(initial=length - rate - middle)) + rate
    if stop - start < max(3 * rate, middle):
        return None
    frame = outline.joined(positions[start : start + rate])
    found = replace(outline, frame=frame, lead=start, prefix=tuple(positions[:start]))
    return replace(clock.ended(found, (stop, stop)), lengths=outline.lengths)
