"""exp, log, tanh, erf and pow as LLVM IR, with the same bits at every width and on every CPU.

They use IEEE and integer operations alone: no FMA, no libm, no approximate instruction.

Each polynomial is a minimax fit (Lawson's reweighted least squares on 600 Chebyshev nodes,
against mpmath at 40 digits), weighted by its effect on the function's result. Float32
coefficients were rounded one at a time from the lowest, and the rest refitted after each.
benchmarks/sweep_math.py measures the errors that result.
"""

from collections.abc import Callable

from llvmlite import ir

from .exponential import exp
from .lanes import Lanes
from .logarithm import log
from .power import power
from .sigmoidal import erf, tanh

__all__ = ["FUNCTIONS"]


def _emitter(function: Callable[..., Lanes]) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, features: frozenset[str], *args: ir.Value) -> ir.Value:
        return function(*(Lanes(builder, features, arg) for arg in args)).value

    return emit


# Each takes a builder, the target's CPU features and <n x float> values, n a power of two.
# It may add blocks, and leaves the builder at the end of the block that holds the result.
FUNCTIONS: dict[str, Callable[..., ir.Value]] = {
    "exp": _emitter(exp),
    "log": _emitter(log),
    "tanh": _emitter(tanh),
    "erf": _emitter(erf),
    "pow": _emitter(power),
}
