"""A node's assignments as a program, less what is known at compile time.

Indices of size 1 become 0, and a read that is never in range becomes +0.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from recir.ir import (
    Assignment,
    Expr,
    IndexValue,
    Node,
    Op,
    Read,
    Subscript,
    Sum,
    Tensor,
    rewrite,
)
from recir.passes.program import ZERO, Buffer, Program, Role, Statement, identity


def token_program(node: Node, outputs: Iterable[str] | None = None) -> Program:
    """One token. `outputs` names the lets, states and readout to write out; by default the last."""
    readout = node.readout.target.name
    wanted = [readout] if outputs is None else list(outputs)
    updates = {tensor.name: f"{tensor.name}'" for tensor in node.states}
    buffers = [
        *_buffers(node.inputs, Role.INPUT),
        *_buffers(node.weights, Role.WEIGHT),
        *_buffers(node.states, Role.STATE),
        *_buffers((let.target for let in node.lets), Role.TEMP),
        *(Buffer(updates[tensor.name], tensor.shape, Role.TEMP) for tensor in node.states),
        *_buffers([node.readout.target], Role.OUTPUT if readout in wanted else Role.TEMP),
    ]
    statements = [
        *(_statement(node, let, let.target.name, {}) for let in node.lets),
        *(_statement(node, update, updates[update.target.name], {}) for update in node.updates),
        _statement(node, node.readout, readout, updates),
    ]
    for name in wanted:
        if name != readout:
            tensor, copy = node.tensors[name], f"{name}.out"
            at = identity(tensor.indices)
            buffers.append(Buffer(copy, tensor.shape, Role.OUTPUT, source=name))
            statements.append(Statement(Read(copy, at), Read(updates.get(name, name), at), "trace"))
    return Program({buffer.name: buffer for buffer in buffers}, tuple(statements), updates)


def init_program(node: Node) -> Program:
    """The `init` bodies, with the state tensors that they assign as outputs."""
    buffers = [
        *_buffers(node.weights, Role.WEIGHT),
        *_buffers((assignment.target for assignment in node.init), Role.OUTPUT),
    ]
    statements = (_statement(node, a, a.target.name, {}) for a in node.init)
    return Program({buffer.name: buffer for buffer in buffers}, tuple(statements))


def _buffers(tensors: Iterable[Tensor], role: Role) -> list[Buffer]:
    return [Buffer(tensor.name, tensor.shape, role) for tensor in tensors]


def _statement(
    node: Node, assignment: Assignment, name: str, renamed: Mapping[str, str]
) -> Statement:
    def rule(expr: Expr) -> Expr:
        if isinstance(expr, IndexValue) and expr.index.size == 1:
            return ZERO
        if isinstance(expr, Sum) and expr.index.size == 1:
            return Op("add", ZERO, expr.body)
        if not isinstance(expr, Read):
            return expr
        pairs = zip(expr.subscripts, node.tensors[expr.tensor].shape, strict=True)
        if any(s.last < 0 or s.offset >= size for s, size in pairs):
            return ZERO
        at = (s if s.last > s.offset else Subscript(None, s.offset) for s in expr.subscripts)
        return Read(renamed.get(expr.tensor, expr.tensor), tuple(at))

    target = Read(name, identity(assignment.target.indices))
    return Statement(target, rewrite(assignment.body, rule), assignment.where)
