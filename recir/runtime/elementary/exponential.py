"""exp(x) = 2^n * 2^(j/16) * exp(r), where x = (n + j/16) ln 2 + r and |r| <= ln 2 / 32."""

import math

from .lanes import Lanes, polynomial, shortcut
from .registers import look_up, register_lanes, scale_avx512

_POWERS = [2 ** (j / 16) for j in range(16)]
_EXPM1_OVER_R = (1.0, 0.5000162, 0.16666809)

# The high part has 12 bits, so its product with n + j/16 is exact.
_LN2_HIGH, _LN2_LOW = 0.693115234375, 3.1946183e-05

# Adding this rounds to sixteenths, and leaves 16 n + j in the low bits of the sum.
_ROUNDER = 1.5 * 2**19

# Past these the result is 0 or infinity.
_LOWEST, _HIGHEST = -104.0, 89.0


def exp(x: Lanes) -> Lanes:
    if register_lanes(x) == 16:
        return _exp_anywhere(x)
    # Counting in units of 32 makes the range test one bit: it is clear when |n + j/16| < 64.
    steps, k = _count_steps(x, unit=32)
    return shortcut(
        (k.bits() & 0x40000000).equals(0),
        lambda: _times_exp_remainder(_power(steps), x, k, unit=32),
        lambda: _exp_anywhere(x),
    )


def exp_moderate(x: Lanes) -> Lanes:
    """exp(x) for |x| < 44 or NaN, without the cost of a range test."""
    steps, k = _count_steps(x)
    return _times_exp_remainder(_power(steps), x, k)


def _exp_anywhere(x: Lanes) -> Lanes:
    x = x.at_least(_LOWEST).at_most(_HIGHEST)
    steps, k = _count_steps(x)
    mantissa = _times_exp_remainder(look_up(_POWERS, steps), x, k)
    if register_lanes(x) == 16:
        return scale_avx512(mantissa, k)
    # 2^n may be no float, but its halves are. The first product is exact, so this rounds once.
    n = (steps << 16) >> 20
    half = n >> 1
    return mantissa * ((half + 127) << 23).as_float() * ((n - half + 127) << 23).as_float()


def _count_steps(x: Lanes, unit: int = 1) -> tuple[Lanes, Lanes]:
    """Integers that end in the bits of 16 n + j, and k = (n + j/16) / unit."""
    shifted = x * (math.log2(math.e) / unit) + _ROUNDER / unit
    return shifted.bits(), shifted - _ROUNDER / unit


def _power(steps: Lanes) -> Lanes:
    """2^(n + j/16). The shift that adds n to the exponent brings j along, so the table lacks it."""
    table = [_without_index(power, j) for j, power in enumerate(_POWERS)]
    return (look_up(table, steps).bits() + (steps << 19)).as_float()


def _without_index(power: float, j: int) -> float:
    """The float whose bits are those of `power`, less j << 19."""
    fraction = round((power - 1) * 2**23) / 2**23 - j / 16
    return 1 + (fraction if fraction >= 0 else fraction / 2)


def _times_exp_remainder(power: Lanes, x: Lanes, k: Lanes, unit: int = 1) -> Lanes:
    r = x - k * (_LN2_HIGH * unit) - k * (_LN2_LOW * unit)
    return power + power * (r * polynomial(r, _EXPM1_OVER_R))
