"""Which axes an op carries from its operands to its results, position by position.

Such an axis has one label in all of them. An axis that the op works along has None.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from recir.frontends.onnx.call import OpCall, UnsupportedOp, axis_of
from recir.frontends.onnx.ops import movement, products, recurrent, reductions, signals, windows
from recir.frontends.onnx.ops.elementwise import ELEMENTWISE

Labels = Sequence[Hashable]


def labels_of(call: OpCall) -> tuple[list[Labels], list[Labels]]:
    """The labels of the axes of each operand that has any, and of each result."""
    op, ranks = call.op, [0 if o is None else len(o.shape) for o in call.operands]
    results = len(call.node.output)
    if op in ELEMENTWISE:
        return [range(-rank, 0) for rank in ranks], [range(-max(ranks), 0)] * results
    if op == "Transpose":
        return [range(ranks[0])], [call.attributes.get("perm", range(ranks[0])[::-1])]
    if op == "Concat":
        return [_without(ranks[0], [call.axis()])] * len(ranks), [_without(ranks[0], [call.axis()])]
    if op == "Gather":
        data, rows, axis = _without(ranks[0], [call.axis()]), range(-ranks[1], 0), call.axis()
        return [data, rows], [[*data[:axis], *rows, *data[axis + 1 :]]]
    if op == "GatherElements":
        return [_without(ranks[0], [call.axis()]), range(ranks[0])], [range(ranks[0])]
    if op == "OneHot":
        place = axis_of(call.attributes["axis"], ranks[0] + 1)
        return [range(ranks[0])], [[*range(place), None, *range(place, ranks[0])]]
    if op == "BatchNormalization":
        return [range(ranks[0]), *[[1]] * 4], [range(ranks[0])] * results
    if op in ("MatMul", "Gemm", "Einsum"):
        return _of_product(call, ranks)
    if op in recurrent.CELLS:
        if call.attributes.get("layout"):
            return [["batch", None], *[[]] * 3, *[["batch"]] * 3], [["batch"]] * results
        second = [None, "batch"]
        return [second, *[[]] * 3, ["batch"], second, second], [[None, *second], second, second]
    labels = _without(ranks[0], _axes_worked_along(call, ranks[0]))
    if not call.attributes.get("keepdims", 1):
        return [labels], [[label for label in labels if label is not None]]
    if op in ("LayerNormalization", "RMSNormalization"):
        return [labels[ranks[0] - rank :] for rank in ranks], [labels] * results
    return [labels], [labels] * results


def _without(rank: int, axes: Iterable[int]) -> list[int | None]:
    worked = set(axes)
    return [None if axis in worked else axis for axis in range(rank)]


def _axes_worked_along(call: OpCall, rank: int) -> Iterable[int]:
    op = call.op
    normalising = (*reductions.NORMALISATIONS, "LpNormalization", "LRN")
    if op in (*reductions.REDUCTIONS, *reductions.SOFTMAXES, *reductions.RUNNING, *normalising):
        return reductions.axes_of(call)
    if op in ("Conv", "ConvTranspose", "STFT", "DepthToSpace", "SpaceToDepth", *windows.POOLS):
        return range(1, rank)
    if op in ("Split", "TopK", "Compress") and "axis" in call.attributes:
        return [call.axis()]
    if op == "Pad":
        return [axis for axis, pads in enumerate(movement.pads_of(call)) if any(pads)]
    if op == "Slice":
        return movement.spans_of(call)
    if op == "Tile":
        return [axis for axis, count in enumerate(call.integers("repeats", 1) or []) if count != 1]
    if op == "Trilu":
        return [rank - 2, rank - 1]
    if op == "DFT":
        return [signals.transformed_axis(call), rank - 1]
    if op in ("Resize", "Upsample"):
        return signals.resized_axes(call)
    raise UnsupportedOp("on a tensor with a time axis")


def _of_product(call: OpCall, ranks: list[int]) -> tuple[list[Labels], list[Labels]]:
    if call.op == "Einsum":
        terms, result = products.letters_of(call)
        return [[c if term.count(c) == 1 else None for c in term] for term in terms], [result]
    left = [*range(-ranks[0], -1), None]
    if call.op == "Gemm":
        left[-2:] = left[-2:][:: -1 if call.attributes["transA"] else 1]
        right = [-1, None] if call.attributes["transB"] else [None, -1]
        return [left, right, *(range(-rank, 0) for rank in ranks[2:])], [range(-ranks[0], 0)]
    right = [*range(-ranks[1], -2), None, -1][: ranks[1]]
    kept = [label for label in range(-max(*ranks, 2), 0) if label in left or label in right]
    return [left, right], [kept]
