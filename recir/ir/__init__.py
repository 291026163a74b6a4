"""What a checked node means: frozen expressions, tensors and assignments."""

from recir.ir.base import Expr, Index
from recir.ir.builder import Builder, Ref, Region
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
from recir.ir.node import DIALECT, HIDDEN, Assignment, Input, Node, Output, Scan, Tensor, Weight
from recir.ir.subscript import LOOKUP_LIMIT, Lookup, Quotient, Remainder, Subscript

__all__ = [
    "ARITY",
    "DIALECT",
    "EXTREMES",
    "HIDDEN",
    "LOOKUP_LIMIT",
    "ROUNDING_OPS",
    "Assignment",
    "Builder",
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
    "Ref",
    "Region",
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
