"""The math functions in the kernel IR, with the same bits at every width and on every CPU.

They use IEEE and integer operations alone: no FMA, no libm, no approximate instruction.

Each polynomial is a minimax fit (Lawson's reweighted least squares on 600 Chebyshev nodes,
against mpmath at 40 digits), weighted by its effect on the function's result. Float32
coefficients were rounded one at a time from the lowest, and the rest refitted after each.
benchmarks/sweep_math.py measures the errors that result.
"""

from collections.abc import Callable
from functools import cache

from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import Function
from recir.compiler.kernel.values import F32, I32, Type, Value

from . import simple, wide, words
from .exponential import exp
from .lanes import Lanes
from .logarithm import log, log1p
from .power import power
from .sigmoidal import erf, sigmoid, tanh
from .trigonometric import cos, sin
from .wide import OUT_OF_LINE

__all__ = ["FUNCTIONS", "LONG", "OUT_OF_LINE", "define", "parameter_types"]

# Those that are worth a function of their own in the machine code.
LONG: dict[str, Callable[..., Lanes]] = {
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "erf": erf,
    "pow": power,
    "sin": sin,
    "cos": cos,
    "log1p": log1p,
}
FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    **LONG,
    "sigmoid": sigmoid,
    "relu": simple.relu,
    "where": simple.where,
    "max": simple.maximum,
    "min": simple.minimum,
    "gate": simple.gate,
    "atleast": simple.atleast,
    "floor": simple.floor,
    "floor_index": simple.floor_index,
    "widen_half": simple.widen_half,
    "field": simple.field,
    "signed_field": simple.signed_field,
    "second": simple.second,
    "distance": simple.distance,
    **wide.FUNCTIONS,
    **words.FUNCTIONS,
}


def parameter_types(name: str, lanes: int) -> list[Type]:
    kind = Type(I32 if name == "widen_half" else F32, lanes)
    return [kind] * FUNCTIONS[name].__code__.co_argcount


@cache
def define(name: str, lanes: int, width: int) -> Function:
    """The function for vectors of `lanes`. It has no shuffle if they fit a register of `width`."""
    builder = KernelBuilder()
    parameters = tuple(Value(kind, "x") for kind in parameter_types(name, lanes))
    result = FUNCTIONS[name](*(Lanes(builder, width, x) for x in parameters))
    return Function(name, parameters, builder.finished(), result.value)
