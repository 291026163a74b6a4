"""Writes a node that a graph carries as lets of the graph's own node, with an index for streams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from recir import ir
from recir.ir.builder import regions_of
from recir.ir.composition import substitute
from recir.ir.functions import where
from recir.ir.node import Assignment

CONDITION = "?"  # among the given tensors, a scalar that has to be positive for a guard to fail


def results_of(node: ir.Node, is_start: bool) -> Sequence[Assignment]:
    return node.init if is_start else (*node.updates, *(node.parts or [node.readout]))


class Inliner:
    """Writes a node's formulas into another node.

    `given` has the node's weights, and its inputs and states with a leading axis of streams.
    """

    def __init__(
        self,
        builder: ir.Builder,
        node: ir.Node,
        given: Mapping[str, ir.Ref],
        streams: ir.Index,
        label: str,
    ) -> None:
        self._builder, self._node, self._streams, self._label = builder, node, streams, label
        self._refs = dict(given)
        self._indices = {i: builder.new_index(i.name, i.size) for i in node.indices}
        self._depths = {let.target.name: len(let.scans) for let in node.lets}
        self._shared = {weight.name for weight in node.weights}  # and what they alone give

    def write(self, region: ir.Region, is_start: bool) -> dict[str, ir.Ref]:
        """The lets that hold its `results_of`."""
        if not is_start:
            self._copy(regions_of(self._node).lets, region, region.over)
        found: dict[str, ir.Ref] = {}
        for number, result in enumerate(results_of(self._node, is_start)):
            if number == len(self._node.updates):  # a readout sees the states after the token
                self._refs |= found
            name = self._builder.name(f"{self._label}_{result.target.name}")
            found[result.target.name] = region.let(name, *self._parts(result), self._label)
        return found

    def _copy(
        self, items: Sequence[Assignment | ir.Region], to: ir.Region, over: tuple[ir.Index, ...]
    ) -> None:
        for item in items:
            if isinstance(item, Assignment):
                name, target = self._named(item, over), item.target
                if not item.scans and {r.tensor for r in ir.reads_of(item.body)} <= self._shared:
                    self._shared.add(target.name)
                indices, body = self._parts(item)
                if item.guard is not None and CONDITION in self._refs:
                    body = where(
                        self._refs[CONDITION](), body, ir.Integer(1) if target.is_integer else 1
                    )
                to.let(name, indices, body, self._label, target.is_integer, item.guard)
                continue
            inner = to.scan(self._indices[item.over[-1]], item.reverse)
            names = {update.target.name: self._named(update, over) for update in item.updates}
            for start in item.inits:
                inner.init(names[start.target.name], *self._parts(start), start.target.is_integer)
            self._copy(item.lets, inner, over)
            for update in item.updates:
                name, is_integer = names[update.target.name], update.target.is_integer
                inner.update(name, *self._parts(update), self._label, is_integer)

    def _named(self, assignment: Assignment, over: tuple[ir.Index, ...]) -> str:
        old = assignment.target.name
        new = self._builder.name(f"{self._label}_{old}")
        self._refs |= {old + mark: ir.Ref(new + mark, over) for mark in ("", ir.HIDDEN)}
        return new

    def _parts(self, assignment: Assignment) -> tuple[list[ir.Index], ir.Expr]:
        def read(name: str, at: list[ir.Subscript]) -> ir.Read:
            depth, stream = self._depths.get(name, 0), [self._streams] * (name not in self._shared)
            return self._refs[name](*at[:depth], *stream, *at[depth:])

        indices = [self._streams] * (assignment.target.name not in self._shared)
        indices += map(self._indices.__getitem__, assignment.target.indices)
        return indices, substitute(assignment.body, self._indices.__getitem__, read)
