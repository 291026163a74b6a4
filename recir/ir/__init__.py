"""What a checked node means: frozen expressions, tensors and assignments."""

from recir.ir.expr import (
    ARITY,
    ROUNDING_OPS,
    Const,
    Expr,
    Index,
    IndexValue,
    Op,
    Read,
    Subscript,
    Sum,
    postorder,
    reads_of,
    rewrite,
)
from recir.ir.node import Assignment, Input, Node, Tensor, Weight

__all__ = [
    "ARITY",
    "ROUNDING_OPS",
    "Assignment",
    "Const",
    "Expr",
    "Index",
    "IndexValue",
    "Input",
    "Node",
    "Op",
    "Read",
    "Subscript",
    "Sum",
    "Tensor",
    "Weight",
    "postorder",
    "reads_of",
    "rewrite",
]
