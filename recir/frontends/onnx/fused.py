"""Ops that stand for several: ONNX Runtime's, which published graphs have if they were saved after
its optimiser, and the shape of a `NonZero`, which is how exporters count."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from recir.frontends.onnx.call import Live, UnsupportedOp
from recir.frontends.onnx.control import Walker, apply
from recir.frontends.onnx.program import A, constant

Attributes = dict[str, Any]

# Each with its parameters.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activated(walk: Walker, x: Any, name: str, parameters: Attributes) -> Any:
    if name not in _ACTIVATIONS:
        raise UnsupportedOp(f"with the activation {name!r}")
    if name == "Clip" and walk.opset >= 11:
        return apply(walk, name, x, *(np.array(bound, x.dtype) for bound in parameters.values()))
    return apply(walk, name, x, **parameters)


def _conv(walk: Walker, given: Attributes, operands: list[Any]) -> Any:
    name, numbers = given.pop("activation", ""), given.pop("activation_params", [])
    result = apply(walk, "Conv", *operands[:3], **given)
    if len(operands) > 3 and operands[3] is not None:
        result = apply(walk, "Add", result, operands[3])
    parameters = dict(zip(_ACTIVATIONS.get(name, ()), numbers, strict=False))
    return _activated(walk, result, name, parameters) if name else result


def _gemm(walk: Walker, given: Attributes, operands: list[Any]) -> Any:
    name, own = given.pop("activation", ""), [key for key in given if key.startswith("activation_")]
    parameters = {key.removeprefix("activation_"): given.pop(key) for key in own}
    return _activated(walk, apply(walk, "Gemm", *operands, **given), name, parameters)


def _matmul(walk: Walker, given: Attributes, operands: list[Any]) -> Any:
    sides = []
    for operand, letter in zip(operands, "AB", strict=True):
        order = list(range(len(operand.shape)))
        if given.get(f"transBatch{letter}"):
            order = [*order[1:-1], 0, order[-1]]
        if given.get(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        sides.append(apply(walk, "Transpose", operand, perm=order))
    product = apply(walk, "MatMul", *sides)
    return apply(walk, "Mul", product, np.array(given.get("alpha", 1), product.dtype))


def _quick_gelu(walk: Walker, given: Attributes, operands: list[Any]) -> Any:
    (x,) = operands
    scaled = apply(walk, "Mul", x, np.array(given.get("alpha", 1.702), x.dtype))
    return apply(walk, "Mul", x, apply(walk, "Sigmoid", scaled))


def _shape_of_nonzero(walk: Walker, given: Attributes, operands: list[Any]) -> Any:
    (x,), span = operands, slice(given.get("start"), given.get("end"))
    if isinstance(x, np.ndarray):
        return np.array([x.ndim, np.count_nonzero(x)], np.int64)[span]
    if not isinstance(x, Live):
        raise UnsupportedOp("on a tensor with a time axis")
    flags = apply(walk, "Cast", x, to=onnx.TensorProto.BOOL).ids.ravel()
    count = walk.builder.map(A, walk.builder.reduce("sum", A, [flags], 1), bounds=(0, flags.size))
    shape = walk.builder.joined([constant([len(x.shape)]), count[None]])
    return Live(walk.builder.ids(shape)[span], np.dtype(np.int64), x.final)


def with_counts(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, where the `Shape` of a `NonZero` reads what that does."""
    plain = [node for node in nodes if not node.domain and len(node.input) == len(node.output) == 1]
    counted = {node.output[0]: node.input for node in plain if node.op_type == "NonZero"}
    for node in nodes:
        if node.op_type == "Shape" and node.input and node.input[0] in counted and not node.domain:
            fields = {"name": node.name, "output": node.output, "attribute": node.attribute}
            node = onnx.NodeProto(op_type=_COUNT, input=counted[node.input[0]], **fields)
        yield node


_COUNT = "Shape of NonZero"
FORMS: dict[str, Callable[[Walker, Attributes, list[Any]], Any]] = {
    "com.microsoft.FusedConv": _conv,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.QuickGelu": _quick_gelu,
    _COUNT: _shape_of_nonzero,
}
