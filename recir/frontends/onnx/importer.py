"""A whole model as a node and its weights."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from recir import ir
from recir.errors import RecirError, UsageError, worded
from recir.formats import frames, sample_rates
from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import Live, Refused, Unknown, exact_value
from recir.frontends.onnx.conversion import opset_of
from recir.frontends.onnx.data_flow import names_read
from recir.frontends.onnx.emission import emitted
from recir.frontends.onnx.integers import bounds_of_type, fits_float
from recir.frontends.onnx.interface import GraphInterface
from recir.frontends.onnx.ops import elementwise, integers
from recir.frontends.onnx.program import Value
from recir.frontends.onnx.sequences import rows
from recir.frontends.onnx.sequences.clock import Clock, Reach
from recir.frontends.onnx.sequences.streams import Stream
from recir.frontends.onnx.sequences.timing import Retry
from recir.frontends.onnx.stored import Lowered
from recir.frontends.onnx.walk import Walk

_FLOAT = onnx.TensorProto.FLOAT


class Trial(NamedTuple):
    reach: Reach  # of what the graph is found to keep along its time axis
    is_complete: bool  # whether all of it was lowered
    latency: int = 0  # the least that will do


def imported(
    model: onnx.ModelProto, interface: GraphInterface, on_node: Callable[[], None]
) -> Lowered:
    while True:
        try:
            return _imported(model, interface, on_node)
        except Retry as retry:
            interface = replace(interface, timing=retry.timing)


def _imported(
    model: onnx.ModelProto, interface: GraphInterface, on_node: Callable[[], None]
) -> Lowered:
    builder = ArrayBuilder()
    clock = Clock(builder, interface.timing)
    outputs = _walked(model, interface, clock, on_node)
    _check_latency(outputs, interface)
    for place, name in enumerate((*interface.outputs, *interface.state.values())):
        builder.label, clock.node, result = name, f"the output {name!r}", outputs[name]
        try:
            if isinstance(result, list | None):
                raise Refused("is not a tensor")
            rows.check_finished(clock, result)
            if place < len(interface.outputs):
                _add_output(builder, name, rows.row_of(clock, result, interface.latency))
        except Refused as fault:
            hint = _outputs_hint([other for other in interface.outputs if other != name], interface)
            raise UsageError(f"{fault.culprit or clock.node} {fault}{hint}") from None
    if not builder.program.outputs:
        raise UsageError("every output of the graph is empty")
    _update_states(clock, interface, outputs)
    return emitted(builder.program, **_prose(model, interface, outputs))


def _check_latency(outputs: dict[str, Any], interface: GraphInterface) -> None:
    least = {name: rows.least_latency(outputs[name]) for name in interface.outputs}
    latest = max(least, key=least.__getitem__)
    if least[latest] > interface.latency:
        hint = _outputs_hint(
            [name for name in least if least[name] <= interface.latency], interface
        )
        cause = outputs[latest].culprit or f"the output {latest!r}"
        advice = f"give {worded('latency=', '--latency ')}{least[latest]}"
        raise UsageError(
            f"{cause} looks ahead in time, by {least[latest]}; {advice} to get each row that many "
            f"tokens late{hint}"
        )


def _prose(
    model: onnx.ModelProto, interface: GraphInterface, outputs: dict[str, Any]
) -> dict[str, Any]:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    rate = sample_rates.stated_in(interface.constants) or sample_rates.stated_in(metadata)
    found: dict[str, Any] = {sample_rates.KEY: rate, ir.LATENCY_KEY: interface.latency}
    period = interface.timing.period
    given, *others = {rows.positions_in(outputs[name]) for name in interface.outputs}
    if max(period, given, *others) > 1:
        found[frames.KEY] = [period, 0 if others else given]
        found[sample_rates.RATIO_KEY] = [given, period] * (given != period and not others)
    return {key: value for key, value in found.items() if value}


def trial(model: onnx.ModelProto, interface: GraphInterface) -> Trial:
    clock = Clock(ArrayBuilder(), interface.timing)
    try:
        outputs = _walked(model, interface, clock, lambda: None)
    except Retry as retry:
        return max(Trial(clock.reach, False), trial(model, replace(interface, timing=retry.timing)))
    except RecirError:
        return Trial(clock.reach, False)
    return Trial(clock.reach, True, max(rows.least_latency(outputs[n]) for n in interface.outputs))


def _walked(
    model: onnx.ModelProto, interface: GraphInterface, clock: Clock, on_node: Callable[[], None]
) -> dict[str, Any]:
    """The outputs that the layer needs, by name."""
    walk = Walk(clock.builder, opset_of(model), clock, on_node)
    given = _inputs(walk, model.graph, interface)
    for value in given.values():
        walk.check_type(value)
    names = [*interface.outputs, *interface.state.values()]
    results = walk.graph(model.graph, given | interface.constants, wanted=names)
    outputs = dict(zip(names, results, strict=True))
    lowered = [name for name in names if not isinstance(outputs[name], Unknown)]
    is_whole = set(interface.state.values()) <= set(lowered)
    walk.raise_faults(_outputs_hint(lowered, interface) if is_whole else "")
    return outputs


def _outputs_hint(usable: list[str], interface: GraphInterface) -> str:
    kept = [name for name in interface.outputs if name in usable]
    is_part = kept and kept != interface.outputs
    option = worded(f"outputs={kept!r}", " ".join(f"--output {shlex.quote(n)}" for n in kept))
    return f"; {option} leaves out the others" if is_part else ""


def _inputs(walk: Walk, graph: onnx.GraphProto, interface: GraphInterface) -> dict[str, Any]:
    clock, builder, found = walk.clock, walk.builder, dict[str, Any]()
    for given in interface.inputs:
        builder.label = given.name
        if given.name in interface.state:
            start = None if given.start is None else walk.stored(given.name, given.start)
            builder.program.kept.append(tensor := builder.state(given.shape, start))
            if given.dtype.kind in "iu":
                tensor.bounds = bounds_of_type(given.dtype)
                tensor.is_integer = not fits_float(tensor.bounds)
            final = f"the state {given.name!r}" if clock.lengths else ""
            found[given.name] = Live(tensor.ids(), given.dtype, final)
            continue
        row = tuple(size for axis, size in enumerate(given.shape) if axis != given.time)
        period = 1 if given.time is None else clock.timing.period
        row = (period,) * (period > 1) + row
        builder.program.inputs.append(tensor := builder.program.variable("input", row, given.name))
        if given.dtype.kind in "iu" and not _is_only_cast_to_float(graph, given.name):
            integers.require_whole(builder, tensor, given.dtype)
        ids = tensor.ids()
        if given.dtype.kind == "b":  # the formulas need true to be exactly 1
            ids = builder.map(elementwise.IS_NONZERO, ids)
        if given.time is None:
            found[given.name] = Live(ids, given.dtype)
        else:
            ids = ids.reshape(period, *given.shape).swapaxes(0, given.time + 1)[0]
            found[given.name] = Stream(Live(ids, given.dtype), given.time, clock.lengths, period)
    return found


def _is_only_cast_to_float(graph: onnx.GraphProto, name: str) -> bool:
    """Whether an input is only ever cast to float, so that rounding it first changes nothing."""
    return name not in (output.name for output in graph.output) and all(
        node.op_type == "Cast" and [a.i for a in node.attribute if a.name == "to"] == [_FLOAT]
        for node in graph.node
        if name in names_read(node)
    )


def _add_output(builder: ArrayBuilder, name: str, result: Any) -> None:
    if result.dtype.kind in "OUSc":
        raise Refused("does not hold real numbers")
    program, value = builder.program, exact_value(builder, result)
    if not value.size:
        return
    if result.dtype.kind in "iu":
        integers.require_float(builder, result.dtype, value, f"the output {name!r}")
    if any(source.role == "state" for source in program.sources(value)):
        value = builder.copy(value)  # a readout would see the state after the token
    program.outputs.append(tensor := program.variable("output", value.shape, name))
    builder.assign(tensor, value)


def _update_states(clock: Clock, interface: GraphInterface, outputs: dict[str, Any]) -> None:
    types = {given.name: given.dtype for given in interface.inputs}
    for tensor in clock.builder.program.kept:
        name = clock.builder.label = tensor.label
        update, dtype = outputs[interface.state[name]], types[name]
        if isinstance(update, Stream):
            raise UsageError(f"the state {name!r} is paired with an output that has a time axis")
        if not np.can_cast(update.dtype, dtype, "same_kind") and dtype.kind in "biu":
            raise UsageError(f"the state {name!r} is {dtype}, but its output is {update.dtype}")
        value = exact_value(clock.builder, update)
        if dtype.kind in "iu" and update.dtype != dtype:
            value = integers.cast(clock.builder, value, update.dtype, dtype)
        if np.squeeze(value).shape != np.squeeze(tensor.ids()).shape:
            shapes = f"{list(tensor.dims)}, but its output has {list(update.shape)}"
            raise UsageError(f"the state {name!r} has the shape {shapes}")
        if clock.lengths and not _is_final_state(clock, tensor.ids(), value):
            raise UsageError(
                f"in a sequence graph, the state {name!r} has to be where a recurrent op starts, "
                "and its output where that op ends"
            )
        clock.builder.assign(tensor, value)


def _is_final_state(clock: Clock, state: Value, update: Value) -> bool:
    """Whether carrying the state from token to token is the same as carrying it once."""
    expected, update = state.ravel().copy(), update.ravel()
    for starts, finals in clock.handed_on:
        places = starts.ravel() - state.flat[0]
        inside = (places >= 0) & (places < state.size)
        if (update[places[inside]] != finals.ravel()[inside]).any():
            return False
        expected[places[inside]] = finals.ravel()[inside]
    return bool((expected == update).all())
