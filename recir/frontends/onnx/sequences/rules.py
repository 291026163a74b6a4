"""An op on whole sequences, as an op on one frame and some state."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from recir.frontends.onnx import library
from recir.frontends.onnx.call import LOWERINGS, OpCall, Refused, UnsupportedOp, is_fixed
from recir.frontends.onnx.lowering import applied
from recir.frontends.onnx.ops.elementwise import ELEMENTWISE
from recir.frontends.onnx.sequences import cuts, gathers, recurrences, resizing, shapes, windows
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.frames import at_length, frame_by_frame
from recir.frontends.onnx.sequences.streams import ByLength, Stream, by_length

_SMALL = 2**14  # elements
# These return None if they do not work along time after all.
_ALONG_TIME: dict[str, Callable[[Clock, OpCall, Stream], list[Any] | None]] = {
    **cuts.RULES,
    **gathers.RULES,
    **recurrences.RULES,
    **resizing.RULES,
    **windows.RULES,
}


def lowered_in_time(clock: Clock, node: onnx.NodeProto, opset: int, operands: list[Any]) -> list:
    call = OpCall(clock.builder, node, opset, operands, library.attributes_of(node, opset))
    if not all(is_fixed(o) or isinstance(o, ByLength) or _has_table(clock, o) for o in operands):
        return _lowered(clock, call)
    results = _unclipped(clock, call) or _lowered(clock, call)
    tables = functools.cache(functools.partial(_tables, clock, call))
    for place, result in enumerate(results):
        if isinstance(result, Stream):
            clock.tables.setdefault(result, functools.partial(lambda k, at: tables(at)[k], place))
    return results


def _has_table(clock: Clock, operand: Any) -> bool:
    return isinstance(operand, Stream) and operand in clock.tables


def _tables(clock: Clock, call: OpCall, probe: int) -> list[np.ndarray]:
    """The whole results at one of the lengths. Few ops ever ask for them."""
    pairs = zip(call.operands, at_length(call, probe).operands, strict=True)
    whole = [clock.tables[o](probe) if isinstance(o, Stream) else own for o, own in pairs]
    return applied(clock.builder, call.node, call.opset, whole)


def _unclipped(clock: Clock, call: OpCall) -> list[Stream] | None:
    """Positions that are kept below the length. Only a gather takes them, by their table."""
    kinds = {type(operand) for operand in call.operands}
    if call.op not in ("Clip", "Min") or not kinds >= {Stream, ByLength}:
        return None
    operands = [o.at[-1] if isinstance(o, ByLength) else o for o in call.operands]
    (found,) = _lowered(clock, replace(call, operands=operands))
    return [replace(found, lost=cuts.UNBOUNDED, culprit=clock.node)]


def _lowered(clock: Clock, call: OpCall) -> list:
    node, opset, operands = call.node, call.opset, call.operands
    op, first = call.op, operands[0]
    streams = [operand for operand in operands if isinstance(operand, Stream)]
    is_appending = op == "Concat" and any(stream.axis == call.axis() for stream in streams)
    if (op in ELEMENTWISE or op == "Concat") and not is_appending:
        _check_lengths(clock, streams)
    shapes.check_sizes(clock, call)
    one, other = (library.inferred(node, opset, at_length(call, k).operands)[0][1] for k in (0, 1))
    is_constant = all(is_fixed(o) or isinstance(o, ByLength) for o in operands)
    if is_constant and (one == other or _stays_small(call)):
        return _on_lengths(call)
    if op in shapes.RULES and one is not None and other is not None:
        return [shapes.RULES[op](clock, call, one, other)]
    if op not in LOWERINGS:
        raise UnsupportedOp("")
    if is_appending:
        return [cuts.concat(clock, call)]
    rule = _ALONG_TIME.get(op) if isinstance(first, Stream) else None
    found = rule(clock, call, first) if rule else None
    if found is not None:
        return found
    if op in recurrences.RULES or op in windows.RULES:
        clock.check_not_guessed()
    return frame_by_frame(clock, call)


def _stays_small(call: OpCall) -> bool:
    """Whether the result of an op on constants does so for the longest sequence."""
    shape = library.inferred(call.node, call.opset, at_length(call, -1).operands)[0][1]
    return shape is not None and math.prod(shape) <= _SMALL


def _check_lengths(clock: Clock, streams: list[Stream]) -> None:
    """Before shape inference, whose error would name a length that the user never gave."""
    if len({stream.axis - len(stream.shape) for stream in streams}) > 1:
        return
    if len({stream.frame.shape[stream.axis] for stream in streams}) > 1:
        raise Refused("combines sequences of different rates")
    if len({stream.shape[stream.axis] for stream in streams}) > 1:
        clock.misfit("combines sequences of different lengths")


def _on_lengths(call: OpCall) -> list[ByLength | np.ndarray]:
    """Arithmetic on the length of the sequence, at each length that is tried."""
    count = max(len(o.at) for o in call.operands if isinstance(o, ByLength))
    tried = [at_length(call, probe).operands for probe in range(count)]
    results = [applied(call.builder, call.node, call.opset, operands) for operands in tried]
    if call.op == "Equal" or (call.op == "Cast" and call.attributes["to"] == onnx.TensorProto.BOOL):
        # Sides that change their order are equal at a length in between, which the last stands for.
        orders = np.array([first > (rest or [0])[0] for first, *rest in tried])
        crosses, usual = orders.any(0) != orders.all(0), results[0][0]
        results[-1] = [np.where(crosses, ~usual, results[-1][0])]
    return list(map(by_length, *results))
