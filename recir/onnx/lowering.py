"""One node on the operands of one token: folded if they are constants, else lowered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

import recir.onnx.ops  # noqa: F401
from recir.onnx import library
from recir.onnx.builder import Builder
from recir.onnx.call import LOWERINGS, Call, Live, Refused, Unsupported, is_fixed
from recir.onnx.program import Value, is_constant


def call_of(builder: Builder, node: onnx.NodeProto, opset: int, operands: Sequence[Any]) -> Call:
    """Checks the node, and that its results are small enough to make."""
    call = Call(builder, node, opset, list(operands), library.attributes_of(node, opset))
    for dtype, shape in library.inferred(node, opset, operands):
        if shape is not None and min(shape, default=0) < 0:
            raise Refused(f"would give a tensor of shape {list(shape)}")
        builder.program.afford(shape or ())
        call.dtypes.append(dtype)
        call.shapes.append(shape)
    return call


def applied(
    builder: Builder, node: onnx.NodeProto, opset: int, operands: Sequence[Any]
) -> list[Any]:
    call = call_of(builder, node, opset, operands)
    if all(map(is_fixed, operands)):
        try:
            return library.evaluated(node, opset, operands)
        except NotImplementedError:
            raise Unsupported("") from None
    if call.op not in LOWERINGS:
        raise Unsupported("")
    with np.errstate(all="ignore"):
        found = LOWERINGS[call.op](call)
    return results_of(call, found if isinstance(found, list) else [found])


def results_of(call: Call, values: Sequence[Value | None]) -> list[Any]:
    final = next((o.final for o in call.operands if isinstance(o, Live) and o.final), "")
    results: list[Any] = []
    for dtype, value in zip(call.dtypes, values, strict=False):
        if value is None:
            results.append(None)
        elif is_constant(value):
            results.append(np.asarray(value).astype(dtype))
        else:
            results.append(Live(np.asarray(value), dtype or call.operands[0].dtype, final))
    return results
