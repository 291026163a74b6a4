"""Ops on quantised tensors, each as a float op between `DequantizeLinear` and `QuantizeLinear`.

Most are ONNX Runtime's own, which its quantisers write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from recir.frontends.onnx import library
from recir.frontends.onnx.call import UnsupportedOp
from recir.frontends.onnx.control import Walker, apply
from recir.frontends.onnx.data_flow import names_read
from recir.frontends.onnx.program import constant
from recir.frontends.onnx.sequences.streams import follows_time
from recir.frontends.onnx.weights import Weight, ids_of

_OPSET = 21  # in which the quantisation ops take every type and form
_ONE = np.ones((), np.float32)
_BEFORE_PRODUCTS = "DynamicQuantizeLinear of products"
# The role of an op's result, by those of its operands. It is empty once the scale has cancelled.
_SCALING = {
    ("MatMulInteger", "codes _ zero"): "sums",
    ("ConvInteger", "codes _ zero"): "sums",
    ("MatMulIntegerToFloat", "codes _ scale _ zero"): "",
    ("Cast", "sums"): "sums",
    ("Mul", "scale"): "scale",
    ("Mul", "_ scale"): "scale",
    ("Mul", "sums scale"): "",
    ("Mul", "scale sums"): "",
}


def lowered(walk: Walker, op: str, node: onnx.NodeProto, operands: list[Any]) -> list[Any]:
    given = library.attributes_of(node, walk.opset)
    with _in_opset(walk, given.pop("opset", max(walk.opset, _OPSET))):
        found = FORMS[op](walk, given, *operands)
    return found if isinstance(found, list) else [found]


@contextmanager
def _in_opset(walk: Walker, opset: int) -> Iterator[None]:
    outer, walk.opset = walk.opset, opset
    try:
        yield
    finally:
        walk.opset = outer


def marked(nodes: Sequence[onnx.NodeProto], wanted: Sequence[str]) -> Iterator[onnx.NodeProto]:
    """The nodes, with a new op type for each `DynamicQuantizeLinear` whose scale cancels out.

    That is so if its results serve only products, whose sums are then multiplied by the scale.
    """
    roles: dict[str, str] = {}
    origins: dict[str, int] = {}
    read_otherwise = set(wanted)
    for place, node in enumerate(nodes):
        sources = {origins[name] for name in node.input if name in origins}
        role = _SCALING.get(
            (node.op_type, " ".join(roles.get(n, "_") for n in node.input).rstrip(" _"))
        )
        is_float = all(a.i == onnx.TensorProto.FLOAT for a in node.attribute if a.name == "to")
        if role is None or len(sources) > 1 or not is_float:
            read_otherwise |= names_read(node)
        elif role:
            roles |= dict.fromkeys(node.output, role)
            origins |= dict.fromkeys(node.output, sources.pop())
        if node.op_type == "DynamicQuantizeLinear" and len(node.output) == 3:
            roles |= zip(node.output, ("codes", "scale", "zero"), strict=True)
            origins |= dict.fromkeys(node.output, place)
    cancelled = set(origins.values()) - {origins.get(name) for name in read_otherwise}
    for place, node in enumerate(nodes):
        yield library.renamed(node, _BEFORE_PRODUCTS) if place in cancelled else node


def _linear(op: str, walk: Walker, given: dict[str, Any], x: Any, *parameters: Any) -> Any:
    if follows_time(x) and any(each is not None and each.size > 1 for each in parameters):
        raise UnsupportedOp("with several scales for a tensor with a time axis")
    if type(x) is np.ndarray and x.dtype.name in ("int8", "uint8") and x.size:
        x = Weight.of(x, walk.builder.ids(constant(x)), frozenset())  # so that it keeps its codes
    with _in_opset(walk, max(walk.opset, _OPSET)):
        return apply(walk, op, x, *parameters, **given)


def _padded(operands: Sequence[Any], count: int) -> list[Any]:
    """The operands, with None for the optional ones that are left out at the end."""
    return [*operands, *[None] * count][:count]


def _floats(walk: Walker, quantised: Sequence[Any], axis: int = 0) -> Any:
    codes, scale, zero = quantised
    if zero is not None and zero.shape != scale.shape:  # one of them may be a scalar
        shape = np.array(np.broadcast_shapes(zero.shape, scale.shape), np.int64)
        scale, zero = (apply(walk, "Expand", each, shape) for each in (scale, zero))
    return _linear("DequantizeLinear", walk, {"axis": axis}, codes, scale, zero)


def _codes(walk: Walker, y: Any, parameters: Sequence[Any], like: Any) -> Any:
    scale, zero = _padded(parameters, 2)
    zero = np.zeros((), like.dtype) if zero is None else zero
    return _linear("QuantizeLinear", walk, {}, y, scale, zero)


def _dynamic(walk: Walker, weights: Any) -> Any:
    """Dequantised weights whose products are to quantise their other side, token by token."""
    ids = ids_of(weights)
    for tensor in () if ids is None else walk.builder.program.sources(ids):
        tensor.quantised = tensor.quantised and tensor.quantised._replace(is_dynamic=True)
    return weights


def _elementwise(op: str, walk: Walker, given: dict[str, Any], *operands: Any) -> Any:
    """Each operand comes with its scale and its zero point, and those of the result follow."""
    if given.pop("channels_last", 0):
        raise UnsupportedOp("with channels_last")
    if op == "Softmax":
        given.setdefault("axis", -1)  # also in the opsets where that of Softmax itself is 1
    plain, rest = list(operands[: op == "Where"]), operands[op == "Where" :]
    count = (len(rest) - 1) // 3
    plain += (_floats(walk, rest[3 * k : 3 * k + 3]) for k in range(count))
    return _codes(walk, apply(walk, op, *plain, **given), rest[3 * count :], rest[0])


def _concat(walk: Walker, given: dict[str, Any], scale: Any, zero: Any, *parts: Any) -> Any:
    return _elementwise("Concat", walk, given, *parts, scale, zero)


def _biased(walk: Walker, bias: Any, first: Any, second: Any) -> Any:
    """An int32 bias has the product of the two scales."""
    if bias is None:
        return None
    floats = apply(walk, "Cast", bias, to=onnx.TensorProto.FLOAT)
    return apply(walk, "Mul", floats, apply(walk, "Mul", first, second))


def _conv(walk: Walker, given: dict[str, Any], *operands: Any) -> Any:
    x, w, result, (bias,) = operands[:3], operands[3:6], operands[6:8], operands[8:] or [None]
    sides = _floats(walk, x), _floats(walk, w), _biased(walk, bias, x[1], w[1])
    return _codes(walk, apply(walk, "Conv", *sides, **given), result, x[0])


def _matmul(walk: Walker, given: dict[str, Any], *operands: Any) -> Any:
    x, w = operands[:3], operands[3:6]
    product = apply(walk, "MatMul", _floats(walk, x, -2), _floats(walk, w, -1))
    return _codes(walk, product, operands[6:], x[0])


def _gemm(walk: Walker, given: dict[str, Any], *operands: Any) -> Any:
    x, w, (bias, scale, zero) = operands[:3], operands[3:6], _padded(operands[6:], 3)
    sides = _floats(walk, x), _floats(walk, w, 1 - given.get("transB", 0))
    bias = _biased(walk, bias, x[1], w[1])
    found = apply(walk, "Gemm", *sides, bias, **given, beta=given.get("alpha", 1.0))
    return found if scale is None else _codes(walk, found, (scale, zero), x[0])


def _before_products(walk: Walker, given: dict[str, Any], x: Any) -> list[Any]:
    """The range of a whole sequence would look ahead, so along time each product quantises."""
    if follows_time(x):
        return [x, _ONE, None]
    return walk.apply(helper.make_node("DynamicQuantizeLinear", [], ["y", "scale", "zero"]), [x])


def _integer_product(op: str, walk: Walker, given: dict[str, Any], *operands: Any) -> Any:
    x, w, _, zero = _padded(operands, 4)
    if x.dtype.kind in "iu":
        return apply(walk, f"{op}Integer", *operands, **given)
    weights = _floats(walk, (w, _ONE, zero), -1 if op == "MatMul" else 0)
    is_depthwise = op == "Conv" and given["group"] > 1 and w.shape[1] == 1
    return apply(walk, op, x, weights if is_depthwise else _dynamic(walk, weights), **given)


def _plus(walk: Walker, product: Any, bias: Any) -> Any:
    return product if bias is None else apply(walk, "Add", product, bias)


def _dynamic_matmul(walk: Walker, given: dict[str, Any], *operands: Any) -> Any:
    x, w, scale, zero, bias = _padded(operands, 5)
    weights = _dynamic(walk, _floats(walk, (w, scale, zero), -1))
    return _plus(walk, apply(walk, "MatMul", x, weights), bias)


def _matmul_to_float(walk: Walker, given: dict[str, Any], *operands: Any) -> Any:
    x, w, x_scale, scale, x_zero, zero, bias = _padded(operands, 7)
    if x.dtype.kind not in "iu":
        return _dynamic_matmul(walk, given, x, w, scale, zero, bias)
    sides = _floats(walk, (x, x_scale, x_zero), -2), _floats(walk, (w, scale, zero), -1)
    return _plus(walk, apply(walk, "MatMul", *sides), bias)


def _lstm(walk: Walker, given: dict[str, Any], *operands: Any) -> list[Any]:
    """Translates a dynamically quantised LSTM.

    Its weights are transposed, and have a scale for each direction, or for each column too.
    """

    def weights(codes: Any, scale: Any, zero: Any) -> Any:
        ways, _, columns = codes.shape
        shape = np.array([ways, 1, -1], np.int64)
        parts = (apply(walk, "Reshape", each, shape) for each in (scale, zero))
        parts = (apply(walk, "Expand", each, np.array([columns], np.int64)) for each in parts)
        blocks = {"axis": 1, "block_size": codes.shape[1]}
        floats = _dynamic(walk, _linear("DequantizeLinear", walk, blocks, codes, *parts))
        return apply(walk, "Transpose", floats, perm=[0, 2, 1])

    x, w, r, *rest = operands[:8]
    node = helper.make_node("LSTM", [], ["y", "h", "c"], **given)
    return walk.apply(node, [x, weights(w, *operands[8:10]), weights(r, *operands[10:12]), *rest])


_QLINEAR_OPS = "Add AveragePool GlobalAveragePool LeakyRelu Mul Sigmoid Softmax Where"
_CONTRIB_OPS: dict[str, Callable[..., Any]] = {
    **{f"QLinear{op}": partial(_elementwise, op) for op in _QLINEAR_OPS.split()},
    **{op: partial(_linear, op) for op in ("DequantizeLinear", "QuantizeLinear")},
    "DynamicQuantizeLSTM": _lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
}
FORMS: dict[str, Callable[..., Any]] = {
    **{f"com.microsoft.{op}": form for op, form in _CONTRIB_OPS.items()},
    **{op: _CONTRIB_OPS[op] for op in ("DequantizeLinear", "QuantizeLinear")},
    **{f"{op}Integer": partial(_integer_product, op) for op in ("Conv", "MatMul")},
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    _BEFORE_PRODUCTS: _before_products,
}
