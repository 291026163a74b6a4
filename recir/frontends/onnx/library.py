"""What the onnx package knows of a single node: its schema, its types, its value, its function."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recir.frontends.onnx.program import Shape

_SHAPE_OPERAND = 64  # elements; inference needs the values of no larger operand


@functools.lru_cache(maxsize=1024)
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _with_defaults(node: onnx.NodeProto, opset: int) -> dict[str, onnx.AttributeProto]:
    schema = schema_of(node.op_type, opset)
    defaults = [a.default_value for a in schema.attributes.values()] if schema else []
    return {a.name: a for a in (*defaults, *node.attribute) if a.name}


def attributes_of(node: onnx.NodeProto, opset: int) -> dict[str, Any]:
    found = {k: helper.get_attribute_value(a) for k, a in _with_defaults(node, opset).items()}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in found.items()}


def changed(node: onnx.NodeProto, results: int | None = None, **attributes: Any) -> onnx.NodeProto:
    """The node with other attributes, where None removes one, or with that many results."""
    kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
    added = [
        helper.make_attribute(k, value) for k, value in attributes.items() if value is not None
    ]
    outputs = node.output if results is None else [f"out{k}" for k in range(results)]
    return onnx.NodeProto(op_type=node.op_type, output=outputs, attribute=[*kept, *added])


def renamed(node: onnx.NodeProto, op: str) -> onnx.NodeProto:
    fields = {"name": node.name, "input": node.input, "output": node.output}
    return onnx.NodeProto(op_type=op, attribute=node.attribute, **fields)


def inferred(
    node: onnx.NodeProto, opset: int, operands: Sequence[Any]
) -> list[tuple[np.dtype | None, Shape | None]]:
    """Checks the node against its schema, and gives the type and the shape of each result."""
    if node.op_type == "GroupNormalization" and opset < 21:  # deprecated, so onnx refuses it
        return [(operands[0].dtype, tuple(operands[0].shape))]
    if node.op_type in ("Squeeze", "Unsqueeze"):  # before, onnx expects sorted and positive axes
        opset = max(opset, 11)
    alone = _standalone(node, operands)
    given = {name: operand for name, operand in zip(alone.input, operands, strict=True) if name}
    data = {
        name: numpy_helper.from_array(np.asarray(operand))
        for name, operand in given.items()
        if isinstance(operand, np.ndarray)
        and (operand.size <= _SHAPE_OPERAND or (operand.ndim == 1 and operand.dtype == np.int64))
    }
    types = onnx.shape_inference.infer_node_outputs(
        schema_of(node.op_type, opset),
        alone,
        {name: _type_of(operand) for name, operand in given.items()},
        data,
        opset_imports=[helper.make_opsetid("", opset)],
    )
    tensors = (types.get(name, onnx.TypeProto()).tensor_type for name in alone.output)
    return [(dtype_of(tensor), _known_shape(tensor)) for tensor in tensors]


def dtype_of(tensor: onnx.TypeProto.Tensor) -> np.dtype | None:
    known = tensor.elem_type in helper.get_all_tensor_dtypes()
    return np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if known else None


def evaluated(node: onnx.NodeProto, opset: int, operands: Sequence[Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and a cached load needs none

    alone = _standalone(node, operands)
    feeds = {name: operand for name, operand in zip(alone.input, operands, strict=True) if name}
    inputs, outputs = ([onnx.ValueInfoProto(name=n) for n in ns] for ns in (feeds, alone.output))
    graph = helper.make_graph([alone], "node", inputs, outputs)
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    return [result if isinstance(result, list) else np.asarray(result) for result in results]


def has_function(op: str, opset: int) -> bool:
    schema = schema_of(op, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def function_of(
    node: onnx.NodeProto, opset: int, operands: Sequence[Any]
) -> tuple[onnx.FunctionProto, int]:
    """The standard's definition of an op by simpler ones, and the opset of those."""
    schema = schema_of(node.op_type, opset)
    assert schema is not None
    if schema.has_context_dependent_function:
        versions = schema.context_dependent_function_opset_versions
        types = [onnx.TypeProto() if o is None else _type_of(o) for o in operands]
        body = schema.get_context_dependent_function_with_opset_version(
            min(versions), node.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    else:
        versions = schema.function_opset_versions
        body = schema.get_function_with_opset_version(min(versions))
    function, given = onnx.FunctionProto.FromString(body), _with_defaults(node, opset)
    for inner in function.node:
        for attribute in [a for a in inner.attribute if a.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                inner.attribute.remove(attribute)
    return function, min(versions)


def _standalone(node: onnx.NodeProto, operands: Sequence[Any]) -> onnx.NodeProto:
    """The node with a name of its own for each operand and each result."""
    alone = changed(node, len(node.output))
    alone.input.extend("" if operand is None else f"in{k}" for k, operand in enumerate(operands))
    return alone


def _type_of(operand: Any) -> onnx.TypeProto:
    if isinstance(operand, list):
        item = operand[0].dtype if operand else np.dtype(np.float32)
        tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(item), None)
        return helper.make_sequence_type_proto(tensor)
    kind = helper.np_dtype_to_tensor_dtype(operand.dtype)
    return helper.make_tensor_type_proto(kind, [int(size) for size in operand.shape])


def _known_shape(tensor: onnx.TypeProto.Tensor) -> Shape | None:
    dims = tensor.shape.dim
    if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in dims):
        return tuple(dim.dim_value for dim in dims)
    return None
