"""A node's identity, whatever its prose, spacing and order of JSON members."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from recir import ir


def fingerprint(node: ir.Node) -> str:
    """Checkpoints store it, so a change here makes every saved file foreign."""
    sections = (node.init, node.lets, node.updates, (node.readout,))
    description = [
        sorted(node.indices),
        [(str(tensor), tensor.value) for tensor in node.inputs],
        sorted((str(tensor), tensor.tensor) for tensor in node.weights),
        [[(str(each.target), _flatten(each.body)) for each in section] for section in sections],
        [node.slot, node.out, node.by_application],
    ]
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


def _flatten(body: ir.Expr) -> list[Any]:
    """One row for each distinct expression, which names its operands by their rows."""
    rows = {expr: row for row, expr in enumerate(ir.postorder(body))}
    return [(_label(expr), [rows[arg] for arg in expr.args]) for expr in rows]


def _label(expr: ir.Expr) -> Any:
    if isinstance(expr, ir.Const):
        return expr.bits
    if isinstance(expr, ir.Read):
        return expr.tensor, tuple(subscript[:2] for subscript in expr.subscripts)
    if isinstance(expr, ir.Op):
        return expr.name
    assert isinstance(expr, ir.IndexValue | ir.Sum)
    return expr.index
