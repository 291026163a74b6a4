"""Finds reads whose index does not fit its dimension, other than in joins and splits."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from recir import ir
from recir.frontends.language.report import counted
from recir.frontends.language.scans import written_name
from recir.reference import tabulate

_CONDITION_BUDGET = 1 << 24  # values computed, for one node, to see what its conditions select

# The expression, the names that silence the warning, and its text.
Suspect = tuple[ir.Expr, tuple[str, ...], str]
# The `where` conditions around an expression that depend on indices alone, and the side it is on.
_Conditions = tuple[tuple[ir.Expr, bool], ...]
_Span = tuple[int, int]


class ReadChecker:
    def __init__(self, node: ir.Node) -> None:
        self.tensors = node.tensors
        self.budget = _CONDITION_BUDGET
        # For each dimension, the furthest place at which some read takes a part of it.
        self.last_cut: defaultdict[tuple[str, int], int] = defaultdict(int)
        for read in (expr for expr in node.expressions if isinstance(expr, ir.Read)):
            for axis, subscript, size in self._axes(read):
                if subscript.last < size:
                    key = written_name(read.tensor), axis
                    self.last_cut[key] = max(self.last_cut[key], subscript.first)

    def suspects(self, body: ir.Expr) -> Iterator[Suspect]:
        """The first suspect subscript of each distinct read."""
        axes = [(read, *found) for read in ir.reads_of(body) for found in self._axes(read)]
        shifted = {(read.tensor, axis, s.along) for read, axis, s, _ in axes if s.offset}
        spans: defaultdict[ir.Index, set[_Span]] = defaultdict(set)
        for _, _, subscript, size in axes:
            if subscript.along:
                spans[subscript.along].add(_in_range(subscript, size))
        joined = {index: _tiles(found, index.size) for index, found in spans.items()}
        reported = set()
        for read, conditions in _conditional_reads(body):
            name = written_name(read.tensor)
            for axis, subscript, size in self._axes(read):
                along = subscript.along
                if along is None:
                    meant = False
                elif subscript.offset >= 0 and subscript.last < size:
                    meant = (
                        (read.tensor, axis, along) in shifted  # a stencil
                        or self.last_cut[name, axis] >= along.size  # a split
                        or any(along in condition.free for condition, _ in conditions)  # a join
                    )
                else:
                    meant = _in_range(subscript, size) in joined[along] or self._deselected(
                        along, subscript.offset, size, conditions
                    )
                if not meant and read not in reported and (text := self._mismatch(read, axis)):
                    reported.add(read)
                    yield read, (name, along.name) if along else (name,), text

    def _axes(self, read: ir.Read) -> Iterator[tuple[int, ir.Subscript, int]]:
        pairs = zip(read.subscripts, self.tensors[read.tensor].indices, strict=True)
        return ((axis, subscript, index.size) for axis, (subscript, index) in enumerate(pairs))

    def _mismatch(self, read: ir.Read, axis: int) -> str | None:
        subscript, tensor = read.subscripts[axis], self.tensors[read.tensor]
        along, dimension = subscript.along, tensor.indices[axis]
        never = subscript.last < 0 or subscript.first >= dimension.size
        if not never and (along is None or along.size == dimension.size):
            return None
        spelled = str(tensor).replace(ir.HIDDEN, "")
        extent = f"dimension {dimension.name} of {spelled} has {counted(dimension.size, 'element')}"
        if never or along is None:
            return f"this read is always out of range, and so 0: {extent}"
        overruns = subscript.offset < 0 or subscript.last >= dimension.size
        effect = "the excess reads as 0" if overruns else "only a part is read"
        return f'the index "{along.name}" has size {along.size}, but {extent}; {effect}'

    def _deselected(self, along: ir.Index, offset: int, size: int, conditions: _Conditions) -> bool:
        """Whether the conditions drop every overrun. When that is too costly to see, they may."""
        relevant = [(condition, side) for condition, side in conditions if along in condition.free]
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


def _conditional_reads(body: ir.Expr) -> Iterator[tuple[ir.Read, _Conditions]]:
    index_only: set[ir.Expr] = set()
    for expr in ir.postorder(body):
        if not isinstance(expr, ir.Read | ir.Reduction) and index_only.issuperset(expr.args):
            index_only.add(expr)
    pending: list[tuple[ir.Expr, _Conditions]] = [(body, ())]
    while pending:
        expr, conditions = pending.pop()
        if isinstance(expr, ir.Read):
            yield expr, conditions
            pending.extend((arg, conditions) for arg in reversed(expr.args))
        elif isinstance(expr, ir.Op) and expr.name == "where" and expr.args[0] in index_only:
            condition, chosen, other = expr.args
            pending.append((other, (*conditions, (condition, False))))
            pending.append((chosen, (*conditions, (condition, True))))
        else:
            pending.extend((arg, conditions) for arg in reversed(expr.args))


def _in_range(subscript: ir.Subscript, size: int) -> _Span:
    """The values of its index at which a plain subscript is inside a dimension."""
    assert subscript.along
    return max(0, -subscript.offset), min(subscript.along.size, size - subscript.offset)


def _tiles(spans: Iterable[_Span], size: int) -> set[_Span]:
    """The spans that, laid end to end with others, cover an index exactly."""
    pieces = sorted(span for span in spans if span[0] < span[1])
    from_start, from_end = {0}, {size}
    for start, stop in pieces:
        if start in from_start:
            from_start.add(stop)
    for start, stop in reversed(pieces):
        if stop in from_end:
            from_end.add(start)
    return {(start, stop) for start, stop in pieces if start in from_start and stop in from_end}
