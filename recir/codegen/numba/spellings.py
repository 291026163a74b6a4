"""The names that `printer` writes and `primitives` defines. Printing needs no numba."""

from recir.compiler.kernel.values import BF16, F16, F32, F64, I8, I32, I64

HEADER = "from recir.codegen.numba.primitives import *\n"

POINTERS = {
    F32: "Floats",
    F64: "Doubles",
    I32: "Int32s",
    I64: "Int64s",
    F16: "Halves",
    BF16: "BrainFloats",
    I8: "Int8s",
}
# Ops, math functions and terms whose own names Python has taken.
_RENAMED = {
    "abs": "absolute",
    "all": "all_lanes",
    "and": "bit_and",
    "not": "bit_not",
    "or": "bit_or",
    "xor": "bit_xor",
    "max": "maximum",
    "min": "minimum",
    "pow": "power",
    "clock": "ticks",
}
TERMS = {"min": "least", "max": "greatest", "select": "choose"}

# A call ends with a literal that gives, for these ops:
LANES = frozenset(["load", "load_part", "copy"])  # the lanes of the result
COUNT = frozenset(["store", "store_part", "prefetch"])  # the detail
ELEMENT = frozenset(["convert", "bitcast"])  # the element of the result
NUMBERS = frozenset(["series", "shuffle", "lookup"])  # the detail, as a string


def spelling(name: str) -> str:
    return _RENAMED.get(name, name)
