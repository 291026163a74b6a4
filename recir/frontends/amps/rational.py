"""tanh as a quotient of polynomials, within 3.3e-7.

A small recurrent layer waits for two of them in every sample. This one is ready in half the time
of the primitive, whose last bit no amp needs. Its terms are grouped to be computed side by side.
"""

from __future__ import annotations

from recir.ir import Expr
from recir.ir.functions import where

# A minimax fit of the relative error up to the bound, in powers of x^2 from the first.
_BOUND = 8
_ABOVE = (1.3446794e-01, 3.5743127e-03, 2.1939115e-05, 1.5292446e-08)
_BELOW = (4.6780124e-01, 2.6174802e-02, 3.4157175e-04, 8.5476887e-07)


def tanh(x: Expr) -> Expr:
    square = x * x
    fourth = square * square
    (p1, p2, p3, p4), (q1, q2, q3, q4) = _ABOVE, _BELOW
    above = x * (1 + p1 * square) + x * fourth * (p2 + p3 * square + p4 * fourth)
    below = 1 + q1 * square + fourth * (q2 + q3 * square + q4 * fourth)
    return where(abs(x) - _BOUND, where(x, 1, -1), above / below)
