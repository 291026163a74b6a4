"""The op `recir.Recurrence`, which `recir.torch` exports, and which carries its node as JSON.

Its operands are the `[B, T, w]` inputs, one tensor for each name of a weight, and the `[B, ...]`
states or none of them, as its attribute `states` counts them. Its results are the rows and the
final states. It is lowered as a `Scan` whose body is one token of the node.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from recir import ir
from recir.api.preconditions import input_ranges
from recir.errors import RecirError
from recir.formats.tensors import fill
from recir.frontends import language
from recir.frontends.onnx import control, library
from recir.frontends.onnx.call import Live, Refused, UnsupportedOp, final_of, value_of
from recir.frontends.onnx.control import Names, Walker
from recir.frontends.onnx.program import A, Value
from recir.frontends.onnx.sequences.streams import Stream, follows_time

_FLOAT = np.dtype(np.float32)


@functools.lru_cache(maxsize=16)
def _node_of(text: str) -> ir.Node:
    try:
        return language.build(json.loads(text))
    except (RecirError, ValueError, RecursionError) as error:
        raise Refused(f"carries no valid node: {error}") from None


class _Cell:
    """A node with its operands sorted."""

    def __init__(self, walk: Walker, node: onnx.NodeProto, operands: Sequence[Any]) -> None:
        self.attributes = library.attributes_of(node, walk.opset)
        self.node = cell = _node_of(self.attributes["node"])
        self.states = ir.with_fault_state(cell).states
        names = [
            fill(weight.tensor, self.attributes.get("application", 0)) for weight in cell.weights
        ]
        tensors, first = list(dict.fromkeys(names)), len(cell.inputs)
        self.inputs, self.tensors = operands[:first], operands[first : first + len(tensors)]
        self.starts = list(operands[first + len(tensors) :])
        if len(operands) - first - len(tensors) not in (0, len(self.states)):
            raise Refused(f"has {len(operands)} operands, which do not fit its node")
        if any(each is None or each.dtype != _FLOAT for each in operands):
            raise Refused("takes only float32 tensors")
        if any(map(follows_time, self.tensors)):
            raise Refused("has weights that follow time")
        self.batch = self.inputs[0].shape[0]
        self.weights = {
            weight.name: _shaped(self.tensors[tensors.index(name)], weight.shape, weight)
            for weight, name in zip(cell.weights, names, strict=True)
        }


def _shaped(operand: Any, shape: tuple[int, ...], tensor: ir.Tensor) -> Value:
    if math.prod(operand.shape) != math.prod(shape):
        raise Refused(f"gives {tensor} an operand of the shape {list(operand.shape)}")
    return value_of(operand).reshape(shape)


def _recurrence(walk: Walker, node: onnx.NodeProto, operands: list[Any], names: Names) -> list[Any]:
    cell = _Cell(walk, node, operands)
    if any(len(x.shape) != 3 for x in cell.inputs):
        raise Refused("takes inputs with three axes")
    axes = {x.axis for x in operands if isinstance(x, Stream)}
    if axes == {0}:
        return _within_frames(walk, node, operands, names)
    if axes - {1}:
        raise Refused("works across time, so it looks ahead")
    starts = cell.starts or _initial(walk, cell)
    length = None if any(map(follows_time, cell.inputs)) else cell.inputs[0].shape[1]
    if length == 0:
        return [np.zeros((cell.batch, 0, cell.node.readout.target.numel), _FLOAT), *starts]
    if length == 1:
        *finals, row = _token(walk, node, [*cell.inputs, *cell.tensors, *starts], names)
        return [replace(row, ids=row.ids[:, None]), *finals]
    *finals, rows = control.FORMS["Scan"](
        walk, _scan(node, cell), [*starts, *cell.inputs], _named("weight", cell.tensors)
    )
    return [rows, *finals]


def _within_frames(
    walk: Walker, node: onnx.NodeProto, operands: list[Any], names: Names
) -> list[Stream]:
    """Time is the op's batch, as for a cell that runs along frequency."""
    streams = {place: x for place, x in enumerate(operands) if isinstance(x, Stream)}
    walk.clock.check_not_guessed()
    aligned = walk.clock.aligned(list(streams.values()), 0)
    if len({stream.outer for stream in aligned}) > 1 or any(
        getattr(x, "final", "") for x in operands
    ):
        raise Refused("works across time, so it looks ahead")

    def results(parts: list[Stream]) -> list[Any]:
        frames = {place: part.frame for place, part in zip(streams, parts, strict=True)}
        return _recurrence(walk, node, list((dict(enumerate(operands)) | frames).values()), names)

    return [replace(aligned[0], frame=frame) for frame in walk.clock.guarded(aligned, results)]


def _named(stem: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{stem}{place}": value for place, value in enumerate(values)}


def _scan(node: onnx.NodeProto, cell: _Cell) -> onnx.NodeProto:
    states, inputs = _named("state", cell.states), _named("input", cell.inputs)
    results = [*_named("after", cell.states), "row"]
    token = helper.make_node(
        "Token",
        [*inputs, *_named("weight", cell.tensors), *states],
        results,
        node.name,
        None,
        "recir",
    )
    token.attribute.extend(node.attribute)
    sides = ([onnx.ValueInfoProto(name=n) for n in side] for side in ([*states, *inputs], results))
    backwards, count = cell.attributes.get("reverse", 0), len(inputs)
    ways = {"scan_input_axes": [1] * count, "scan_input_directions": [backwards] * count}
    ways |= {"scan_output_axes": [1], "scan_output_directions": [backwards]}
    body = helper.make_graph([token], "token", *sides)
    return helper.make_node("Scan", [], results, body=body, num_scan_inputs=count, **ways)  # type: ignore[arg-type]


def _initial(walk: Walker, cell: _Cell) -> list[Any]:
    """The states before the first token."""
    starts = {start.target.name: start for start in cell.node.init}
    computed = walk.builder.inlined(cell.node, cell.weights, cell.batch, is_start=True)
    return [
        Live(computed[state.name], _FLOAT)
        if state.name in starts
        else np.zeros((cell.batch, *state.shape), _FLOAT)
        for state in cell.states
    ]


def _token(walk: Walker, node: onnx.NodeProto, operands: list[Any], names: Names) -> list[Live]:
    """The states after one token, and its row."""
    cell, builder = _Cell(walk, node, operands), walk.builder
    if any(state.is_integer for state in cell.states):
        raise UnsupportedOp("with an integer state")
    pairs = zip([*cell.node.inputs, *cell.states], [*cell.inputs, *cell.starts], strict=True)
    given = {t.name: _shaped(x, (cell.batch, *t.shape), t) for t, x in pairs}
    for allowed in input_ranges(cell.node.prose, cell.node):
        guard, tensor = allowed.guard(repr(builder.label)), cell.node.inputs[allowed.position]
        builder.require(guard.holds(A), [given[tensor.name]], guard.message)
    found = given | builder.inlined(cell.node, given | cell.weights, cell.batch)
    parts = (found[part.target.name] for part in cell.node.parts or [cell.node.readout])
    row = builder.joined([part.reshape(cell.batch, -1) for part in parts], 1)
    final = final_of(operands)
    results = [*(found[state.name] for state in cell.states), row]
    return [Live(builder.ids(value), _FLOAT, final) for value in results]


FORMS = {"recir.Recurrence": _recurrence, "recir.Token": _token}
