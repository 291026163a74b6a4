"""The words of the strict language and of the dialect, and what to write for those they lack."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from recir import ir

DIALECT, SECOND_DIALECT = ir.DIALECT, ir.SECOND_DIALECT
IN_THE_DIALECT = f'; the dialect has it, in a bare node with "dialect": "{DIALECT}"'
ROW_FUNCTIONS = ("rowsum", "rowmean", "rowmax")


class Vocabulary(NamedTuple):
    functions: dict[str, int]  # with their numbers of arguments
    constants: dict[str, int]  # with their bits
    states: tuple[str, ...] = ()  # that recir adds

    @property
    def reserved(self) -> set[str]:
        return {*self.functions, *self.constants, *self.states, *ROW_FUNCTIONS, "sum", "per_layer"}


STRICT = Vocabulary(
    {
        **dict.fromkeys(["exp", "log", "sqrt", "tanh", "erf", "abs", "sigmoid", "relu"], 1),
        **{"max": 2, "min": 2, "where": 3},
    },
    {"pi": 0x40490FDB},
)
EXTENDED = Vocabulary(
    {
        **STRICT.functions,
        **dict.fromkeys(["sin", "cos", "floor", "log1p", "detach", "size", "at"], 1),
        **dict.fromkeys(["atleast", *ir.EXTREMES], 2),
    },
    {**STRICT.constants, "inf": 0x7F800000},
)

WITH_INTEGERS = Vocabulary(
    {
        **EXTENDED.functions,
        **dict.fromkeys(["int", "float"], 1),
        **dict.fromkeys(["less", "equal", "mod", "bitand", "bitor", "bitxor"], 2),
    },
    EXTENDED.constants,
    (ir.FAULT,),
)
VOCABULARIES = {None: STRICT, DIALECT: EXTENDED, SECOND_DIALECT: WITH_INTEGERS}

# People copy these, so each is finite wherever the function is, and so is its gradient.
_SOFTPLUS = "where(x - 20, x, log(1 + exp(min(20, x))))"
SPELLINGS = {
    "pow": "a ^ b",
    "power": "a ^ b",
    "square": "x * x",
    "sqr": "x * x",
    "rsqrt": "1 / sqrt(x)",
    "reciprocal": "1 / x",
    "ln": "log(x)",
    "log2": "log(x) * 1.442695",
    "log10": "log(x) * 0.4342945",
    "exp2": "2 ^ x",
    "fabs": "abs(x)",
    "maximum": "max(a, b)",
    "minimum": "min(a, b)",
    "clamp": "min(max(x, low), high)",
    "clip": "min(max(x, low), high)",
    "sign": "where(x, 1, where(-x, -1, 0))",
    "silu": "x * sigmoid(x)",
    "swish": "x * sigmoid(x)",
    "softplus": _SOFTPLUS,
    "logsigmoid": "where(-20 - x, x, -log(1 + exp(min(20, -x))))",
    "mish": f"x * tanh({_SOFTPLUS})",
    "softsign": "x / (1 + abs(x))",
    "gelu": "0.5 * x * (1 + erf(x * 0.70710678))",
    "elu": "where(x, x, exp(min(x, 0)) - 1)",
    "selu": "1.050701 * where(x, x, 1.6732632 * (exp(min(x, 0)) - 1))",
    "relu6": "min(relu(x), 6)",
    "leakyrelu": "where(x, x, slope * x)",
    "prelu": "where(x, x, slope * x)",
    "hardtanh": "min(max(x, -1), 1)",
    "hardsigmoid": "min(relu(x + 3), 6) / 6",
    "hardswish": "x * (min(relu(x + 3), 6) / 6)",
    "logit": "log(x / (1 - x))",
}
DIALECT_SPELLINGS = {
    "tan": "sin(x) / cos(x)",
    "ceil": "-floor(-x)",
    "trunc": "where(x, floor(x), -floor(-x))",
    "argmin": "argmax(j, -e)",
    "amax": "maxof(j, e)",
    "amin": "minof(j, e)",
    "mean": "sum(j, e) / size(j)",
    "softmax": "exp(x[i] - m[]) / sum(j, exp(x[j] - m[])), after m[] = maxof(j, x[j])",
}
_ELSEWHERE = ("erfinv", "erfcx", "sinc", "celu", "rrelu", "glu", "cumsum", "logsumexp", "median")


def advice(name: str, dialect: str | None) -> str | None:
    """What to add about a missing function that is known elsewhere; None for a likely misspelling.

    The nearest name would mislead here: `sin` is no typo for `min`, nor `gelu` for `relu`.
    """
    known = VOCABULARIES[dialect].functions
    plain = name.lower().replace("_", "")
    if plain in known:
        return None
    if plain in SPELLINGS:
        return f"; write {SPELLINGS[plain]}"
    if plain in EXTENDED.functions:
        return IN_THE_DIALECT
    if plain in WITH_INTEGERS.functions:
        return IN_THE_DIALECT.replace(DIALECT, SECOND_DIALECT)
    if plain in DIALECT_SPELLINGS:
        where = "" if dialect else f'in a bare node with "dialect": "{DIALECT}", '
        return f"; {where}write {DIALECT_SPELLINGS[plain]}"
    if plain in _ELSEWHERE or plain in vars(math) or isinstance(vars(np).get(plain), np.ufunc):
        return f"; there are {', '.join(known)}"
    return None
