"""If, Loop and Scan."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper

from recir.frontends.onnx import library
from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import (
    Live,
    Refused,
    Unknown,
    UnsupportedOp,
    axis_of,
    exact_value,
    final_of,
)
from recir.frontends.onnx.program import A
from recir.frontends.onnx.sequences.clock import Clock, Reach
from recir.frontends.onnx.sequences.loops import Iterations, is_counter
from recir.frontends.onnx.sequences.recurrences import from_the_start, recur
from recir.frontends.onnx.sequences.streams import Stream, follows_time, moved
from recir.frontends.onnx.sequences.tables import as_stream

Names = MutableMapping[str, Any]


class Walker(Protocol):
    builder: ArrayBuilder
    opset: int
    clock: Clock

    def graph(self, graph: onnx.GraphProto, given: Names, outer: Names | None = None) -> list: ...

    def apply(self, node: onnx.NodeProto, operands: Sequence[Any]) -> list[Any]: ...


def apply(walk: Walker, op: str, *operands: Any, **attributes: Any) -> Any:
    return walk.apply(helper.make_node(op, [], ["result"], **attributes), operands)[0]


def stacked(walk: Walker, items: Sequence[Any], axis: int) -> Any:
    """The items along a new axis."""
    axis = axis_of(axis, len(items[0].shape) + 1)
    if walk.opset < 13:
        raised = [apply(walk, "Unsqueeze", item, axes=[axis]) for item in items]
    else:
        raised = [apply(walk, "Unsqueeze", item, np.array([axis], np.int64)) for item in items]
    return apply(walk, "Concat", *raised, axis=axis)


def _run(walk: Walker, body: onnx.GraphProto, operands: Sequence[Any], names: Names) -> list[Any]:
    if len(body.input) != len(operands):
        raise Refused(f"gives {len(operands)} operands to a body that takes {len(body.input)}")
    label, title = walk.builder.label, walk.clock.node
    results = walk.graph(
        body, {i.name: o for i, o in zip(body.input, operands, strict=True)}, names
    )
    walk.builder.label, walk.clock.node = label, title
    if any(isinstance(result, Unknown) for result in results):
        raise Refused("has a body that cannot be lowered")  # the cause has been noted before this
    return results


def _if(walk: Walker, node: onnx.NodeProto, operands: list[Any], names: Names) -> list[Any]:
    given, (condition,) = library.attributes_of(node, walk.opset), operands
    if isinstance(condition, np.ndarray):
        return _run(walk, given["then_branch" if condition.item() else "else_branch"], [], names)
    if not isinstance(condition, Live):
        raise Refused("has a condition that depends on the whole sequence")
    results = []
    branches, truth = [], condition.ids.reshape(())
    for name, is_taken in ("then_branch", truth), ("else_branch", walk.builder.map(1 - A, truth)):
        with walk.builder.assuming(is_taken):
            branches.append(_run(walk, given[name], [], names))
    for first, second in zip(*branches, strict=True):
        if isinstance(first, list) or first.shape != second.shape:
            raise UnsupportedOp("with a condition known only at run time and branches that differ")
        results.append(apply(walk, "Where", replace(condition, ids=truth), first, second))
    return results


def _loop(walk: Walker, node: onnx.NodeProto, operands: list[Any], names: Names) -> list[Any]:
    """Translates a Loop, which is unrolled unless it runs along time."""
    body, (count, going, *carried) = library.attributes_of(node, walk.opset)["body"], operands
    if picked := _picked_from(body, carried, names):
        return _loop_in_time(walk, body, operands, picked, names)
    # The standard ignores the body's condition if the node has none, but no runtime does.
    rows, going = [], np.array(True) if going is None else going
    for number in itertools.count():
        if not isinstance(count, np.ndarray | None) or not isinstance(going, np.ndarray):
            raise UnsupportedOp("with a number of iterations that is known only at run time")
        if not going.item() or (count is not None and number >= count.item()):
            break
        walk.builder.program.spend(2**17)  # so that a loop with no end meets the limit
        going, *results = _run(walk, body, [np.array(number, np.int64), going, *carried], names)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    if not rows and len(node.output) > len(carried):
        raise UnsupportedOp("with no iterations")
    return [*carried, *(stacked(walk, column, 0) for column in zip(*rows, strict=True))]


def _picked_from(body: onnx.GraphProto, carried: list[Any], names: Names) -> list[Stream]:
    """The sequences of which the body picks a position."""
    known = ChainMap(dict(zip((i.name for i in body.input[2:]), carried, strict=False)), names)
    found = []
    for node in body.node:
        if node.op_type in ("Identity", "Gather") and isinstance(
            x := known.get(node.input[0]), Stream
        ):
            if node.op_type == "Identity":
                known[node.output[0]] = x
            elif axis_of(library.attributes_of(node, 13)["axis"], len(x.shape)) == x.axis:
                found.append(x)
    return found


def _loop_in_time(
    walk: Walker, body: onnx.GraphProto, operands: list[Any], picked: list[Stream], names: Names
) -> list[Any]:
    """A carried sequence has to stay as it is, and a carried integer has to count iterations."""
    count, going, *starts = operands
    streams = from_the_start(walk.clock, picked)
    iterations, finals = Iterations(walk.clock, streams[0]), list(starts)
    held = [k for k, each in enumerate(starts) if not (is_counter(each) or follows_time(each))]

    def step(states: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        iterations.rows = dict(zip(map(id, picked), rows, strict=True))
        before = [iterations.counter(start) if is_counter(start) else start for start in starts]
        before = list((dict(enumerate(before)) | dict(zip(held, states, strict=True))).values())
        given = [iterations.counter(np.array(0)), np.array(True), *before]
        more, *results = _run(walk, body, given, names)
        iterations.check_count(count, going, more)
        after, rows = results[: len(starts)], results[len(starts) :]
        for result in (*(after[place] for place in held), *rows):
            if not isinstance(result, np.ndarray | Live) or final_of([result]):
                raise Refused("reads the whole sequence, or the iteration's number, in its body")
        for place, (start, result) in enumerate(zip(starts, after, strict=True)):
            if is_counter(start):
                finals[place] = iterations.counted(start, result)
            elif result is not start and (place not in held or result.shape != start.shape):
                raise Refused("changes a sequence that it carries, or the shape of a state")
        return [after[place] for place in held], rows

    ends, rows = _by_position(walk.clock, step, [starts[place] for place in held], streams)
    for place, end in zip(held, ends, strict=True):
        finals[place] = end
    return [*finals, *rows]


def _scan(walk: Walker, node: onnx.NodeProto, operands: list[Any], names: Names) -> list[Any]:
    given = library.attributes_of(node, walk.opset)
    body, held = given["body"], len(operands) - given["num_scan_inputs"]
    starts, sequences, made = operands[:held], operands[held:], len(body.output) - held
    axes, backwards = (given.get(f"scan_input_{k}", [0] * len(sequences)) for k in _KEYS)
    places, reversed_rows = (given.get(f"scan_output_{k}", [0] * made) for k in _KEYS)
    axes = [axis_of(axis, len(s.shape)) for axis, s in zip(axes, sequences, strict=True)]

    def step(states: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _run(walk, body, [*states, *rows], names)
        if any(map(follows_time, results)):
            raise Refused("reads the whole sequence in its body")
        if [result.shape for result in results[:held]] != [state.shape for state in states]:
            raise Refused("changes the shape of a state")
        return results[:held], results[held:]

    if any(map(follows_time, operands)):
        walk.clock.reaches(Reach.RECURRENCE)
        if any([*backwards, *reversed_rows]):
            raise Refused("runs backwards, so it looks ahead in time")
        finals, rows = _scan_in_time(walk.clock, step, starts, sequences, axes)
        spots = (axis_of(p, len(row.shape)) for p, row in zip(places, rows, strict=True))
        return [*finals, *(row.with_axis_at(s) for s, row in zip(spots, rows, strict=True))]
    ordered = [
        _scanned(walk.builder, s, axis, -1 if back else 1)
        for s, axis, back in zip(sequences, axes, backwards, strict=True)
    ]
    final = final_of(operands)
    ends, steps = _inner_scan(walk.builder, step, starts, ordered, final)
    for row, place, back in zip(steps, places, reversed_rows, strict=True):
        ids = np.moveaxis(row.ids[:: -1 if back else 1], 0, axis_of(place, row.ids.ndim))
        ends.append(replace(row, ids=ids))
    return ends


_KEYS = ("axes", "directions")
_Step = Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]


def _scanned(builder: ArrayBuilder, sequence: Any, axis: int, way: int = 1) -> Live:
    """The sequence with the axis that is scanned in front."""
    ids = builder.ids(np.moveaxis(exact_value(builder, sequence), axis, 0))
    return Live(ids[::way], sequence.dtype)


def _inner_scan(
    builder: ArrayBuilder, step: _Step, starts: list[Any], sequences: list[Live], final: str
) -> tuple[list[Live], list[Live]]:
    lengths = {len(sequence.ids) for sequence in sequences}
    if len(lengths) != 1 or 0 in lengths:
        raise Refused(f"scans sequences of the lengths {sorted(lengths)}")
    (length,) = lengths
    with builder.inner(length, [exact_value(builder, start) for start in starts]) as carried:
        pairs = zip(carried, starts, strict=True)
        states = [Live(tensor.ids().reshape(start.shape), start.dtype) for tensor, start in pairs]
        states, rows = step(states, [Live(builder.at_step(s.ids), s.dtype) for s in sequences])
        for tensor, state in zip(carried, states, strict=True):
            builder.assign(tensor, exact_value(builder, state))
        recorded = [builder.recorded(exact_value(builder, row)) for row in rows]
    final = final_of([replace(sequences[0], final=final), *states, *rows])
    histories = [
        Live(builder.steps(tensor, length, result.shape), result.dtype, final)
        for tensor, result in zip([*carried, *recorded], [*states, *rows], strict=True)
    ]
    finals = [replace(history, ids=history.ids[-1, ...]) for history in histories[: len(starts)]]
    return finals, histories[len(starts) :]


def _scan_in_time(
    clock: Clock, step: _Step, starts: list[Any], sequences: list[Any], axes: list[int]
) -> tuple[list[Any], list[Stream]]:
    pairs = list(zip(sequences, axes, strict=True))
    if any(isinstance(s, Stream) and s.axis != axis for s, axis in pairs):
        raise UnsupportedOp("along another axis of a sequence than time")
    like = next((s.unmixed() for s in sequences if isinstance(s, Stream)), None)
    if like is None:
        raise Refused("starts from a state that depends on the whole sequence")
    streams = from_the_start(clock, [as_stream(clock, s, axis, like) for s, axis in pairs])
    return _by_position(clock, step, starts, streams)


def _by_position(
    clock: Clock, step: _Step, starts: list[Any], streams: list[Stream]
) -> tuple[list[Any], list[Stream]]:
    """A step for each position. Several in one frame make an inner recurrence."""

    def run(states: list[Any], parts: list[Stream]) -> tuple[list[Any], list[Stream]]:
        if parts[0].rate == 1:
            states, rows = step(states, [part.squeezed() for part in parts])
            rows = [moved(row, lambda own: own[None]) for row in rows]
        else:
            sequences = [_scanned(clock.builder, part.frame, part.axis) for part in parts]
            states, rows = _inner_scan(clock.builder, step, states, sequences, "")
        if final_of((*states, *rows)):
            raise Refused("reads a value from the end of the sequence in its body")
        return states, [replace(parts[0], frame=row, axis=0) for row in rows]

    return recur(clock, streams, starts, run)


FORMS = {"If": _if, "Loop": _loop, "Scan": _scan}
