"""Guards as a state: the number of the first one that has failed."""

from __future__ import annotations

from dataclasses import replace

from recir.ir.base import Expr
from recir.ir.expr import Const, Op, Read, Sum
from recir.ir.node import Assignment, Node, Tensor
from recir.ir.subscript import Subscript

FAULT = "fault"  # a reserved name


def with_fault_state(node: Node) -> Node:
    """Adds the state `fault[]`, which is 0 until a guard fails and then its number, from 1."""
    if not node.guards:
        return node
    zero, old = Const(0), Read(FAULT, ())
    number: Expr = zero
    for count, let in reversed(list(enumerate(node.guards, 1))):
        target = let.target
        read = Read(target.name, tuple(map(Subscript, target.indices)))
        failures: Expr = Op("where", read, zero, Const.of(1))
        for index in target.indices:
            failures = Sum(index, failures)
        number = Op("where", failures, Const.of(count), number)
    update = Assignment(Tensor(FAULT, ()), Op("where", old, old, number), "guards", "")
    return replace(node, updates=(*node.updates, update))
