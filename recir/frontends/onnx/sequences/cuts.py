"""Ops that pad a sequence, or take some of its positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from recir.errors import worded
from recir.frontends.onnx.call import Live, OpCall, Refused, UnsupportedOp, is_fixed
from recir.frontends.onnx.ops import movement
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.frames import BY_LENGTH, at_length, on_frames
from recir.frontends.onnx.sequences.gathers import REDUCES, Taps, last, picked
from recir.frontends.onnx.sequences.streams import ByLength, Stream, ceiling, is_steady
from recir.frontends.onnx.sequences.windows import shifted
from recir.frontends.onnx.weights import fixed

UNBOUNDED = 2**80  # the positions lost by a cut that differs from length to length

_SHORTEST_BLOCK = 1024  # a constant end from here on bounds the length, and picks no part
_TO_THE_END = 2**31 - 1  # exporters write this or more for the open end of a slice


def _pad(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    if any(isinstance(operand, Stream) for operand in call.operands[1:]):
        return None
    given, mode = call.operand(1), call.attributes["mode"]
    amounts = given.at if isinstance(given, ByLength) else [given] * 2
    calls = (replace(call, operands=[x, each, *call.operands[2:]]) for each in amounts)
    tried = np.array([movement.pads_of(each) for each in calls], np.int64)
    before, after = int(tried[0, x.axis, 0]), tried[:, x.axis, 1].tolist()
    tried[:, x.axis, 1] = 0
    if (tried != tried[0]).any() or isinstance(call.operand(2), ByLength):
        raise Refused(BY_LENGTH)
    if before > 0 and mode == "constant" and isinstance(call.operand(2), Live):
        raise UnsupportedOp("along time with a value known only at run time")
    tried[:, x.axis], value = 0, call.operand(2)
    value = np.array(call.attributes.get("value", 0), x.dtype) if value is None else value
    node = helper.make_node("Pad", [], ["result"], mode=mode)
    (x,) = on_frames(clock, node, 19, [x, tried[0].T.ravel(), value], [x.axis])
    if not before and not any(after):
        if tried.any():
            clock.check_not_guessed()
        return [x]
    x = x.unmixed()
    lengths = [length + more for length, more in zip(x.lengths, after, strict=False)]
    if lengths[0] == lengths[1] and after[0] != after[1]:
        # An exporter has left the example's padded length.
        clock.fix_length(x, lengths[0])
    clock.is_cut |= len(set(after)) > 1
    fill = fixed(value).reshape(()) if before > 0 and mode == "constant" else 0
    x = shifted(clock, x, before, fill, mode)
    return [_ended(clock, x, [length + before for length in lengths])]


def _ended(clock: Clock, x: Stream, lengths: Sequence[int]) -> Stream:
    """Refuses a cut that grows with the sequence.

    One to a multiple of some number looks like that until a later op has made the token as long.
    And of the first few positions, often only the shape is wanted. So those two go on, and are
    refused only if they come to an output.
    """
    cuts = [max(old - new, 0) for old, new in zip(x.lengths, lengths, strict=True)]
    found = clock.ended(x, lengths)
    if cuts[0] == cuts[1] or len(set(clock.beyond(found))) == 1:
        return found
    if 8 * max(cuts) > x.lengths[0] and lengths[0] != lengths[1]:
        raise Refused(REDUCES)
    return replace(found, lost=UNBOUNDED, culprit=clock.node)


def concat(clock: Clock, call: OpCall) -> Stream:
    """Along time. What comes after the sequence is padding that no row may need."""
    place, *more = (k for k, operand in enumerate(call.operands) if not is_fixed(operand))
    x, axis = call.operands[place], call.axis()
    tails = [call.operands[k] for k in more]
    if not isinstance(x, Stream) or any(_is_long(clock, tail) for tail in tails):
        raise Refused(
            "joins along time what is not constant; if that is a cache, load the graph as a step "
            "graph, with "
            + worded("state= and a length in shapes=", "--state and a length in --shape")
        )
    before = sum(part.shape[axis] for part in call.operands[:place])
    after = [sum(o.shape[axis] for o in at_length(call, k).operands[place + 1 :]) for k in (0, 1)]
    if not before and not any(after):
        return x
    clock.is_cut |= any(isinstance(tail, ByLength) for tail in tails)
    x = x.unmixed()
    front = [position for part in call.operands[:place] for position in x.split(part)]
    shared = {position.tobytes(): position for position in front}
    x = clock.padded(x, [shared[position.tobytes()] for position in front])
    return clock.ended(x, [length + more for length, more in zip(x.lengths, after, strict=True)])


def _is_long(clock: Clock, part: Any) -> bool:
    return isinstance(part, Stream) and not (clock.is_open and part.lengths[0] == part.lengths[1])


def _slice(clock: Clock, call: OpCall, x: Stream) -> list[Any] | None:
    along, rest = [], []
    for probe in (0, 1):
        spans = movement.spans_of(at_length(call, probe))
        start, end, step = spans.pop(x.axis, (0, _TO_THE_END, 1))
        length = x.shape_at(probe)[x.axis]
        if step < 0:
            raise Refused("reverses time, so it looks ahead")
        is_constant = isinstance(call.operand(2), np.ndarray | None)
        if clock.is_open and is_constant and _SHORTEST_BLOCK <= end < _TO_THE_END:
            clock.is_cut, end = True, _TO_THE_END
        bounds = (-start, end) if is_constant else (-start,)
        if clock.is_open and any(length < bound < _TO_THE_END for bound in bounds):
            raise Refused("cuts the sequence at a fixed length")
        if end == 1 and clock.tokens[0] == 1:
            raise Refused(
                "takes the first position, or one for each token, which an export of one token "
                "does not tell apart; export it with an open length, or with several tokens"
            )
        along.append((*slice(start, end, step).indices(length), length))
        rest.append(spans)
    starts, ends, steps, lengths = zip(*along, strict=True)
    # At a fixed length, a longer tail may as well be all but the first positions.
    tail = lengths[0] - starts[0] if (ends, steps) == (lengths, (1, 1)) else 0
    is_tail = (tail > 0 if clock.is_open else tail == 1) and tail == lengths[1] - starts[1]
    is_regular = is_tail or (starts[0], steps[0]) == (starts[1], steps[1])
    if not is_regular or rest[0] != rest[1] or not all(map(is_steady, call.operands[1:])):
        raise Refused(REDUCES)
    if rest[0]:
        firsts, lasts, strides = np.array(list(rest[0].values()), np.int64).T
        operands = [x, firsts, lasts, np.array(list(rest[0]), np.int64), strides]
        (x,) = on_frames(clock, helper.make_node("Slice", [], ["result"]), 13, operands, [x.axis])
    if (starts, ends, steps) == ((0, 0), lengths, (1, 1)):
        return [x]
    if is_tail:
        return [last(clock, x, tail)]
    if ends[0] <= starts[0]:
        raise Refused(REDUCES)
    x = clock.sliced(_ended(clock, x.unmixed(), ends), starts[0])
    if steps[0] > 1:
        counts = [ceiling(length, steps[0]) for length in x.lengths]
        x = picked(clock, x, Taps(np.array([0]), steps[0]), counts)
    return [x]


RULES = {"Pad": _pad, "Slice": _slice}
