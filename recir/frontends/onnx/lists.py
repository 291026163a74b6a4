"""ONNX's sequences of tensors, which are Python lists that exist only at import."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from recir.frontends.onnx.call import Refused, UnsupportedOp, axis_of
from recir.frontends.onnx.control import Walker, apply, stacked
from recir.frontends.onnx.weights import fixed


def _place(operands: list[Any], which: int, default: int = 0) -> int:
    given = operands[which] if which < len(operands) else None
    if not isinstance(given, np.ndarray | None):
        raise UnsupportedOp("with a position known only at run time")
    return default if given is None else int(fixed(given).item())


def _insert(walk: Walker, given: dict[str, Any], operands: list[Any]) -> list[Any]:
    items = list(operands[0])
    if abs(place := _place(operands, 2, len(items))) > len(items):
        raise Refused(f"inserts at position {place} of a list of {len(items)}")
    items.insert(place, operands[1])
    return items


def _erase(walk: Walker, given: dict[str, Any], operands: list[Any]) -> list[Any]:
    items = list(operands[0])
    del items[_place(operands, 1, -1)]
    return items


def _concat(walk: Walker, given: dict[str, Any], operands: list[Any]) -> Any:
    if given["new_axis"]:
        return stacked(walk, operands[0], given["axis"])
    return apply(walk, "Concat", *operands[0], axis=given["axis"])


def _split(walk: Walker, given: dict[str, Any], operands: list[Any]) -> list[Any]:
    x, sizes = operands[0], operands[1] if len(operands) > 1 else None
    axis = axis_of(given["axis"], len(x.shape))
    if not isinstance(sizes, np.ndarray | None) or getattr(x, "axis", None) == axis:
        raise UnsupportedOp("along time, or with sizes known only at run time")
    length = x.shape[axis]
    if sizes is None or not sizes.ndim:
        starts = np.arange(0, length, 1 if sizes is None else int(sizes))
    elif sizes.sum() != length or sizes.min() < 0:
        raise Refused(f"splits an axis of size {length} into {sizes.tolist()}")
    else:
        starts = np.cumsum(sizes) - sizes
    walk.builder.program.spend(len(starts) * 2**15)
    if sizes is None and not given["keepdims"]:
        return [apply(walk, "Gather", x, np.array(k, np.int64), axis=axis) for k in starts]
    spans = zip(starts, [*starts[1:], length], strict=True)
    return [apply(walk, "Gather", x, np.arange(*s, dtype=np.int64), axis=axis) for s in spans]


FORMS: dict[str, Callable[[Walker, dict[str, Any], list[Any]], Any]] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": lambda walk, given, operands: operands[0][_place(operands, 1)],
    "SequenceConstruct": lambda walk, given, operands: operands,
    "SequenceEmpty": lambda walk, given, operands: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda walk, given, operands: np.array(len(operands[0]), np.int64),
    "SplitToSequence": _split,
}
