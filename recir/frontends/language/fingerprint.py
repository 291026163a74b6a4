"""A node's identity, whatever its prose, spacing and order of JSON members."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from recir import ir


def fingerprint(node: ir.Node) -> str:
    """Checkpoints store it, so a change here makes every saved file foreign.

    A node that uses nothing of the dialect has one fingerprint, with that key or without.
    """
    sections = (node.init, node.lets, node.updates, node.parts or (node.readout,))
    description = [
        sorted(node.indices),
        [(str(tensor), tensor.value) for tensor in node.inputs],
        sorted((str(tensor), tensor.tensor) for tensor in node.weights),
        [list(map(_assignment, section)) for section in sections],
        [node.slot, node.out, node.by_application],
    ]
    return hashlib.sha256(json.dumps(description, check_circular=False).encode()).hexdigest()


def _assignment(assignment: ir.Assignment) -> list[Any]:
    """One row for each distinct expression, which names its operands by their rows."""
    rows = {expr: row for row, expr in enumerate(ir.postorder(assignment.body))}
    body = [(_label(expr, rows), [rows[arg] for arg in expr.args]) for expr in rows]
    scans = [(scan.over, scan.reverse, scan.where) for scan in assignment.scans]
    marks = ["integer"] * assignment.target.is_integer + ["guard"] * (assignment.guard is not None)
    return [str(assignment.target), body, *scans, *marks]


def _label(expr: ir.Expr, rows: dict[ir.Expr, int]) -> Any:
    if isinstance(expr, ir.Read):
        return expr.tensor, [_subscript(s, rows) if s.terms else s[:2] for s in expr.subscripts]
    if isinstance(expr, ir.Op):
        return expr.name
    if isinstance(expr, ir.Const):
        return expr.bits
    if isinstance(expr, ir.Integer):
        return "int", expr.value
    assert isinstance(expr, ir.IndexValue | ir.Reduction)
    return (expr.name, expr.index) if isinstance(expr, ir.Extreme) else expr.index


def _subscript(subscript: ir.Subscript, rows: dict[ir.Expr, int]) -> Any:
    terms: list[Any] = []
    for atom, factor in subscript.summands:
        if isinstance(atom, ir.Index):
            terms.append((factor, atom))
        elif isinstance(atom, ir.Lookup):
            terms.append((factor, "at", rows[atom.value]))
        else:
            sign = "/" if isinstance(atom, ir.Quotient) else "%"
            terms.append((factor, sign, _subscript(atom.of, rows), atom.by))
    return terms, subscript.offset
