"""An op on whole sequences, as an op on one frame and some state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from recir.frontends.onnx import library
from recir.frontends.onnx.call import (
    LOWERINGS,
    Live,
    OpCall,
    Refused,
    UnsupportedOp,
    is_fixed,
    value_of,
)
from recir.frontends.onnx.lowering import applied
from recir.frontends.onnx.ops import movement, recurrent, reductions, windows
from recir.frontends.onnx.program import A, B, Shape, constant
from recir.frontends.onnx.sequences.axes import labels_of
from recir.frontends.onnx.sequences.streams import (
    ByLength,
    Clock,
    FixedLength,
    Reach,
    Stream,
    by_length,
    check_not_final,
    follows_time,
    moved,
)
from recir.ir.functions import where

_ACROSS = "works across time, so it looks ahead"
_SHORTEST_BLOCK = 1024  # a constant end from here on bounds the length, and picks no part
_TO_THE_END = 2**31 - 1  # exporters write this or more for the open end of a slice


@dataclass(frozen=True)
class _Extent:
    """A tensor as shape inference needs it."""

    shape: Shape
    dtype: np.dtype


def lowered_in_time(clock: Clock, node: onnx.NodeProto, opset: int, operands: list[Any]) -> list:
    call = OpCall(clock.builder, node, opset, operands, library.attributes_of(node, opset))
    op, first = call.op, operands[0]
    shapes = [library.inferred(node, opset, _at(call, probe))[0][1] for probe in (0, 1)]
    only_constants = all(is_fixed(o) or isinstance(o, ByLength) for o in operands)
    if only_constants and shapes[0] == shapes[1]:
        return _on_lengths(call)
    if op in _SHAPERS and shapes[0] is not None and shapes[1] is not None:
        return [_SHAPERS[op](clock, call, shapes[0], shapes[1])]
    if op not in LOWERINGS:
        raise UnsupportedOp("")
    if op == "Concat" and any(isinstance(o, Stream) and o.axis == call.axis() for o in operands):
        return [_concat(clock, call)]
    rule = _ALONG_TIME.get(op) if isinstance(first, Stream) else None
    found = rule(clock, call, first) if rule else None
    return _frame_by_frame(clock, call) if found is None else found


def _on_lengths(call: OpCall) -> list[ByLength | np.ndarray]:
    """Arithmetic on the length of the sequence, at each length that is tried."""
    count = max(len(o.at) for o in call.operands if isinstance(o, ByLength))
    tried = [_at(call, probe) for probe in range(count)]
    results = [applied(call.builder, call.node, call.opset, operands) for operands in tried]
    if call.op == "Equal" or (call.op == "Cast" and call.attributes["to"] == onnx.TensorProto.BOOL):
        # Sides that change their order are equal at a length in between, which the last stands for.
        orders = np.array([first > (rest or [0])[0] for first, *rest in tried])
        crosses, usual = orders.any(0) != orders.all(0), results[0][0]
        results[-1] = [np.where(crosses, ~usual, results[-1][0])]
    return list(map(by_length, *results))


def _at(call: OpCall, probe: int) -> list[Any]:
    """The operands at one of the clock's lengths."""

    def one(operand: Any) -> Any:
        if isinstance(operand, Stream):
            return _Extent(operand.shape_at(probe), operand.dtype)
        return operand.at[probe] if isinstance(operand, ByLength) else operand

    return [one(operand) for operand in call.operands]


def _frame_by_frame(clock: Clock, call: OpCall) -> list[Stream]:
    """An op that carries the time axis through."""
    if any(isinstance(operand, ByLength) for operand in call.operands):
        raise Refused("depends on the length of the sequence, so it looks ahead in time")
    given, results = labels_of(call)
    labels = [list(own) for own in given] + [[]] * len(call.operands)
    streams = {k: o for k, o in enumerate(call.operands) if isinstance(o, Stream)}
    time, *others = {dict(enumerate(labels[k])).get(s.axis) for k, s in streams.items()}
    if others or time is None or time not in results[0]:
        raise Refused(_ACROSS)
    sizes = (pair for k, s in streams.items() for pair in zip(labels[k], s.shape, strict=False))
    if clock.is_guessed and (None, 1) in sizes:
        raise Refused("works along an axis of size 1 that may be time; export more than one step")
    like, operands = next(iter(streams.values())), list(call.operands)
    for place, operand in enumerate(operands):
        axis = labels[place].index(time) if time in labels[place] else None
        if operand is not None and axis is not None and operand.shape[axis] > 1:
            operands[place] = clock.as_stream(operand, axis, like)
    axes = [list(result).index(time) for result in results]
    return _on_frames(clock, call.node, call.opset, operands, axes)


def _on_frames(
    clock: Clock, node: onnx.NodeProto, opset: int, operands: list[Any], axes: Sequence[int]
) -> list[Stream]:
    """Applies the node to the frames, and to the constant ones that come before the first token."""
    streams = {k: operand for k, operand in enumerate(operands) if isinstance(operand, Stream)}
    if len({(s.outer, s.frame.shape[s.axis]) for s in streams.values()}) > 1:
        raise Refused(_ACROSS)
    for operand in operands:
        check_not_final(operand)
    most = 0 if any(isinstance(operand, Live) for operand in operands) else math.inf
    streams = dict(zip(streams, clock.aligned(list(streams.values()), most), strict=True))

    def results(frames: Sequence[Any]) -> list[Any]:
        chosen = dict(enumerate(operands)) | dict(zip(streams, frames, strict=True))
        return applied(clock.builder, node, opset, list(chosen.values()))

    early = _once_for_each(results, list(zip(*(s.prefix for s in streams.values()), strict=True)))
    like, frames = next(iter(streams.values())), results([s.frame for s in streams.values()])
    return [
        replace(like, frame=frame, axis=axis, prefix=tuple(row[place] for row in early))
        for place, (frame, axis) in enumerate(zip(frames, axes, strict=False))
    ]


def _once_for_each(compute: Callable[[Sequence[Any]], Any], groups: Sequence[Any]) -> list:
    """Padding repeats one frame many times, so the results are shared as the frames are."""
    keys = [tuple(map(id, group)) for group in groups]
    found = {key: compute(group) for key, group in dict(zip(keys, groups, strict=True)).items()}
    return [found[key] for key in keys]


def _with_frame_shape(clock: Clock, op: str, x: Stream, shape: Sequence[int], axis: int) -> Stream:
    node = helper.make_node(op, [], ["result"])
    return _on_frames(clock, node, 13, [x, np.array(shape, np.int64)], [axis])[0]


def _reshape(clock: Clock, call: OpCall, shape: Shape, other: Shape) -> Stream:
    x = call.operands[0]
    if isinstance(x, Stream):
        slower = math.prod(x.frame.shape[: x.axis]) * x.outer
        for axis in range(len(shape)):
            outer, misfit = divmod(slower, math.prod(shape[:axis]))
            frame = [n // x.lengths[0] if k == axis else n for k, n in enumerate(shape)]
            if not misfit and frame[axis] and frame[axis] % outer == 0:
                found = replace(x, frame=np.broadcast_to(0, frame), axis=axis)
                if (found.shape_at(0), found.shape_at(1)) == (shape, other):
                    return replace(_with_frame_shape(clock, "Reshape", x, frame, axis), outer=outer)
        positions, misfit = divmod(math.prod(shape), max(math.prod(x.frame.shape), 1))
        length = positions + clock.lengths[0] - x.lengths[0]
        if shape == other and not misfit and length > 1 and clock.is_open:
            raise FixedLength(length)
        if shape == other and not misfit and length == positions == x.frame.shape[x.axis] == 1:
            # The export of one step. Time keeps its place among neighbouring axes of size 1.
            places, own = _unit_axes(shape, slower), _unit_axes(x.frame.shape, slower)
            for axis in places[: own.index(x.axis) + 1][-1:]:
                clock.is_guessed = True
                return _with_frame_shape(clock, "Reshape", x, shape, axis)
    raise Refused("splits the time axis, or fixes its length")


def _unit_axes(shape: Shape, slower: int) -> list[int]:
    """The axes of size 1 that have so many elements before them."""
    return [k for k, size in enumerate(shape) if size == 1 and math.prod(shape[:k]) == slower]


def _growing_axis(clock: Clock, shape: Shape, other: Shape) -> tuple[int, tuple[int, int]]:
    """The one axis of a new tensor that follows time, and its lengths."""
    axis, *more = (axis for axis in range(len(shape)) if shape[axis] != other[axis])
    if more or other[axis] - shape[axis] != clock.lengths[1] - clock.lengths[0]:
        raise Refused("makes a tensor that grows faster or slower than the sequence")
    return axis, (shape[axis], other[axis])


def _expand(clock: Clock, call: OpCall, shape: Shape, other: Shape) -> Stream:
    x = call.operands[0]
    if call.op == "ConstantOfShape":
        fill = call.attributes.get("value")
        x = np.zeros(1, np.float32) if fill is None else onnx.numpy_helper.to_array(fill)
    if call.op == "Tile" and not isinstance(call.operands[1], ByLength):
        return _frame_by_frame(clock, call)[0]
    if isinstance(x, ByLength):
        raise Refused("depends on the length of the sequence, so it looks ahead in time")
    if not isinstance(x, Stream):
        axis, lengths = _growing_axis(clock, shape, other)
        check_not_final(x)
        raised = moved(
            x, lambda frame: frame.reshape((1,) * (len(shape) - frame.ndim) + frame.shape)
        )
        x = Stream(raised, axis, lengths, mover=clock.node)
    axis = x.axis + len(shape) - len(x.shape)
    frame = [x.frame.shape[x.axis] if k == axis else size for k, size in enumerate(shape)]
    grown = replace(x, frame=np.broadcast_to(0, frame), axis=axis)
    if (grown.shape_at(0), grown.shape_at(1)) != (shape, other):
        raise Refused(_ACROSS)
    if call.op == "Tile":
        counts = [size // own for size, own in zip(frame, x.frame.shape, strict=True)]
        return _with_frame_shape(clock, "Tile", x, counts, axis)
    return _with_frame_shape(clock, "Expand", x, frame, axis)


def _range(clock: Clock, call: OpCall, shape: Shape, other: Shape) -> Stream:
    start, _, step = call.operands
    if follows_time(start) or follows_time(step):
        raise Refused("depends on the length of the sequence, so it looks ahead in time")
    frame = Live(clock.counted(constant(start), constant(step)).reshape(1), start.dtype)
    return Stream(frame, *_growing_axis(clock, shape, other), mover=clock.node)


def _filler(x: Stream, fill: Any, count: int) -> list[np.ndarray]:
    if count > 2**20:
        raise Refused(f"pads time by {count:,} positions, which is more than 2^20")
    return [np.full(x.frame.shape, fill, x.dtype)] * count


def _repadded(clock: Clock, x: Stream, before: int, after: int, fill: Any = 0) -> Stream:
    """A negative amount cuts."""
    x = clock.sliced(x, max(-before, 0), max(-after, 0))
    return clock.padded(x, _filler(x, fill, max(before, 0)), max(after, 0))


def _pad(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    if any(map(follows_time, call.operands[1:])):
        return None
    pads, fill = movement.pads_of(call), movement.fill_of(call)
    (before, after), pads[x.axis] = pads[x.axis], (0, 0)
    if before > 0 and (call.attributes["mode"] != "constant" or isinstance(call.operand(2), Live)):
        if call.attributes["mode"] != "edge":
            raise Refused("pads time with later tokens, so it looks ahead")
        raise UnsupportedOp("along time in the mode 'edge'")
    node = helper.make_node("Pad", [], ["result"], mode=call.attributes["mode"])
    widths = np.array(pads, np.int64).T.ravel()
    value = fill.astype(x.dtype) if call.operand(2) is None else call.operands[2]
    (x,) = _on_frames(clock, node, 19, [x, widths, value], [x.axis])
    return [_repadded(clock, x, before, after, fill)]


def _concat(clock: Clock, call: OpCall) -> Stream:
    place, *more = (k for k, operand in enumerate(call.operands) if not is_fixed(operand))
    if more:
        raise Refused(
            "joins along time what is not constant; if that is a cache, load the graph as a step "
            "graph, with state= and a length in shapes="
        )
    x, axis = call.operands[place], call.axis()
    front = [
        f
        for part in call.operands[:place]
        if part.size
        for f in np.split(part, part.shape[axis], axis)
    ]
    shared = {frame.tobytes(): frame for frame in front}
    back = sum(part.shape[axis] for part in call.operands[place + 1 :])
    return clock.padded(x, [shared[frame.tobytes()] for frame in front], back)


def _is_steady(operand: Any) -> bool:
    """Whether each element that is the same at the clock's lengths is so at the extremes too."""
    if not isinstance(operand, ByLength):
        return True
    first, second, *extremes = operand.at
    return bool(((second != first) | (extremes == first)).all())


def _slice(clock: Clock, call: OpCall, x: Stream) -> list[Any] | None:
    cuts, tails, rest = set(), set(), []
    for probe in (0, 1):
        spans = movement.spans_of(replace(call, operands=_at(call, probe)))
        start, end, step = spans.pop(x.axis, (0, _TO_THE_END, 1))
        length = x.shape_at(probe)[x.axis]
        if step != 1:
            raise Refused("reverses time, so it looks ahead" if step < 0 else "skips tokens")
        if (
            clock.is_open
            and isinstance(call.operand(2), np.ndarray | None)
            and _SHORTEST_BLOCK <= end < _TO_THE_END
        ):
            clock.is_cut, end = True, _TO_THE_END
        if clock.is_open and length < max(end, -start) < _TO_THE_END:
            raise Refused("cuts the sequence at a fixed length")
        start, end, _ = slice(start, end).indices(length)
        cuts.add((start, length - end))
        tails.add(length - start if end == length else 0)
        rest.append(spans)
    # At a fixed length, a longer tail may as well be all but the first positions.
    tail = tails.pop() if len(tails) == 1 else 0
    is_tail = tail > 0 if clock.is_open else tail == 1
    if (
        (len(cuts) > 1 and not is_tail)
        or rest[0] != rest[1]
        or not all(map(_is_steady, call.operands[1:]))
    ):
        raise Refused("takes a fixed part of the sequence, so it reduces over time")
    if rest[0]:
        starts, ends, steps = np.array(list(rest[0].values()), np.int64).T
        operands = [x, starts, ends, np.array(list(rest[0]), np.int64), steps]
        (x,) = _on_frames(clock, helper.make_node("Slice", [], ["result"]), 13, operands, [x.axis])
    return [clock.last(x, tail) if is_tail else clock.sliced(x, *cuts.pop())]


def _gather(clock: Clock, call: OpCall, x: Stream) -> list[Live] | None:
    """The last position, as a classifier reads it."""
    if call.axis() != x.axis or isinstance(call.operands[1], Live | Stream):
        return None
    places = [_at(call, probe)[1] for probe in (0, 1)]
    pairs = zip(places, x.lengths, strict=True)
    if not _is_steady(call.operands[1]) or not all(
        np.isin(at, (-1, n - 1)).all() for at, n in pairs
    ):
        return None
    return [moved(clock.last(x, 1), lambda ids: ids.take(0 * places[0], x.axis))]  # type: ignore[list-item]


def _window(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    """A convolution or a pool: the frames that it reaches back to are a history."""
    if x.axis < 2 or any(map(follows_time, call.operands[1:])):
        return None
    geometry, along = windows.windows_of(call), x.axis - 2
    window, transposed = geometry[along], call.op == "ConvTranspose"
    clock.reaches(Reach.HISTORY if window.reach else Reach.NONE)
    if window.stride != 1:
        raise Refused("has a stride along time, so it does not give one row for each token")
    x.check_unmixed()
    reach, before, after = window.reach, window.before, window.after
    if call.op == "AveragePool" and before and not call.attributes["count_include_pad"]:
        ones = np.ones(x.frame.shape, x.dtype)
        counting = replace(x, frame=ones, prefix=(ones,) * len(x.prefix))
        node = library.changed(call.node, count_include_pad=1)
        padded = replace(call, node=node, attributes=call.attributes | {"count_include_pad": 1})
        means = [(_window(clock, padded, each) or [])[0] for each in (x, counting)]
        return _on_frames(clock, helper.make_node("Div", [], ["result"]), 13, means, [x.axis])
    if transposed:
        before, after = reach - before, window.count - window.size + before
    x = _repadded(clock, x, before, after, -np.inf if call.op == "MaxPool" else 0)
    if not is_fixed(call.operands[1:]):
        x = clock.delayed(x, min(x.lead, reach))
    geometry[along] = replace(window, before=reach * transposed, after=reach * transposed)
    pads = [w.before for w in geometry] + [w.after for w in geometry]
    node = library.changed(call.node, pads=pads, auto_pad=None, output_shape=None)

    def result(frames: Any) -> Any:
        return applied(clock.builder, node, call.opset, [frames, *call.operands[1:]])[0]

    early = [x.prefix[k : k + reach + 1 : window.dilation] for k in range(x.lead - reach)]
    gaps = np.arange(reach + 1) // window.dilation
    prefix = _once_for_each(
        lambda taps: result(np.concatenate(taps, x.axis).take(gaps, x.axis)), early
    )
    frames = clock.builder.ids(clock.window(x, reach)).swapaxes(0, x.axis + 1)[0]
    for operand in call.operands[1:]:
        check_not_final(operand)
    found = replace(clock.sliced(x, reach, 0), frame=result(Live(frames, x.dtype)))
    return [replace(found, prefix=tuple(prefix))]


def _running(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    if reductions.axes_of(call) != [x.axis]:
        return None
    if call.attributes["reverse"]:
        raise Refused("runs backwards, so it looks ahead in time")
    (x,), (formula, start) = clock.from_the_start([x]), reductions.RUNNING[call.op]
    total = clock.carried(np.full(x.frame.shape, start, x.dtype))
    after = Live(clock.builder.map(formula, total.value.ids, value_of(x.frame)), x.dtype)
    total.advance(after, x)
    return [replace(x, frame=total.value if call.attributes["exclusive"] else after)]


def _cell(clock: Clock, call: OpCall, x: Stream) -> list[Any] | None:
    batch_first, count = call.attributes.get("layout", 0), 2 if call.op == "LSTM" else 1
    if x.axis != batch_first:
        return None
    clock.reaches(Reach.RECURRENCE)
    if call.attributes["direction"] != "forward":
        raise Refused("runs backwards along time, so it looks ahead")
    operands = [call.operand(place) for place in range(4 + 2 * count)]
    going = None if operands[4] is None else _within_lengths(clock, call, x)
    (x,), shape = clock.from_the_start([x]), [1, 1, operands[2].shape[-1]]
    shape[1 - batch_first] = x.shape[1 - batch_first]
    starts = [np.zeros(shape, x.dtype) if o is None else o for o in operands[5 : 5 + count]]
    states = [clock.carried(start) for start in starts]
    operands[4 : 5 + count] = [going, *(state.value for state in states)]
    if any(map(follows_time, operands[1:])):
        raise Refused(_ACROSS)
    for operand in operands:
        check_not_final(operand)
    node = library.changed(call.node, 1 + count)
    rows, *finals = applied(clock.builder, node, call.opset, [x.frame, *operands[1:]])
    advanced = (state.advance(final, x) for state, final in zip(states, finals, strict=True))
    return [replace(x, frame=rows), *advanced]


def _within_lengths(clock: Clock, call: OpCall, x: Stream) -> Live | None:
    """The `sequence_lens` of one step: 1 until a sequence has ended. None if none ever does."""
    given = call.operands[4]
    # A constant covers the lengths that are tried, but not every length of an open axis.
    is_known = isinstance(given, ByLength) or (is_fixed(given) and not clock.is_open)
    covered = ((_at(call, probe)[4] >= x.lengths[probe]).all() for probe in (0, 1))
    if is_known and _is_steady(given) and all(covered):
        return None
    if follows_time(given):
        raise Refused("has sequence_lens that depend on the whole sequence")
    check_not_final(given)
    token = clock.counted(constant(0), constant(1))
    return Live(clock.builder.map(where(A - B, 1, 0), value_of(given), token), given.dtype)


def _resize(clock: Clock, call: OpCall, x: Stream) -> list[Stream] | None:
    """Sizes name the length of the sequence too; the frame's takes its place."""
    if call.operand(3) is None or "axes" in call.attributes:
        return None
    sizes, other = (np.array(_at(call, probe)[3]) for probe in (0, 1))
    if (sizes[x.axis], other[x.axis]) != (x.shape[x.axis], x.shape_at(1)[x.axis]):
        raise Refused(_ACROSS)
    sizes[x.axis] = other[x.axis] = x.frame.shape[x.axis]
    operands = [*call.operands[:3], by_length(sizes, other)]
    if any(map(follows_time, operands[1:])):
        raise Refused(_ACROSS)
    return _on_frames(clock, call.node, call.opset, operands, [x.axis])


# These take the shapes of their result at both lengths.
_SHAPERS = {
    **dict.fromkeys(movement.RESHAPES, _reshape),
    **dict.fromkeys(["Expand", "ConstantOfShape", "Tile"], _expand),
    "Range": _range,
}
# These return None if they do not work along time after all.
_ALONG_TIME: dict[str, Callable[[Clock, OpCall, Stream], list[Any] | None]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", *windows.POOLS], _window),
    **dict.fromkeys(reductions.RUNNING, _running),
    **dict.fromkeys(recurrent.CELLS, _cell),
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
}
