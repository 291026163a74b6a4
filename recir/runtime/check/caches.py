"""Cuts large caches short, so that the check's cost follows the rows in use and not the capacity.

The interpreter takes a node with shorter indices, and the kernel has zeros in the other rows. That
is a guess at what the whole node gives, so a difference is only a fault once that confirms it.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace

import numpy as np

from recir import ir
from recir.compiler.limbs import tensor_of
from recir.compiler.memory.states import Part, StateLayout
from recir.ir.composition import substitute
from recir.runtime.base import Arrays

ROWS = 256  # that are kept
_LARGE = 2**20  # elements of all caches


def long_indices(node: ir.Node, states: StateLayout) -> frozenset[ir.Index]:
    """The indices of the rows of large caches, which nothing outside the node has."""
    filled = [part for part in states.parts if part.filling]
    if sum(part.layout.size for part in filled) < _LARGE:
        return frozenset()
    found = set()
    for part in filled:
        assert part.filling is not None
        rows, cache = part.shape[part.filling.axis], node.tensors[tensor_of(part.box.tensor)]
        indices = [index for index in cache.indices if index.size == rows]
        if len(indices) != 1 or indices[0].size <= 2 * ROWS:
            return frozenset()
        found.add(indices[0])
    cached = {tensor_of(part.box.tensor) for part in filled}
    outs = (a.target for a in (*node.parts, node.readout))
    others = (*node.inputs, *node.weights, *outs, *(s for s in node.states if s.name not in cached))
    return frozenset(() if any(found.intersection(t.indices) for t in others) else found)


def shortened(node: ir.Node, indices: Set[ir.Index], rows: int) -> ir.Node:
    if not indices:
        return node

    def short(index: ir.Index) -> ir.Index:
        return index._replace(size=rows) if index in indices else index

    def changed(old: ir.Assignment) -> ir.Assignment:
        target = replace(old.target, indices=tuple(map(short, old.target.indices)))
        return replace(
            old, target=target, body=substitute(old.body, short, lambda name, at: ir.Ref(name)(*at))
        )

    sections = ("init", "lets", "updates", "parts")
    fields: Mapping = {name: tuple(map(changed, getattr(node, name))) for name in sections}
    return replace(node, readout=changed(node.readout), **fields)


def first_rows(states: StateLayout) -> StateLayout:
    """A layout of the same memory in which each cache has only its first rows."""

    def cut(part: Part) -> Part:
        if part.filling is None:
            return part
        shape = list(part.shape)
        shape[part.filling.axis] = ROWS
        return replace(part, shape=tuple(shape), box=replace(part.box, whole=tuple(shape)))

    return replace(states, parts=tuple(map(cut, states.parts)))


def padded(given: Arrays, states: StateLayout) -> Arrays:
    """The states at their full size, with zeros in the rows that were cut off."""
    found = dict(given)
    for whole, short in zip(states.parts, first_rows(states).parts, strict=True):
        if whole.filling:
            widths = [(0, a - b) for a, b in zip(whole.shape, short.shape, strict=True)]
            name = whole.box.tensor
            found[name] = np.pad(given[name].reshape(short.shape), widths).ravel()
    return found
