"""A whole model as a node and its weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from recir.errors import UsageError
from recir.formats import sample_rates
from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import Live, Refused, value_of
from recir.frontends.onnx.emission import emitted
from recir.frontends.onnx.interface import GraphInterface
from recir.frontends.onnx.model import opset_of
from recir.frontends.onnx.program import Value
from recir.frontends.onnx.sequences.streams import UNFINISHED, ByLength, Clock, FixedLength, Stream
from recir.frontends.onnx.stored import Lowered
from recir.frontends.onnx.walk import Walk


def imported(
    model: onnx.ModelProto, interface: GraphInterface, on_node: Callable[[], None]
) -> Lowered:
    try:
        return _imported(model, interface, on_node)
    except FixedLength as fixed:  # PyTorch's dynamo exporter leaves the example's after an RNN
        return _imported(model, replace(interface, lengths=(fixed.length,) * 2), on_node)


def _imported(
    model: onnx.ModelProto, interface: GraphInterface, on_node: Callable[[], None]
) -> Lowered:
    builder = ArrayBuilder()
    clock = Clock(builder, interface.lengths)
    walk = Walk(builder, opset_of(model), clock, on_node)
    given = _inputs(clock, interface)
    for value in given.values():
        walk.check_type(value)
    results = walk.graph(model.graph, given | interface.constants)
    walk.raise_faults()
    names = [output.name for output in model.graph.output]
    outputs = dict(zip(names, results, strict=True))
    for name, result in zip(names, results, strict=True):
        builder.label, clock.node = name, f"the output {name!r}"
        try:
            if isinstance(result, list | None):
                raise Refused("is not a tensor")
            if isinstance(result, ByLength) or getattr(result, "final", "") == UNFINISHED:
                raise Refused("depends on the length of the sequence")
            if name not in interface.state.values():
                _add_output(
                    builder, name, clock.row(result) if isinstance(result, Stream) else result
                )
        except Refused as fault:
            raise UsageError(f"{fault.culprit or clock.node} {fault}") from None
    if not builder.program.outputs:
        raise UsageError("every output of the graph is empty")
    _update_states(clock, {name: outputs[output] for name, output in interface.state.items()})
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    rate = sample_rates.stated_in(interface.constants) or sample_rates.stated_in(metadata)
    return emitted(builder.program, **({sample_rates.KEY: rate} if rate else {}))


def _inputs(clock: Clock, interface: GraphInterface) -> dict[str, Any]:
    builder, found = clock.builder, dict[str, Any]()
    for given in interface.inputs:
        builder.label = given.name
        if given.name in interface.state:
            builder.program.kept.append(tensor := builder.state(given.shape, given.start))
            final = f"the state {given.name!r}" if clock.lengths else ""
            found[given.name] = Live(tensor.ids(), given.dtype, final)
            continue
        row = tuple(size for axis, size in enumerate(given.shape) if axis != given.time)
        builder.program.inputs.append(tensor := builder.program.variable("input", row, given.name))
        frame = Live(tensor.ids().reshape(given.shape), given.dtype)
        found[given.name] = (
            frame if given.time is None else Stream(frame, given.time, clock.lengths)
        )
    return found


def _add_output(builder: ArrayBuilder, name: str, result: Any) -> None:
    if result.dtype.kind in "OUSc":
        raise Refused("does not hold real numbers")
    program, value = builder.program, value_of(result)
    if not value.size:
        return
    if any(source.role == "state" for source in program.sources(value)):
        value = builder.copy(value)  # a readout would see the state after the token
    program.outputs.append(tensor := program.variable("output", value.shape, name))
    builder.assign(tensor, value)


def _update_states(clock: Clock, updates: dict[str, Any]) -> None:
    for tensor in clock.builder.program.kept:
        name, update = tensor.label, updates[tensor.label]
        if isinstance(update, Stream):
            raise UsageError(f"the state {name!r} is paired with an output that has a time axis")
        if np.squeeze(value_of(update)).shape != np.squeeze(tensor.ids()).shape:
            shapes = f"{list(tensor.dims)}, but its output has {list(update.shape)}"
            raise UsageError(f"the state {name!r} has the shape {shapes}")
        if clock.lengths and not _is_handed_on(clock, tensor.ids(), value_of(update)):
            raise UsageError(
                f"in a sequence graph, the state {name!r} has to be where a recurrent op starts, "
                "and its output where that op ends"
            )
        clock.builder.assign(tensor, value_of(update))


def _is_handed_on(clock: Clock, state: Value, update: Value) -> bool:
    """Whether carrying the state from token to token is the same as carrying it once."""
    expected, update = state.ravel().copy(), update.ravel()
    for starts, finals in clock.handed_on:
        places = starts.ravel() - state.flat[0]
        inside = (places >= 0) & (places < state.size)
        if (update[places[inside]] != finals.ravel()[inside]).any():
            return False
        expected[places[inside]] = finals.ravel()[inside]
    return bool((expected == update).all())
