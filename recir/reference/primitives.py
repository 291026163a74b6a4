"""Each primitive's value and slopes (IR_SPEC 6.10.3 and 6.10.5)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any  # an ndarray or a NumPy scalar


def _rounded_once(function: Callable[..., Array]) -> Callable[..., Array]:
    """Computes in float64, so that a float32 result is all but always the nearest one."""

    def apply(*args: Array) -> Array:
        exact = function(*(np.asarray(arg, np.float64) for arg in args))
        return np.asarray(exact, args[0].dtype)

    return apply


_exp = _rounded_once(np.exp)
_log = _rounded_once(np.log)
_sin = _rounded_once(np.sin)
_cos = _rounded_once(np.cos)
# np.power turns `x ^ 0.5` into a square root, which differs from C at -0 and -inf.
_pow = _rounded_once(np.float_power)


def _is_integer(x: Array) -> bool:
    return x.dtype.kind == "i"


VALUES: dict[str, Callable[..., Array]] = {
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a // b if _is_integer(a) else a / b,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "exp": _exp,
    "log": _log,
    "pow": _pow,
    "tanh": _rounded_once(np.tanh),
    "erf": _rounded_once(np.frompyfunc(math.erf, 1, 1)),
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "relu": lambda x: np.where(x > 0, x, 0),
    "max": lambda a, b: np.where(a >= b, a, b),
    "min": lambda a, b: np.where(a <= b, a, b),
    "where": lambda c, a, b: np.where(c > 0, a, b),
    "sin": _sin,
    "cos": _cos,
    "floor": np.floor,
    "log1p": _rounded_once(np.log1p),
    "detach": lambda x: x,
    "atleast": lambda a, b: (a >= b).astype(a.dtype),
    "int": lambda x: np.where(np.abs(x) < 2.0**63, x, 0).astype(np.int64),
    "less": lambda a, b: (a < b).astype(np.int64),
    "equal": lambda a, b: (a == b).astype(np.int64),
    "mod": np.mod,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
}

# From the result and the operands, the slope along each operand.
SLOPES: dict[str, Callable[..., tuple[Array, ...]]] = {
    "neg": lambda y, x: (-1,),
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "sqrt": lambda y, x: (0.5 / y,),
    "abs": lambda y, x: (np.sign(x),),
    "exp": lambda y, x: (y,),
    "log": lambda y, x: (1 / x,),
    "pow": lambda y, a, b: (
        np.where(b == 0, 0, b * _pow(a, b - 1)),
        np.where(y == 0, 0, y * _log(a)),
    ),
    "tanh": lambda y, x: (1 - y * y,),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * _exp(-x * x),),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "relu": lambda y, x: (x > 0,),
    "max": lambda y, a, b: (a >= b, ~(a >= b)),
    "min": lambda y, a, b: (a <= b, ~(a <= b)),
    "where": lambda y, c, a, b: (0, c > 0, ~(c > 0)),
    "sin": lambda y, x: (_cos(x),),
    "cos": lambda y, x: (-_sin(x),),
    "floor": lambda y, x: (0,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "detach": lambda y, x: (0,),
    "atleast": lambda y, a, b: (0, 0),
    "float": lambda y, x: (0,),
}
