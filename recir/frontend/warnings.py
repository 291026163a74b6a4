"""Finds what is valid but probably a slip. Zero padding and count-only checks hide these."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recir import ir
from recir.errors import Diagnostic, caution
from recir.frontend.limits import used_indices
from recir.frontend.report import MAX_PER_RULE, Place, counted, excerpt, shown
from recir.reference import tabulate

QUIET_KEY = "_quiet"
_GUARD_BUDGET = 1 << 24  # values computed, for one node, to see what its conditions select

# The `where` conditions around an expression that depend on indices alone, and the side it is on.
_Guards = tuple[tuple[ir.Expr, bool], ...]


class _Finding(NamedTuple):
    names: tuple[str, ...]  # any of these silences it
    text: str
    where: str
    place: Place | None = None
    column: int | None = None


def node_warnings(
    node: ir.Node, raw: Mapping[str, Any], columns: Mapping[str, Mapping[ir.Expr, int]]
) -> list[Diagnostic]:
    """`columns` gives, for each body by its `where`, the column of each expression."""
    reads = _ReadChecker(node)
    in_bodies = (
        _Finding(names, text, each.where, Place(each.where, each.text), columns[each.where][expr])
        for each in node.assignments
        for expr, names, text in itertools.chain(reads.slips(each.body), _idle_sums(each.body))
    )
    return _spoken(itertools.chain(in_bodies, _unused_names(node)), raw)


def stored_shape_warnings(
    node: ir.Node, shapes: Mapping[str, Sequence[int]], raw: Mapping[str, Any]
) -> list[Diagnostic]:
    """Warns of each weight, given by local name, whose stored shape is no regrouping of its own."""
    findings = (
        _Finding(
            (weight.name,),
            f"the tensor {shown(weight.tensor)} is stored as {list(shapes[weight.name])}, which is "
            f"no regrouping of {weight} = {list(weight.shape)}; it is read row-major, so if it is "
            "transposed, declare its indices in the stored order",
            f"weights[{position}]",
        )
        for position, weight in enumerate(node.weights)
        if weight.name in shapes and not _is_regrouping(shapes[weight.name], weight.shape)
    )
    return _spoken(findings, raw)


def _spoken(findings: Iterator[_Finding], raw: Mapping[str, Any]) -> list[Diagnostic]:
    quiet = raw.get(QUIET_KEY)
    if quiet is True:
        return []
    silenced = quiet if isinstance(quiet, list | tuple) else [quiet]
    spoken = (found for found in findings if not any(name in silenced for name in found.names))
    return [
        caution(
            f'{text} (if that is meant, list "{names[0]}" in "{QUIET_KEY}")'
            + (excerpt(place.text, column) if place and column else ""),
            where,
            column,
        )
        for names, text, where, place, column in itertools.islice(spoken, MAX_PER_RULE)
    ]


def _is_regrouping(stored: Sequence[int], declared: Sequence[int]) -> bool:
    """Whether merging some neighbouring dimensions and splitting others gives the other shape."""
    ours, theirs = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (stored, declared))
    # Between two cuts that the shapes share, only one of them may have further cuts.
    sides = [(cut in ours) - (cut in theirs) for cut in sorted(ours | theirs)]
    return all(left * right >= 0 for left, right in itertools.pairwise(sides))


def _unused_names(node: ir.Node) -> Iterator[_Finding]:
    used = set(used_indices(node))
    for index in node.indices:
        if index not in used:
            yield _Finding((index.name,), f'the index "{index.name}" is never used', "index")
    read = {
        each.tensor
        for assignment in node.assignments
        for each in ir.reads_of(assignment.body)
        if each.tensor != assignment.target.name
    }
    for section, tensors, text in (
        ("inputs", node.inputs, 'the input "{}" is never read'),
        ("weights", node.weights, 'the weight "{}" is never read'),
        ("let", [let.target for let in node.lets], 'the let "{}" is never read'),
        ("update", node.states, 'the state "{}" is read by no other body'),
    ):
        for position, tensor in enumerate(tensors):
            if tensor.name not in read:
                yield _Finding((tensor.name,), text.format(tensor.name), f"{section}[{position}]")


def _idle_sums(body: ir.Expr) -> Iterator[tuple[ir.Expr, tuple[str, ...], str]]:
    for expr in ir.postorder(body):
        if isinstance(expr, ir.Sum) and expr.index not in expr.body.free:
            name = expr.index.name
            yield expr, (name,), f'the terms of this sum do not depend on its index "{name}"'


class _ReadChecker:
    def __init__(self, node: ir.Node) -> None:
        self.tensors = node.tensors
        self.budget = _GUARD_BUDGET

    def slips(self, body: ir.Expr) -> Iterator[tuple[ir.Expr, tuple[str, ...], str]]:
        """The first doubtful subscript of each distinct read."""
        shifted = {
            (read.tensor, axis, subscript.along)
            for read in ir.reads_of(body)
            for axis, subscript in enumerate(read.subscripts)
            if subscript.offset
        }
        reported = set()
        for read, guards in _guarded_reads(body):
            for axis, subscript in enumerate(read.subscripts):
                in_stencil = (read.tensor, axis, subscript.along) in shifted
                if read not in reported and (text := self._doubt(read, axis, guards, in_stencil)):
                    reported.add(read)
                    along = (subscript.along.name,) if subscript.along else ()
                    yield read, (read.tensor, *along), text

    def _doubt(self, read: ir.Read, axis: int, guards: _Guards, in_stencil: bool) -> str | None:
        subscript, tensor = read.subscripts[axis], self.tensors[read.tensor]
        along, dimension = subscript.along, tensor.indices[axis]
        overruns = subscript.offset < 0 or subscript.last >= dimension.size
        if overruns and along and self._deselected(along, subscript.offset, dimension.size, guards):
            return None
        extent = f"dimension {dimension.name} of {tensor} has {counted(dimension.size, 'element')}"
        if subscript.last < 0 or subscript.offset >= dimension.size:
            return f"this read is always out of range, and so 0: {extent}"
        if along is None or along.size == dimension.size or (in_stencil and not overruns):
            return None
        effect = "the excess reads as 0" if overruns else "only a part is read"
        return f'the index "{along.name}" has size {along.size}, but {extent}; {effect}'

    def _deselected(self, along: ir.Index, offset: int, size: int, guards: _Guards) -> bool:
        """Whether the conditions drop every overrun. When that is too costly to see, they may."""
        relevant = [(condition, side) for condition, side in guards if along in condition.free]
        if not relevant:
            return False
        others = {index for condition, _ in relevant for index in condition.free} - {along}
        indices = (along, *others)
        points = math.prod(index.size for index in indices)
        # However few its points, an operation costs the interpreter as much as a thousand.
        cost = max(points, 1000) * sum(1 for _ in ir.postorder(*dict(relevant)))
        if cost > self.budget or len(indices) > 8:
            return True
        self.budget -= cost
        selected = np.logical_and.reduce(
            [(tabulate(indices, condition) > 0) == side for condition, side in relevant]
        )
        taken = np.flatnonzero(selected.reshape(along.size, -1).any(axis=1)) + offset
        return bool(np.all((taken >= 0) & (taken < size)))


def _guarded_reads(body: ir.Expr) -> Iterator[tuple[ir.Read, _Guards]]:
    index_only: set[ir.Expr] = set()
    for expr in ir.postorder(body):
        if not isinstance(expr, ir.Read | ir.Sum) and index_only.issuperset(expr.args):
            index_only.add(expr)
    pending: list[tuple[ir.Expr, _Guards]] = [(body, ())]
    while pending:
        expr, guards = pending.pop()
        if isinstance(expr, ir.Read):
            yield expr, guards
        elif isinstance(expr, ir.Op) and expr.name == "where" and expr.args[0] in index_only:
            condition, chosen, other = expr.args
            pending.append((other, (*guards, (condition, False))))
            pending.append((chosen, (*guards, (condition, True))))
        else:
            pending.extend((arg, guards) for arg in reversed(expr.args))
