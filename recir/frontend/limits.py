"""The bounds on what recir takes. Passing one is a LimitError and breaks no rule."""

from __future__ import annotations

import re

from recir import ir
from recir.errors import LimitError

MAX_JSON_BYTES = 1 << 25
MAX_JSON_DEPTH = 100
MAX_JSON_VALUES = 1 << 18
MAX_TEXT = 1 << 16
MAX_OPERATIONS = 10_000
MAX_TENSORS = 256
MAX_SUMS = 256
MAX_RANK = 30  # with a batch and a time axis, the 32 that all of NumPy handles
MAX_INDEX_SIZE = 1 << 24  # float32 holds every index value exactly
MAX_TENSOR_SIZE = 1 << 28
MAX_TOTAL_SIZE = 1 << 31
MAX_WORK = 1 << 34

# Subscripts and exponents of numbers are matched only so that their signs are not counted.
_OPERATION = re.compile(r"\[[^\[\]]*\]|[0-9.][eE][+-]|([-+*/^]|\w[ \t]*\()")


def enforce(amount: int, limit: int, subject: str, unit: str) -> None:
    if amount > limit:
        shown = f"{amount:,}" if amount < 10**24 else "over 10^24"
        raise LimitError(f"{subject} has {shown} {unit}; recir's limit is {limit:,}")


def check_text(texts: list[str], tensors: int) -> None:
    """The limits that bound the time to parse, judged before parsing."""
    enforce(tensors, MAX_TENSORS, "the node", "tensors")
    length = sum(len(text) or 1 for text in texts)
    enforce(length, MAX_TEXT, "the node", "characters of names, declarations and bodies")
    operations = sum(bool(found) for text in texts for found in _OPERATION.findall(text))
    enforce(operations, MAX_OPERATIONS, "the node", "operations")


def check_sizes(node: ir.Node) -> None:
    """The limits on memory and time. An index that nothing uses may have any size."""
    for index in used_indices(node):
        enforce(index.size, MAX_INDEX_SIZE, f"the index {index.name}", "values")
    for tensor in node.tensors.values():
        enforce(len(tensor.indices), MAX_RANK, f"the tensor {tensor.name}", "dimensions")
        enforce(tensor.numel, MAX_TENSOR_SIZE, f"the tensor {tensor}", "elements")
    bodies = (assignment.body for assignment in node.assignments)
    sums = sum(isinstance(expr, ir.Sum) for expr in ir.postorder(*bodies))
    enforce(sums, MAX_SUMS, "the node", "different sums")
    total = sum(tensor.numel for tensor in node.tensors.values())
    enforce(total, MAX_TOTAL_SIZE, "the node", "elements in all its tensors")
    enforce(sum(map(_work, node.init)), MAX_WORK, "init", "operations to do")
    per_token = sum(map(_work, (*node.lets, *node.updates, node.readout)))
    enforce(per_token, MAX_WORK, "the node", "operations to do per token")


def used_indices(node: ir.Node) -> list[ir.Index]:
    """The indices that a declaration, a target or a sum names, in the node's order."""
    tensors = (*node.tensors.values(), *(start.target for start in node.init))
    used = {index for tensor in tensors for index in tensor.indices}
    bodies = (assignment.body for assignment in node.assignments)
    used.update(expr.index for expr in ir.postorder(*bodies) if isinstance(expr, ir.Sum))
    return [index for index in node.indices if index in used]


def _work(assignment: ir.Assignment) -> int:
    """The operations of the body as written, with nothing shared or lifted out of a loop."""
    cost: dict[ir.Expr, int] = {}
    for expr in ir.postorder(assignment.body):
        once = 1 + sum(cost[arg] for arg in expr.args) if expr.args else 0
        cost[expr] = once * expr.index.size if isinstance(expr, ir.Sum) else once
    return assignment.target.numel * max(1, cost[assignment.body])
