"""What a checked node means: frozen expressions, tensors and assignments."""

from recir.ir.base import Expr, Index
from recir.ir.expr import (
    ARITY,
    EXTREMES,
    ROUNDING_OPS,
    Const,
    Extreme,
    IndexValue,
    Op,
    Read,
    Reduction,
    Sum,
    postorder,
    reads_of,
    rewrite,
)
from recir.ir.node import HIDDEN, Assignment, Input, Node, Output, Scan, Tensor, Weight
from recir.ir.subscript import LOOKUP_LIMIT, Lookup, Quotient, Remainder, Subscript

__all__ = [
    "ARITY",
    "EXTREMES",
    "HIDDEN",
    "LOOKUP_LIMIT",
    "ROUNDING_OPS",
    "Assignment",
    "Const",
    "Expr",
    "Extreme",
    "Index",
    "IndexValue",
    "Input",
    "Lookup",
    "Node",
    "Op",
    "Output",
    "Quotient",
    "Read",
    "Reduction",
    "Remainder",
    "Scan",
    "Subscript",
    "Sum",
    "Tensor",
    "Weight",
    "postorder",
    "reads_of",
    "rewrite",
]
