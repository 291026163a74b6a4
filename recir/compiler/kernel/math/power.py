"""C's powf, as 2^(y log2 |x|) in float64, whose spare bits absorb the error that y magnifies."""

import math

from recir.compiler.kernel.values import F32, F64, I32

from .lanes import Lanes, polynomial, shortcut

# 2 atanh(s) / (s ln 2), in s^2, for |s| <= 3 - 2 sqrt 2.
_LOG2 = (
    2.885390081790143,
    0.9617966732832397,
    0.5770835945787423,
    0.4116722131171611,
    0.34073842496841944,
)

# 2^r, for |r| <= 1/2.
_EXP2 = (
    1.0,
    0.6931471807045323,
    0.2402265106656192,
    0.05550410365990803,
    0.009618038131965977,
    0.001333393505606315,
    0.0001546675634267279,
    1.5196156440522496e-05,
)

_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD

# Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
_ROUNDER = 1.5 * 2**52 + 1023


def power(x: Lanes, y: Lanes) -> Lanes:
    square, squaring = x * x, y.equals(2.0)
    return shortcut(squaring, lambda: square, lambda: _power(x, y).replace(squaring, square))


def _power(x: Lanes, y: Lanes) -> Lanes:
    base, exponent = abs(x), abs(y)
    logarithm = _log2(base.convert(F64))
    result = _exp2(y.convert(F64) * logarithm).convert(F32)

    whole = _is_whole(exponent)
    odd = whole & ~_is_whole(exponent * 0.5)
    result = result.replace(odd, (result.bits() | x.sign_bit()).as_float())
    result = result.replace((x < 0.0) & (x > -math.inf) & ~whole, math.nan)
    one = y.equals(0.0) | x.equals(1.0) | (base.equals(1.0) & exponent.equals(math.inf))
    return result.replace(one, 1.0)


def _is_whole(size: Lanes) -> Lanes:
    return (size >= 2.0**23) | (size + 2.0**23 - 2.0**23).equals(size)


def _log2(x: Lanes) -> Lanes:
    """log2 of a widened float32 without a sign, which is therefore never a subnormal."""
    offset = x.bits() - _SQRT_HALF_BITS
    n = ((offset >> 32).convert(I32) >> 20).convert(F64)
    mantissa = ((offset & (2**52 - 1)) + _SQRT_HALF_BITS).as_float()
    s = (mantissa - 1.0) / (mantissa + 1.0)
    result = n + s * polynomial(s * s, _LOG2)
    return result.replace(~(x < math.inf), x).replace(x.equals(0.0), -math.inf)


def _exp2(x: Lanes) -> Lanes:
    """Exact enough for float32, which is 0 or infinity well inside the clamp."""
    x = x.at_least(-200.0).at_most(200.0)
    shifted = x + _ROUNDER
    return polynomial(x - (shifted - _ROUNDER), _EXP2) * (shifted.bits() << 52).as_float()
