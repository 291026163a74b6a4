"""One node on the operands of one token: folded if they are constants, else lowered."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from recir.api.entry import compile
from recir.frontends.onnx import library
from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import (
    LOWERINGS,
    Live,
    OpCall,
    Refused,
    UnsupportedOp,
    final_of,
    is_fixed,
)
from recir.frontends.onnx.emission import emitted
from recir.frontends.onnx.ops import elementwise, integers, movement
from recir.frontends.onnx.ops.quantisation import spread
from recir.frontends.onnx.program import Value, constant, is_constant
from recir.frontends.onnx.weights import Weight, fixed, ids_of

WEIGHT_TYPES = ("float32", "float16", "bfloat16", "int8", "uint8")


def call_of(
    builder: ArrayBuilder, node: onnx.NodeProto, opset: int, operands: Sequence[Any]
) -> OpCall:
    """Checks the node, and that its results are small enough to make."""
    call = OpCall(builder, node, opset, list(operands), library.attributes_of(node, opset))
    for dtype, shape in library.inferred(node, opset, operands):
        if shape is not None and min(shape, default=0) < 0:
            raise Refused(f"would give a tensor of shape {list(shape)}")
        builder.program.afford(shape or ())
        call.dtypes.append(dtype)
        call.shapes.append(shape)
    return call


def applied(
    builder: ArrayBuilder, node: onnx.NodeProto, opset: int, operands: Sequence[Any]
) -> list[Any]:
    call = call_of(builder, node, opset, operands)
    if all(map(is_fixed, operands)):
        return _folded(replace(call, operands=list(map(fixed, operands))))
    return results_of(call, _lowered(call))


def applied_to_weights(
    builder: ArrayBuilder, node: onnx.NodeProto, opset: int, operands: Sequence[Any]
) -> list[Any]:
    """Applies an op to constants. Where it can, the node computes the results from its weights."""
    weights = [operand for operand in operands if isinstance(operand, Weight)]
    call = call_of(builder, node, opset, operands)
    types = {*call.dtypes, *(operand.dtype for operand in operands[:1] if operand is not None)}
    is_moved = call.op in movement.MOVEMENT and ids_of(operands[0]) is not None
    if is_moved or all(dtype and dtype.name in (*WEIGHT_TYPES, "int32") for dtype in types):
        with contextlib.suppress(UnsupportedOp, Refused):
            plain = [np.asarray(o) if isinstance(o, Weight) else o for o in operands]
            pairs = zip(_folded(replace(call, operands=plain)), _lowered(call), strict=False)
            origins = frozenset().union(*(weight.origins for weight in weights))
            return [
                values if ids is None else Weight.of(values, builder.ids(ids), origins)
                for values, ids in pairs
            ]
    return applied(builder, node, opset, operands)


def _folded(call: OpCall) -> list[Any]:
    if call.op in _FOLDS:
        return [_FOLDS[call.op](call, call.operands[0])]
    if _needs_own_lowering(call):
        with contextlib.suppress(UnsupportedOp):
            return _interpreted(call)
    try:
        return library.evaluated(call.node, call.opset, call.operands)
    except NotImplementedError:
        raise UnsupportedOp("") from None


def _lowered(call: OpCall) -> Sequence[Value | None]:
    if call.op not in LOWERINGS:
        raise UnsupportedOp("")
    with np.errstate(all="ignore"):
        is_integral = call.operands[0].dtype.kind in "iu"
        found = integers.lowered(call) if is_integral else LOWERINGS[call.op](call)
    return found if isinstance(found, Sequence) else [found]


def _dequantised(call: OpCall, x: np.ndarray) -> np.ndarray:
    scale, zero = (0 if o is None else spread(call, constant(o)) for o in map(call.operand, (1, 2)))
    return np.asarray((constant(x) - zero) * scale).astype(call.dtypes[0])


def _one_hot(call: OpCall, x: np.ndarray) -> np.ndarray:
    return library.evaluated(call.node, call.opset, [x.astype(np.int64), *call.operands[1:]])[0]


# The onnx package's evaluator lacks these in some opsets, or departs from the standard.
_FOLDS = {"DequantizeLinear": _dequantised, "OneHot": _one_hot, "Slice": movement.sliced}
_FOLDS |= dict.fromkeys(movement.RESHAPES, lambda call, x: x.reshape(call.shape))
_NOT_FOLDED_BY_ONNX = ("MaxPool", "ReduceLogSumExp", "Resize", "Upsample")  # on integers


def _needs_own_lowering(call: OpCall) -> bool:
    """Whether it is float arithmetic, for which the evaluator's bits differ between machines.

    The evaluator also gives each op its newest meaning. Only element-wise ops have just one.
    """
    if call.op not in LOWERINGS or call.op in elementwise.EXACT or call.op in movement.MOVEMENT:
        return False
    x, types = call.operands[0], ["float32", *elementwise.HALVES]
    types += ["float64"] * (call.op not in elementwise.ELEMENTWISE)
    return x.size > 0 and (x.dtype.name in types or call.op in _NOT_FOLDED_BY_ONNX)


def _interpreted(call: OpCall) -> list[Any]:
    """The results of a node on constants, from its own lowering."""
    call.builder.program.spend(2**19)
    builder, (first, *rest) = ArrayBuilder(), call.operands
    program = builder.program
    program.inputs.append(given := program.variable("input", first.shape, "x"))
    results = applied(builder, call.node, call.opset, [Live(given.ids(), first.dtype), *rest])
    live = {k: r for k, r in enumerate(results) if isinstance(r, Live)}
    for result in (result for result in live.values() if result.ids.size):
        program.outputs.append(tensor := program.variable("output", result.shape, "y"))
        builder.assign(tensor, result.ids)
    row = np.zeros(0, np.float32)
    if program.outputs:
        node, weights = emitted(program)
        layer = compile(node, backend="reference").bind(weights)
        row = layer.step(layer.init(), constant(first).ravel())
    for place, result in live.items():
        own, row = np.split(row, [result.ids.size])
        results[place] = own.reshape(result.shape).astype(result.dtype)
    return results


def results_of(call: OpCall, values: Sequence[Value | None]) -> list[Any]:
    final = final_of(call.operands)
    results: list[Any] = []
    for dtype, value in zip(call.dtypes, values, strict=False):
        if value is None:
            results.append(None)
        elif is_constant(value):
            results.append(np.asarray(value).astype(dtype))
        else:
            results.append(Live(np.asarray(value), dtype or call.operands[0].dtype, final))
    return results
