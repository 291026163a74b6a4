"""Decimal text to float32 bits and to offsets, in integer arithmetic and bounded time."""

from __future__ import annotations

from fractions import Fraction
from functools import lru_cache

INFINITY_BITS = 0x7F800000
MAX_OFFSET = 1 << 30  # out of range for every tensor, and safe in 32-bit arithmetic

# The midpoint of two float32 values has at most 113 significant digits.
_KEPT_DIGITS = 120


def clamped(digits: str, most: int = MAX_OFFSET) -> int:
    """The value of a run of digits, or `most`, which is below 10^20, if that is less."""
    return min(int(digits.lstrip("0")[:21] or "0"), most)


@lru_cache(maxsize=256)
def float32_bits(text: str) -> int:
    """The float32 nearest to a decimal, ties to even; INFINITY_BITS if it overflows."""
    mantissa, _, exponent = text.lower().partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits = (whole + fraction).lstrip("0")
    power = clamped(exponent.lstrip("+-")) * (-1 if exponent.startswith("-") else 1)
    magnitude = len(digits) - len(fraction) + power  # the value is 0.digits * 10^magnitude
    if not digits or magnitude < -46:
        return 0
    if magnitude > 39:
        return INFINITY_BITS
    # Later digits matter only in that they break a tie.
    digits = digits[:_KEPT_DIGITS] + ("1" if digits[_KEPT_DIGITS:].strip("0") else "")
    return _nearest(int(digits) * Fraction(10) ** (magnitude - len(digits)))


def _nearest(value: Fraction) -> int:
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    if value < Fraction(2) ** exponent:
        exponent -= 1
    exponent = max(exponent, -126)
    significand = round(value / Fraction(2) ** (exponent - 23))
    # The leading bit of the significand, and any carry out of it, adds to the exponent field.
    return min(((exponent + 126) << 23) + significand, INFINITY_BITS)
