"""log(x) = n ln 2 + 2 atanh(f / (2 + f)), where x = 2^n (1 + f) and 1 + f is near 1."""

import math

from recir.compiler.kernel.values import F32

from .lanes import Lanes, polynomial, shortcut

# (2 atanh(s) - 2 s) / s^3, in s^2.
_ATANH_TAIL = (0.66666776, 0.39977583, 0.29870796)

# The high part has 15 bits, so its product with n is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068e-06

_SQRT_HALF_BITS = 0x3F3504F3
_SMALLEST_NORMAL_BITS = 0x00800000


def log(x: Lanes) -> Lanes:
    # The sum wraps round to a negative number for infinity and NaN.
    positive_normal = x.bits() + _SMALLEST_NORMAL_BITS >= 2 * _SMALLEST_NORMAL_BITS
    return shortcut(positive_normal, lambda: _log_normal(x), lambda: _log_anywhere(x))


def log1p(x: Lanes) -> Lanes:
    """The logarithm of the rounded sum, plus what the rounding lost times the slope there."""
    total = x + 1.0
    rough = log(total)
    corrected = rough + (x - (total - 1.0)) / total
    return rough.replace(abs(rough) < math.inf, corrected).replace(x.equals(0.0), x)


def _log_anywhere(x: Lanes) -> Lanes:
    subnormal = x.bits() < _SMALLEST_NORMAL_BITS
    # Lowers the exponent again after normalising, below what a float could hold.
    extended = ((x * 2.0**23).bits() - (23 << 23)).as_float()
    result = _log_normal(x.replace(subnormal, extended))
    result = result.replace(~(x < math.inf), x)
    return result.replace(x < 0.0, math.nan).replace(x.equals(0.0), -math.inf)


def _log_normal(x: Lanes) -> Lanes:
    offset = x.bits() - _SQRT_HALF_BITS
    n = (offset >> 23).convert(F32)
    f = ((offset & 0x007FFFFF) + _SQRT_HALF_BITS).as_float() - 1.0
    s = f / (f + 2.0)
    z = s * s
    # 2 s = f - h + s h, which leaves the division's error in a small term only.
    h = f * 0.5 * f
    small = s * (h + z * polynomial(z, _ATANH_TAIL)) + n * _LN2_LOW
    return small - h + f + n * _LN2_HIGH
