"""A node that takes its mask and its resets as inputs, so that they may change at every token."""

from __future__ import annotations

from dataclasses import replace

from recir.ir import (
    Assignment,
    Const,
    Expr,
    Index,
    Input,
    Node,
    Op,
    Read,
    Subscript,
    Tensor,
    rewrite,
)

# No node can spell these names.
_ONE = Index("gate'", 1)
_MASK, _RESET = (Input(name, (_ONE,), name) for name in ("mask'", "reset'"))
_ZERO = Const.of(0)


def gated(node: Node, masked: bool, resets: bool) -> Node:
    """The mask and then the resets follow the node's inputs, each as 0 or 1 for a token.

    A `where` only picks, so a token that is neither masked nor reset keeps every bit.
    """
    flags = (*[_MASK] * masked, *[_RESET] * resets)
    node = replace(node, indices=(*node.indices, _ONE), inputs=(*node.inputs, *flags))
    if masked:
        node = _masked(node)
    return _restarting(node) if resets else node


def _masked(node: Node) -> Node:
    def unless_masked(assignment: Assignment, otherwise: Expr) -> Assignment:
        return replace(assignment, body=_picked(_MASK, assignment.body, otherwise))

    return replace(
        node,
        updates=tuple(unless_masked(update, _whole(update.target)) for update in node.updates),
        parts=tuple(unless_masked(part, _ZERO) for part in node.parts),
        readout=node.readout if node.parts else unless_masked(node.readout, _ZERO),
    )


def _restarting(node: Node) -> Node:
    starts = {
        a.target.name: replace(a, target=Tensor(f"{a.target.name}'init", a.target.indices))
        for a in node.init
    }
    states = {tensor.name for tensor in node.states}

    def rule(expr: Expr) -> Expr:
        if not isinstance(expr, Read) or expr.tensor not in states:
            return expr
        start = starts.get(expr.tensor)
        return _picked(_RESET, Read(start.target.name, expr.subscripts) if start else _ZERO, expr)

    def rewritten(assignments: tuple[Assignment, ...]) -> tuple[Assignment, ...]:
        return tuple(replace(a, body=rewrite(a.body, rule)) for a in assignments)

    lets = (*starts.values(), *rewritten(node.lets))
    return replace(node, lets=lets, updates=rewritten(node.updates))


def _picked(flag: Input, if_set: Expr, otherwise: Expr) -> Expr:
    return Op("where", Read(flag.name, (Subscript(None, 0),)), if_set, otherwise)


def _whole(tensor: Tensor) -> Read:
    return Read(tensor.name, tuple(map(Subscript, tensor.indices)))
