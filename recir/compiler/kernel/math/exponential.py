"""exp(x) = 2^n * 2^(j/16) * exp(r), where x = (n + j/16) ln 2 + r and |r| <= ln 2 / 32."""

import math
import struct

from .lanes import Lanes, look_up, per_register, polynomial, shortcut

_POWERS = [2 ** (j / 16) for j in range(16)]

# The shift that adds n to a power's exponent field also adds j << 19, so this table lacks it.
_POWERS_LESS_INDEX = [
    struct.unpack("f", struct.pack("i", bits - (j << 19)))[0]
    for j, bits in enumerate(struct.unpack("16i", struct.pack("16f", *_POWERS)))
]

# The fit gives 0.5000162. The worst table entries round down, and a search over the second
# coefficient found that leaning upwards brings the total error from 1.0005 ulp to below 1.
_EXPM1_OVER_R = (1.0, 0.500025, 0.16666809)

# The high part has 12 bits, so its product with n + j/16 is exact.
_LN2_HIGH, _LN2_LOW = 0.693115234375, 3.1946183e-05

# n + j/16 is kept in this unit, which costs nothing and makes the range test one bit.
_UNIT = 32

# Adding this rounds n + j/16, and leaves 16 n + j in the low bits of the sum.
_ROUNDER = 1.5 * 2**19 / _UNIT

# Past these the result is 0 or infinity.
_LOWEST, _HIGHEST = -104.0, 89.0


def exp(x: Lanes) -> Lanes:
    steps, k = _count_steps(x)
    # Bit 30 of a float is clear below 2, so one test of all lanes' OR finds |x| < 44.3.
    return shortcut(
        (k.bits() & 0x40000000).equals(0),
        lambda: per_register(_finish_moderate, x, steps, k),  # spills less than all at once
        lambda: _exp_anywhere(x),
    )


def exp_moderate(x: Lanes) -> Lanes:
    """exp(x) for |x| < 44 or NaN, without the cost of a range test."""
    return _finish_moderate(x, *_count_steps(x))


def _count_steps(x: Lanes) -> tuple[Lanes, Lanes]:
    """Integers that end in the bits of 16 n + j, and k = (n + j/16) / _UNIT."""
    shifted = x * (math.log2(math.e) / _UNIT) + _ROUNDER
    return shifted.bits(), shifted - _ROUNDER


def _times_exp_remainder(power: Lanes, x: Lanes, k: Lanes) -> Lanes:
    r = x - k * (_LN2_HIGH * _UNIT) - k * (_LN2_LOW * _UNIT)
    return power + power * r * polynomial(r, _EXPM1_OVER_R)


def _finish_moderate(x: Lanes, steps: Lanes, k: Lanes) -> Lanes:
    """Scales by 2^n first, which changes no bit while all terms stay far from underflow."""
    power = (look_up(_POWERS_LESS_INDEX, steps).bits() + (steps << 19)).as_float()
    return _times_exp_remainder(power, x, k)


def _exp_anywhere(x: Lanes) -> Lanes:
    x = x.at_least(_LOWEST).at_most(_HIGHEST)
    steps, k = _count_steps(x)
    mantissa = _times_exp_remainder(look_up(_POWERS, steps), x, k)
    # 2^n may be no float, but its halves are. The first product is exact, so this rounds once.
    n = (steps << 16) >> 20
    half = n >> 1
    return mantissa * ((half + 127) << 23).as_float() * ((n - half + 127) << 23).as_float()
