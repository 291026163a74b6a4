"""Ops that carry a state from position to position."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper

from recir.frontends.onnx import library
from recir.frontends.onnx.call import UNFINISHED, Live, OpCall, Refused, is_fixed, value_of
from recir.frontends.onnx.lowering import applied
from recir.frontends.onnx.ops import recurrent, reductions
from recir.frontends.onnx.program import A, B, C, IdTensor, constant
from recir.frontends.onnx.sequences.clock import Clock, Reach
from recir.frontends.onnx.sequences.frames import ACROSS, at_length
from recir.frontends.onnx.sequences.streams import (
    ByLength,
    Frame,
    Stream,
    check_not_final,
    follows_time,
    is_steady,
)
from recir.ir.functions import where

# From the states and some positions of each sequence to the states after those, and the rows.
Run = Callable[[list[Any], list[Stream]], tuple[list[Any], list[Stream]]]


def from_the_start(clock: Clock, streams: Sequence[Stream]) -> list[Stream]:
    """Aligned, with every position in some frame."""
    clock.reaches(Reach.RECURRENCE)
    return clock.aligned([stream.unmixed() for stream in streams], 0)


def recur(
    clock: Clock, streams: Sequence[Stream], starts: Sequence[Any], run: Run
) -> tuple[list[Live], list[Stream]]:
    """The final states so far, and the rows. The streams are `from_the_start`.

    A state waits at its start while the streams are late. If position 0 comes in the middle of a
    frame, each frame is run in two parts, and the state waits after each.
    """
    builder, like = clock.builder, streams[0]
    carried = [_Carried.of(clock, start) for start in starts]
    states: list[Any] = [each.value for each in carried]
    parts = []
    for start, stop in itertools.pairwise(sorted({0, -like.lead % like.rate, like.rate})):
        with clock.guarding(like, start):
            after, rows = run(states, [stream.part(start, stop) for stream in streams])
        if start < -like.lead:
            is_real = clock.since(-like.lead, like.rate)[start, ...]
            after = [
                Live(builder.map(where(A, B, C), is_real, value_of(new), value_of(old)), old.dtype)
                for new, old in zip(after, states, strict=True)
            ]
        states = after
        parts.append(rows)
    is_finished = clock.ends_with_input(like)
    final = f"the final state of {clock.node}" if is_finished else UNFINISHED
    finals = [each.advance(clock, new, final) for each, new in zip(carried, states, strict=True)]
    return finals, [_whole(clock, like, rows) for rows in zip(*parts, strict=True)]


def _whole(clock: Clock, like: Stream, parts: Sequence[Stream]) -> Stream:
    frame, axis = parts[0].frame, parts[0].axis
    if len(parts) > 1:
        joined = clock.builder.joined([value_of(part.frame) for part in parts], axis)
        frame = Live(clock.builder.ids(joined), frame.dtype)
    return replace(like, frame=frame, axis=axis)


@dataclass(frozen=True)
class _Carried:
    """A value that an op carries through time. `tensor` is None for a state of the graph's own."""

    value: Live
    tensor: IdTensor | None

    @staticmethod
    def of(clock: Clock, start: Any) -> _Carried:
        builder = clock.builder
        if isinstance(start, np.ndarray):
            tensor = builder.state(start.shape, start)
            return _Carried(Live(tensor.ids(), start.dtype), tensor)
        if not isinstance(start, Live):
            raise Refused("starts from a state that depends on the whole sequence")
        if set(builder.program.sources(start.ids)) <= set(builder.program.kept):
            return _Carried(replace(start, final=""), None)
        check_not_final(start)
        tensor = builder.state(start.shape)
        held = builder.map(where(A, B, C), clock.since(1)[0, ...], tensor.ids(), start.ids)
        return _Carried(Live(held, start.dtype), tensor)

    def advance(self, clock: Clock, result: Frame, final: str) -> Live:
        """Stores the new state, and returns it as the op's final one."""
        ids = clock.builder.ids(value_of(result))
        if self.tensor is None:
            clock.handed_on.append((self.value.ids, ids))
        else:
            clock.builder.assign(self.tensor, ids)
        return Live(ids, result.dtype, final)


def _running(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    if reductions.axes_of(call) != [x.axis]:
        return None
    if call.attributes["reverse"]:
        raise Refused("runs backwards, so it looks ahead in time")
    (x,), builder = from_the_start(clock, [x]), clock.builder
    start = reductions.RUNNING[call.op][1]
    once = helper.make_node("Add" if call.op == "CumSum" else "Mul", [], ["result"])

    def run(states: list[Any], parts: list[Stream]) -> tuple[list[Any], list[Stream]]:
        (total,), (part,) = states, parts
        if part.rate == 1:
            (after,) = applied(builder, once, 14, [total, part.frame])
            totals = builder.joined([total.ids, after.ids], x.axis)
        else:
            terms = Live(builder.joined([total.ids, value_of(part.frame)], x.axis), x.dtype)
            node = library.changed(call.node, exclusive=0)
            totals = applied(builder, node, call.opset, [terms, *call.operands[1:]])[0].ids
        shown = np.arange(part.rate) + (not call.attributes["exclusive"])
        last, rows = (Live(totals.take(at, x.axis), x.dtype) for at in ([-1], shown))
        return [last], [replace(part, frame=rows)]

    return recur(clock, [x], [np.full(x.shape_of(1), start, x.dtype)], run)[1]


def _cell(clock: Clock, call: OpCall, x: Stream) -> list[Any] | None:
    batch_first, count = call.attributes.get("layout", 0), 2 if call.op == "LSTM" else 1
    if x.axis != batch_first:
        return None
    clock.reaches(Reach.RECURRENCE)
    if call.attributes["direction"] != "forward":
        raise Refused("runs backwards along time, so it looks ahead")
    operands = [call.operand(place) for place in range(4 + 2 * count)]
    if operands[4] is not None and _covers(clock, call, x):
        operands[4] = None
    if follows_time(operands[4]):
        raise Refused("has sequence_lens that depend on the whole sequence")
    weights, lengths, peepholes = operands[1:4], operands[4], operands[5 + count :]
    for operand in (*weights, lengths, *peepholes):
        check_not_final(operand)
        if follows_time(operand):
            raise Refused(ACROSS)
    token = None if lengths is None else clock.counted(constant(0), constant(x.unmixed().rate)).ids
    (x,), shape = from_the_start(clock, [x]), [1, 1, operands[2].shape[-1]]
    shape[1 - batch_first] = x.shape[1 - batch_first]
    starts = [np.zeros(shape, x.dtype) if o is None else o for o in operands[5 : 5 + count]]
    node = library.changed(call.node, 1 + count)

    def run(states: list[Any], parts: list[Stream]) -> tuple[list[Any], list[Stream]]:
        (part,), left = parts, None
        if token is not None:
            ends = value_of(lengths), token, constant(part.lead)
            left = Live(clock.builder.map(A - (B + C), *ends), lengths.dtype)
        given = [part.frame, *weights, left, *states, *peepholes]
        rows, *after = applied(clock.builder, node, call.opset, given)
        return after, [replace(part, frame=rows)]

    finals, rows = recur(clock, [x], starts, run)
    return [*rows, *finals]


def _covers(clock: Clock, call: OpCall, x: Stream) -> bool:
    """Whether the `sequence_lens` never end a sequence before its last position."""
    given = call.operands[4]
    if is_fixed(given):
        return bool((given >= clock.exported_size(x)).all())
    covered = (
        (at_length(call, probe).operands[4] >= x.shape_at(probe)[x.axis]).all() for probe in (0, 1)
    )
    return isinstance(given, ByLength) and is_steady(given) and all(covered)


RULES = {**dict.fromkeys(reductions.RUNNING, _running), **dict.fromkeys(recurrent.CELLS, _cell)}
