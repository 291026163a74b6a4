"""A node's assignments as a program, less what is known at compile time.

Indices of size 1 become 0, and a read that is never in range becomes +0.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from recir.compiler.buffers import Buffer, Role
from recir.compiler.program import ZERO, Kind, Program, Statement, identity
from recir.compiler.simplify.integers import legalised
from recir.ir import (
    Assignment,
    Const,
    Expr,
    Extreme,
    Index,
    IndexValue,
    Lookup,
    Node,
    Op,
    Read,
    Reduction,
    Subscript,
    Sum,
    Tensor,
    reads_of,
    rewrite,
)

_NOWHERE = Const.of(2.0**30)  # beyond any index


def token_program(node: Node, outputs: Iterable[str] | None = None) -> Program:
    """One token. `outputs` names the lets, states and readout to write out; by default the last."""
    node = legalised(node)
    row = node.readout.target
    wanted = [row.name] if outputs is None else list(outputs)
    updates = {tensor.name: f"{tensor.name}'" for tensor in node.states}
    buffers = [
        *_buffers(node.inputs, Role.INPUT),
        *_buffers(node.weights, Role.WEIGHT),
        *_buffers(node.states, Role.STATE),
        *_buffers((let.target for let in node.lets), Role.TEMP),
        *(Buffer(updates[tensor.name], tensor.shape, Role.TEMP) for tensor in node.states),
        *_buffers([row], Role.OUTPUT if row.name in wanted else Role.TEMP),
    ]
    statements, later = [], {let.target.name for let in node.lets}
    for let in node.lets:
        statements.append(_statement(node, let, let.target.name, {}, later))
        later.remove(let.target.name)
    statements += (_statement(node, u, updates[u.target.name], {}) for u in node.updates)
    statements += (
        _statement(node, a, a.target.name, updates) for a in node.parts or [node.readout]
    )
    start = 0
    for part in (assignment.target for assignment in node.parts):
        window = Buffer(part.name, part.shape, Role.OUTPUT, home=row.name, start=start)
        buffers += [window] if row.name in wanted else _buffers([part], Role.TEMP)
        start += part.numel
    tensors = {**node.tensors, **{part.target.name: part.target for part in node.parts}}
    for name in wanted:
        if name != row.name:
            tensor, copy = tensors[name], f"{name}.out"
            at = identity(tensor.indices)
            buffers.append(Buffer(copy, tensor.shape, Role.OUTPUT, source=name))
            statements.append(Statement(Read(copy, at), Read(updates.get(name, name), at), "trace"))
    return Program({buffer.name: buffer for buffer in buffers}, tuple(statements), updates)


def init_program(node: Node) -> Program:
    """The `init` bodies, with the state tensors that they assign as outputs."""
    node = legalised(node)
    buffers = [
        *_buffers(node.weights, Role.WEIGHT),
        *_buffers((assignment.target for assignment in node.init), Role.OUTPUT),
    ]
    statements = (_statement(node, a, a.target.name, {}) for a in node.init)
    return Program({buffer.name: buffer for buffer in buffers}, tuple(statements))


def first_extreme(index: Index, body: Expr, best: Expr) -> Expr:
    """The first value of `index` at which `body` reaches its maximum `best`; 0 if that is NaN."""
    reached = Op("atleast", body, best)
    found = Extreme("minof", index, Op("where", reached, IndexValue(index), _NOWHERE))
    return Op("detach", Op("where", Op("sub", _NOWHERE, found), found, ZERO))


def _buffers(tensors: Iterable[Tensor], role: Role) -> list[Buffer]:
    return [Buffer(tensor.name, tensor.shape, role) for tensor in tensors]


def _only_value(leaf: Index | Lookup) -> Subscript | None:
    return Subscript(None) if isinstance(leaf, Index) and leaf.size == 1 else None


def _statement(
    node: Node,
    assignment: Assignment,
    name: str,
    renamed: Mapping[str, str],
    later: Collection[str] = (),
) -> Statement:
    def rule(expr: Expr) -> Expr:
        if isinstance(expr, IndexValue) and expr.index.size == 1:
            return ZERO
        if isinstance(expr, Reduction):
            return _reduction(expr)
        if not isinstance(expr, Read):
            return expr
        at = tuple(subscript.replaced(_only_value) for subscript in expr.subscripts)
        pairs = zip(at, node.tensors[expr.tensor].shape, strict=True)
        if any(s.last < 0 or s.first >= size for s, size in pairs):
            return ZERO
        return Read(renamed.get(expr.tensor, expr.tensor), at)

    target, body = Read(name, identity(assignment.target.indices)), rewrite(assignment.body, rule)
    origin = assignment.where
    if assignment.scans and any(read.tensor in later for read in reads_of(body)):
        scans = tuple(scan for scan in assignment.scans if scan.over.size > 1)
        return Statement(target, body, origin, Kind.CARRY, scans=scans)
    return Statement(target, body, origin)


def _reduction(expr: Reduction) -> Expr:
    index, body = expr.index, expr.body
    if expr.name == "argmax":
        return first_extreme(index, body, Extreme("maxof", index, body)) if index.size > 1 else ZERO
    if index.size > 1:
        return expr
    return Op("add", ZERO, body) if isinstance(expr, Sum) else body
