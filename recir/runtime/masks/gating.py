"""A node that takes its resets as an input, so that they may come at every token."""

from __future__ import annotations

from dataclasses import replace

from recir.ir import (
    FAULT,
    HIDDEN,
    RESET_INPUT,
    Assignment,
    Const,
    Expr,
    Index,
    Input,
    Integer,
    Node,
    Op,
    Read,
    Subscript,
    rewrite,
)

_ONE = Index(f"reset{HIDDEN}1", 1)
RESET = Input(RESET_INPUT, (_ONE,), "reset")


def gated(node: Node) -> Node:
    """The node with `RESET`, 0 or 1, as its last input. A select changes no bit."""
    starts = {
        a.target.name: replace(a, target=replace(a.target, name=f"{a.target.name}{HIDDEN}init"))
        for a in node.init
    }
    states, flag = {tensor.name for tensor in node.states}, Read(RESET.name, (Subscript(None, 0),))
    states -= {FAULT} if node.guards else set()  # a reset does not take back a failed guard

    def rule(expr: Expr) -> Expr:
        if not isinstance(expr, Read) or expr.tensor not in states:
            return expr
        start = starts.get(expr.tensor)
        zero = Integer(0) if expr.tensor in node.integers else Const(0)
        fresh = Read(start.target.name, expr.subscripts) if start else zero
        return Op("where", flag, fresh, expr)

    def rewritten(assignments: tuple[Assignment, ...]) -> tuple[Assignment, ...]:
        return tuple(replace(a, body=rewrite(a.body, rule)) for a in assignments)

    return replace(
        node,
        indices=(*node.indices, _ONE),
        inputs=(*node.inputs, RESET),
        lets=(*starts.values(), *rewritten(node.lets)),
        updates=rewritten(node.updates),
    )
