"""Holds a node that was built, and not parsed, to the limits of one that was."""

from __future__ import annotations

from recir import ir
from recir.frontends.language import limits
from recir.frontends.language.checker import build
from recir.ir.text import as_json

# A level of an expression adds at most 7 to the depth of its text, which may reach 200.
_SAFE_HEIGHT = 24
_CHARACTERS_BESIDE_A_NAME = 64


def check_built(node: ir.Node) -> None:
    """Raises what the node's JSON would, so that a checkpoint of the node always opens."""
    # These count an expression as it is printed, with nothing shared.
    operations: dict[ir.Expr, int] = {}
    words: dict[ir.Expr, int] = {}
    heights: dict[ir.Expr, int] = {}
    for expr in node.expressions:
        subscripts = expr.subscripts if isinstance(expr, ir.Read) else ()
        divisions = max((limits.check_subscript(s) for s in subscripts if s.terms), default=0)
        leaves = [leaf for s in subscripts if s.terms for leaf in s.leaves()]
        operands = [leaf.value for leaf in leaves if isinstance(leaf, ir.Lookup)] or expr.args
        operations[expr] = bool(operands) + sum(operations[each] for each in operands)
        words[expr] = 1 + len(subscripts) + len(leaves) + sum(words[each] for each in operands)
        heights[expr] = 1 + 2 * divisions + max((heights[each] for each in operands), default=0)
    bodies, most = [each.body for each in node.assignments], limits.DIALECT
    tensors = sum(ir.HIDDEN not in name for name in node.tensors)
    limits.enforce(tensors, most.tensors, "the node", "tensors")
    limits.enforce(
        sum(map(operations.__getitem__, bodies)), most.operations, "the node", "operations"
    )
    limits.check_sizes(node)
    names = [*node.tensors, *(index.name for index in node.indices)]
    count = sum(map(words.__getitem__, bodies)) + len(names)
    count += sum(len(tensor.indices) for tensor in node.tensors.values())
    characters = count * (max(map(len, names)) + _CHARACTERS_BESIDE_A_NAME)
    if max(heights.values()) > _SAFE_HEIGHT or characters > most.text:
        build(as_json(node))  # the limits on text can be tested exactly only on the text
