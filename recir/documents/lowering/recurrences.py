"""Inlines a document's `recurrence`, whose weights and states are stacked over the layers."""

from __future__ import annotations

from recir.documents.lowering.site import OpSite, Row
from recir.ir import Assignment, Expr, Index, Read, Ref, Subscript, Tensor
from recir.ir.composition import substitute
from recir.ir.functions import ravel, unravel


def recurrence(site: OpSite, c: Index) -> Row:
    node = site.step.recurrence
    assert node is not None

    def index(own: Index) -> Index:
        return site.index(*own)

    def axes(tensor: Tensor) -> list[Index]:
        return list(map(index, tensor.indices))

    rows = {tensor.name: row for tensor, row in zip(node.inputs, site.inputs, strict=True)}
    refs = {tensor.name: site.weight(tensor.name, *axes(tensor)) for tensor in node.weights}
    refs |= {tensor.name: site.state(tensor.name, tensor.shape) for tensor in node.states}

    def read(name: str, at: list[Subscript]) -> Read:
        shape = node.tensors[name].shape
        if name in rows and all(0 <= s.first <= s.last < n for s, n in zip(at, shape, strict=True)):
            return rows[name](ravel(at, shape))
        if name not in refs:
            # A read that leaves its axis must give 0, and not a neighbour in the flat value.
            own = [site.index(f"axis{axis}", size) for axis, size in enumerate(shape)]
            refs[name] = site.let(name, own, rows[name](ravel([Subscript(i) for i in own], shape)))
        return refs[name](*at)

    def inlined(assignment: Assignment) -> tuple[list[Index], Expr]:
        return axes(assignment.target), substitute(assignment.body, index, read)

    def updated(update: Assignment) -> Ref:
        state, (indices, body) = refs[update.target.name], inlined(update)
        for target in (let.target for let in node.lets):
            if target.indices == update.target.indices and body is refs[target.name](*indices):
                return site.replace(state, indices, refs[target.name])  # no copy of a large state
        return site.update(state, indices, body)

    for start in node.init:
        site.init(refs[start.target.name], *inlined(start))
    for let in node.lets:
        refs[let.target.name] = site.let(let.target.name, *inlined(let))
    refs |= {update.target.name: updated(update) for update in node.updates}
    target = node.readout.target
    result = site.let(target.name, *inlined(node.readout))
    if len(target.shape) == 1:
        return Row(result, target.numel)
    return site.row(c, result(*unravel(Subscript(c), target.shape)))
