"""The rule that fixes the order of a gradient's sums, and so its bits.

It looks only at which dimensions a program walks together, and at their sizes: at no name, cost,
schedule or CPU. Its numbers belong to the results, and are not to be tuned.

A read's gradient is summed over the indices that the read lacks, the longest first and each in
ascending order. One of them may be folded instead: its term k goes into partial sum
k % PARTIALS, so that vectors can run along it. That one is the statement's `grain`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from recir.compiler.buffers import Role
from recir.compiler.program import PARTIALS, Program, Statement
from recir.ir import Expr, Index, Read, reads_of

_SHORTEST_FOLD = PARTIALS // 2


class Order(NamedTuple):
    """The indices of a sum, from the innermost."""

    inner: list[Index]
    fold: Index | None
    outer: list[Index]


class Orders:
    def __init__(self, forward: Program) -> None:
        self._buffers = forward.buffers
        self._across_whole = _Sequential(forward, whole_only=True)
        self._across_any = _Sequential(forward, whole_only=False)

    def of(self, statement: Statement, read: Read, gradient: Expr) -> Order:
        """The order in which to sum a read's gradient, which has a value at each point."""
        summed = [index for index in statement.loops if index not in read.free]
        summed.sort(key=lambda index: -index.size)
        fold = self._grain(statement)
        if fold is None or fold not in summed or not self._needs_fold(fold, read, gradient):
            return Order(summed, None, [])
        summed.remove(fold)
        # An index that the node never sums over, such as a head, stays whole until the end, so that
        # the work can still be tiled along it.
        inner = [index for index in summed if self._across_any.has(statement, index)]
        return Order(inner, fold, [index for index in summed if index not in inner])

    def _grain(self, statement: Statement) -> Index | None:
        """The target's last index, preferring those that fill a fold and then those not summed."""
        return max(
            (index for index in reversed(statement.free) if index.size >= _SHORTEST_FOLD),
            key=lambda i: (i.size >= PARTIALS, not self._across_whole.has(statement, i)),
            default=None,
        )

    def _needs_fold(self, fold: Index, read: Read, gradient: Expr) -> bool:
        """An ordered sum would have no index to fill vectors, or only across what is no weight."""
        varying = (r for r in reads_of(gradient) if not self._is_weight(r) and fold in r.free)
        narrow = all(index.size < _SHORTEST_FOLD for index in read.free)
        return narrow or any(r.free & read.free for r in varying)

    def _is_weight(self, read: Read) -> bool:
        return read.tensor in self._buffers and self._buffers[read.tensor].role is Role.WEIGHT


class _Sequential:
    """The loops that walk a dimension which some reduction walks too, however many reads away.

    With `whole_only`, a tensor that lacks one of a statement's indices is no link.
    """

    def __init__(self, program: Program, whole_only: bool) -> None:
        links: dict[Hashable, list[Hashable]] = {}
        pending: list[Hashable] = []
        for statement in program.statements:
            pending += [(statement.name, statement.over)] * (statement.over is not None)
            for access in (statement.target, *statement.reads):
                if whole_only and len(access.free) < len(statement.loops):
                    continue
                tensor = program.state_of.get(access.tensor, access.tensor)
                for dimension, subscript in enumerate(access.subscripts):
                    if subscript.along:
                        loop = statement.name, subscript.along
                        links.setdefault(loop, []).append((tensor, dimension))
                        links.setdefault((tensor, dimension), []).append(loop)
        self._reached = set(pending)
        while pending:
            new = set(links.get(pending.pop(), ())) - self._reached
            self._reached |= new
            pending += new

    def has(self, statement: Statement, index: Index) -> bool:
        return (statement.name, index) in self._reached
