"""Prints IR in the language of nodes: an expression for a message, or a whole node as JSON."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from recir.ir.base import Expr, Index
from recir.ir.builder import Region, regions_of
from recir.ir.expr import Const, IndexValue, Integer, Op, Read, Reduction
from recir.ir.node import HIDDEN, SECOND_DIALECT, Assignment, Node
from recir.ir.subscript import Lookup, Quotient, Subscript

# An operator's precedence, and its text, in which a number is an operand of at least that one.
_OPERATORS: dict[str, tuple[int, Sequence[str | int]]] = {
    "add": (1, (1, " + ", 2)),
    "sub": (1, (1, " - ", 2)),
    "mul": (2, (2, " * ", 3)),
    "div": (2, (2, " / ", 3)),
    "neg": (3, ("-", 3)),
    "pow": (4, (5, " ^ ", 3)),
}
# Text, or an expression with the least precedence that it may have without parentheses.
_Fragment = str | tuple[Expr, int]


def spell(
    expr: Expr,
    depth: float = 5,
    written: Callable[[Read], Read] = lambda read: read,
    point: str = "",
) -> str:
    """`expr` down to `depth` levels. `written` gives each read in the form to print.

    `point` follows a float that would otherwise be digits alone.
    """
    texts: list[str] = []
    pending: list[tuple[_Fragment, float]] = [((expr, 0), depth)]
    while pending:
        fragment, room = pending.pop()
        if isinstance(fragment, str):
            texts.append(fragment)
        elif isinstance(fragment[0], Const):
            texts += (number := _number(fragment[0])), point * number.lstrip("-").isdigit()
        elif room <= 0 and isinstance(fragment[0], Op | Reduction):
            texts.append("...")
        else:
            pending += ((part, room - 1) for part in _fragments(*fragment, written)[::-1])
    return "".join(texts)


def as_json(node: Node) -> dict[str, Any]:
    """The checker makes the same node of it."""
    point = ".0" * (node.dialect == SECOND_DIALECT)  # where digits could be an integer
    scans = {let.target.name: let.scans for let in node.lets}

    def formula(assignment: Assignment) -> str:
        def written(read: Read) -> Read:
            """A read leaves out the indices of the scans that are around both it and its tensor."""
            pairs = zip(scans.get(read.tensor, ()), assignment.scans, strict=False)
            shared = sum(theirs == ours for theirs, ours in pairs)
            name = read.tensor.removesuffix(HIDDEN)
            return Read(name, read.subscripts[shared:]) if shared else read

        return f"{assignment.target} = {spell(assignment.body, math.inf, written, point)}"

    def members(region: Region) -> dict[str, Any]:
        found = {
            "over": region.over and region.over[-1].name,
            "reverse": region.reverse,
            "init": list(map(formula, region.inits)),
            "let": [members(x) if isinstance(x, Region) else formula(x) for x in region.lets],
            "update": list(map(formula, region.updates)),
        }
        return {key: value for key, value in found.items() if value}

    readouts = list(map(formula, node.parts or [node.readout]))
    labels = {a.target.name: a.label for a in node.assignments if HIDDEN not in a.target.name}
    whole = {
        "dialect": node.dialect,
        "in": [tensor.value for tensor in node.inputs],
        "state": node.slot,
        "out": node.out,
        "index": {name: size for name, size in node.indices if HIDDEN not in name},
        "inputs": list(map(str, node.inputs)),
        "weights": {str(weight): weight.tensor for weight in node.weights},
        "tensor_index": "application" if node.by_application else None,
        **members(regions_of(node)),
        "readout": readouts[0] if node.readout.where == "readout" and not node.parts else readouts,
        "names": _given(labels) or None,
        "integers": [name for name in labels if name in node.integers] or None,
        "guards": {let.target.name: let.guard for let in node.guards} or None,
    }
    return _given(whole) | dict(node.prose)


def _given(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}


def _fragments(expr: Expr, least: int, written: Callable[[Read], Read]) -> list[_Fragment]:
    if isinstance(expr, Integer):
        return [f"int({expr.value % 2**64})"]
    if isinstance(expr, IndexValue):
        return [expr.index.name]
    if isinstance(expr, Read):
        read = written(expr)
        subscripts = [part for each in read.subscripts for part in (",", *_subscript(each))]
        return [f"{read.tensor}[", *subscripts[1:], "]"]
    if isinstance(expr, Reduction):
        return [f"{expr.name}({expr.index.name}, ", (expr.body, 0), ")"]
    assert isinstance(expr, Op)
    if expr.name not in _OPERATORS:
        arguments: list[_Fragment] = []
        for arg in expr.args:
            arguments += (", ", (arg, 0))
        return [f"{expr.name}(", *arguments[1:], ")"]
    (precedence, form), operands = _OPERATORS[expr.name], iter(expr.args)
    parts = [part if isinstance(part, str) else (next(operands), part) for part in form]
    return ["(", *parts, ")"] if precedence < least else parts


def _number(const: Const) -> str:
    """The shortest text that gives these bits."""
    is_moderate = not const.value or 1e-4 <= abs(const.value) < 1e9
    printed: Any = np.format_float_positional if is_moderate else np.format_float_scientific
    return printed(np.uint32(const.bits).view(np.float32), trim="-")


def _subscript(subscript: Subscript) -> Iterator[_Fragment]:
    """The terms keep their order, which tells apart those that the normal form cannot sort."""
    terms, offset = subscript.summands, subscript.offset
    offset_leads = not terms or terms[0][1] < 0 <= offset
    if offset_leads:
        yield str(offset)
    for number, (atom, factor) in enumerate(terms, offset_leads):
        yield (" - " if factor < 0 else " + ") if number else "-" * (factor < 0)
        yield f"{abs(factor)}*" * (abs(factor) != 1)
        if isinstance(atom, Index):
            yield atom.name
        elif isinstance(atom, Lookup):
            yield from ("at(", (atom.value, 0), ")")
        else:
            is_scaled, is_sum = factor != 1, atom.of != Subscript(atom.of.along)
            yield "(" * (is_scaled + is_sum)
            yield from _subscript(atom.of)
            yield f"{')' * is_sum} {'/' if isinstance(atom, Quotient) else '%'} {atom.by}"
            yield ")" * is_scaled
    if offset and not offset_leads:
        yield f" {'-' if offset < 0 else '+'} {abs(offset)}"
