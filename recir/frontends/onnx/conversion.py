"""Converts a model to the form that the importer reads: opset 9 or later, without functions."""

from __future__ import annotations

import copy
import functools
import graphlib
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter

from recir.errors import LimitError, UsageError
from recir.frontends.onnx.data_flow import nodes_in

_OLDEST_OPSET = 9
_NUMPY_BROADCASTING = 7  # the first opset that has it
MOST_NODES = 100_000  # with each call of a function and each pass of a Loop counted


def opset_of(model: onnx.ModelProto | onnx.FunctionProto) -> int:
    return max(_standard_opsets(model), default=_OLDEST_OPSET)


def _standard_opsets(model: onnx.ModelProto | onnx.FunctionProto) -> list[int]:
    return [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]


def converted(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """The model that is given is not changed."""
    if not model.graph.output or not model.opset_import:
        raise UsageError(f"{name} is damaged or is not an ONNX model: it has no graph or no opset")
    if opset_of(model) > onnx.defs.onnx_opset_version():
        raise UsageError(f"{name} has opset {opset_of(model)}, which needs a newer onnx package")
    if model.functions:
        _count_nodes(model, name)
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(_with_defaults(model), convert_version=True)
        if opset_of(model) < _NUMPY_BROADCASTING:
            model = _with_numpy_broadcasting(model)
        if opset_of(model) < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    except Exception as error:  # onnx raises many kinds
        cause = str(error).rpartition("failed: ")[2]  # without the place in onnx's source
        raise UsageError(
            f"{name} cannot be converted to opset 9 or later without functions: {cause}"
        ) from None
    return model


def _count_nodes(model: onnx.ModelProto, name: str) -> None:
    """Counts what inlining would make, since functions that call each other multiply."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    bodies: list[tuple[Any, Any]] = [*functions.items(), (None, model.graph)]
    calls = {
        key: [(node.domain, node.op_type, node.overload) for node in nodes_in(body)]
        for key, body in bodies
    }
    counts: dict[Any, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            counts[key] = min(sum(map(counts.__getitem__, calls.get(key, ()))) or 1, MOST_NODES + 1)
    except graphlib.CycleError:
        raise UsageError(f"{name} is damaged: one of its functions calls itself") from None
    if counts[None] > MOST_NODES:
        raise LimitError(f"the graph has more than {MOST_NODES:,} nodes with its functions inlined")


def _with_defaults(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which calls spell out their functions' defaults, which onnx's inliner ignores."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    found = copy.deepcopy(model)
    del found.functions[:]

    @functools.cache
    def overload_without(key: tuple[str, str, str], missing: frozenset[str]) -> str:
        """An attribute that a call leaves out must not hide the default of an inner call."""
        (function := found.functions.add()).CopyFrom(functions[key])
        function.overload = str(len(found.functions))
        spell_out(function, missing)
        return function.overload

    def spell_out(body: onnx.GraphProto | onnx.FunctionProto, missing: frozenset[str]) -> None:
        for node in nodes_in(body):
            for attribute in [a for a in node.attribute if a.ref_attr_name in missing]:
                node.attribute.remove(attribute)
            if function := functions.get(key := (node.domain, node.op_type, node.overload)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
                node.overload = overload_without(key, frozenset(function.attribute) - given)

    spell_out(found.graph, frozenset())
    if not _standard_opsets(model):  # only its functions use standard ops
        found.opset_import.add(domain="", version=max(map(opset_of, model.functions)))
    return found


def _with_numpy_broadcasting(model: onnx.ModelProto) -> onnx.ModelProto:
    """Early opsets align a second operand with a given axis, which onnx's converter ignores."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, nodes = model.graph, []
    types = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}
    ranks = {name: len(kind.shape.dim) for name, kind in types.items() if kind.HasField("shape")}
    ranks |= {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        given = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "PRelu" or given.keys() >= {"broadcast", "axis"}:
            if not ranks.keys() >= set(node.input):
                raise ValueError(f"the operands of a {node.op_type} have no known rank")
            rank, own = map(ranks.__getitem__, node.input)
            axis = given["axis"].i % rank if "axis" in given else 1  # a slope is by channel
            if "axis" in given:
                node.attribute.remove(given["axis"])
            if axes := list(range(own, rank - axis)):
                aligned = f"{node.output[0]} aligned"
                nodes.append(
                    onnx.helper.make_node("Unsqueeze", node.input[1:], [aligned], axes=axes)
                )
                node.input[1] = aligned
        nodes.append(copy.deepcopy(node))
    del graph.node[:]
    graph.node.extend(nodes)
    return onnx.shape_inference.infer_shapes(model)
