"""The bounds on what recir takes. Passing one is a LimitError and breaks no rule."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from recir import ir
from recir.errors import LimitError

MAX_JSON_BYTES = 1 << 25
MAX_JSON_DEPTH = 100
MAX_JSON_VALUES = 1 << 18
MAX_RANK = 30  # with a batch and a time axis, the 32 that all of NumPy handles
MAX_INDEX_SIZE = 1 << 24  # float32 holds every index value exactly
MAX_TENSOR_SIZE = 1 << 28
MAX_COORDINATE = 1 << 60  # a subscript's arithmetic is safe in 64 bits
MAX_SUBSCRIPT_TERMS = 64
MAX_DIVISION_DEPTH = 12
MAX_OPEN_INDICES = 256  # in the dialect; solving for them takes cubic time


class Limits(NamedTuple):
    """The limits that are wider in the dialect, where a node may be a whole model."""

    text: int
    operations: int
    tensors: int
    sums: int
    weight_size: int
    total_size: int
    work: int


STRICT = Limits(1 << 16, 10_000, 256, 256, MAX_TENSOR_SIZE, 1 << 31, 1 << 34)
DIALECT = Limits(1 << 24, 1 << 20, 1 << 16, 1 << 16, 1 << 36, 1 << 38, 1 << 42)

# Subscripts and exponents of numbers are matched only so that their signs are not counted.
_OPERATION = re.compile(r"\[[^\[\]]*\]|[0-9.][eE][+-]|([-+*/^]|\w[ \t]*\()")


def enforce(amount: int, limit: int, subject: str, unit: str) -> None:
    if amount > limit:
        shown = f"{amount:,}" if amount < 10**24 else "over 10^24"
        raise LimitError(f"{subject} has {shown} {unit}; recir's limit is {limit:,}")


def check_text(texts: list[str], tensors: int, dialect: bool) -> None:
    """The limits that bound the time to parse, tested before parsing."""
    most = DIALECT if dialect else STRICT
    enforce(tensors, most.tensors, "the node", "tensors")
    length = sum(len(text) or 1 for text in texts)
    enforce(length, most.text, "the node", "characters of names, declarations and bodies")
    if length > most.operations:
        operations = sum(bool(found) for text in texts for found in _OPERATION.findall(text))
        enforce(operations, most.operations, "the node", "operations")


def check_subscript(subscript: ir.Subscript) -> int:
    """Returns how deeply its divisions nest. The checker calls it at each step of arithmetic."""
    reach, terms, depth = _extent(subscript)
    if reach > MAX_COORDINATE:
        raise LimitError("a subscript reaches past recir's limit of 2^60")
    enforce(terms, MAX_SUBSCRIPT_TERMS, "a subscript", "terms")
    enforce(depth, MAX_DIVISION_DEPTH, "a subscript", "divisions inside each other")
    return depth


def _extent(subscript: ir.Subscript) -> tuple[int, int, int]:
    """A bound on the size of its values and factors, its count of terms, and its depth."""
    reach, terms, depth = abs(subscript.offset), 0, 0
    for atom, factor in subscript.summands:
        terms += 1
        if isinstance(atom, ir.Quotient | ir.Remainder):
            inner_reach, inner_terms, inner_depth = _extent(atom.of)
            size = inner_reach // atom.by + 1 if isinstance(atom, ir.Quotient) else atom.by
            terms, depth = terms + inner_terms, max(depth, inner_depth + 1)
        else:
            size = min(atom.size, MAX_INDEX_SIZE) if isinstance(atom, ir.Index) else ir.LOOKUP_LIMIT
        reach += abs(factor) * size
    return reach, terms, depth


def check_sizes(node: ir.Node) -> None:
    """The limits on memory and time. An index that nothing uses may have any size."""
    most = DIALECT if node.dialect else STRICT
    costs = _costs(node)
    reductions = [expr for expr in costs if isinstance(expr, ir.Reduction)]
    for index in used_indices(node, reductions):
        subject = "the row" if ir.HIDDEN in index.name else f"the index {index.name}"
        enforce(index.size, MAX_INDEX_SIZE, subject, "values")
    total = 0
    for tensor in node.tensors.values():
        largest = most.weight_size if isinstance(tensor, ir.Weight) else MAX_TENSOR_SIZE
        if len(tensor.indices) > MAX_RANK or tensor.numel > largest:
            named = ir.Tensor(tensor.name.partition(ir.HIDDEN)[0], tensor.indices)
            enforce(len(tensor.indices), MAX_RANK, f"the tensor {named.name}", "dimensions")
            enforce(tensor.numel, largest, f"the tensor {named}", "elements")
        total += tensor.numel
    enforce(len(reductions), most.sums, "the node", "different sums")
    enforce(total, most.total_size, "the node", "elements in all its tensors")
    work = [each.target.numel * max(1, costs[each.body]) for each in node.assignments]
    enforce(sum(work[: len(node.init)]), most.work, "init", "operations to do")
    enforce(sum(work[len(node.init) :]), most.work, "the node", "operations to do per token")


def used_indices(node: ir.Node, reductions: Iterable[ir.Reduction]) -> list[ir.Index]:
    """The indices that a declaration, a target or a reduction names, in the node's order."""
    tensors = (*node.tensors.values(), *(start.target for start in node.init))
    used = {index for tensor in tensors for index in tensor.indices}
    used.update(expr.index for expr in reductions)
    return [index for index in node.indices if index in used]


def _costs(node: ir.Node) -> dict[ir.Expr, int]:
    """The operations of each expression as written, with nothing shared or lifted out of a loop."""
    costs: dict[ir.Expr, int] = {}
    for expr in node.expressions:
        once = 1 + sum(map(costs.__getitem__, expr.args)) if expr.args else 0
        costs[expr] = once * expr.index.size if isinstance(expr, ir.Reduction) else once
    return costs
