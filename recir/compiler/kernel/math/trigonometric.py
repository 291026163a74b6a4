"""sin and cos in float64: x = (n + phase) pi + r, and the result is sin(r) or its negative."""

import math

from recir.compiler.kernel.values import F32, F64, I32

from .lanes import Lanes, look_up, polynomial, shortcut

# sin(r) / r, in r^2, for |r| <= pi / 2.
_SINE = (
    1.0,
    -0.16666666626145357,
    0.00833333110841593,
    -0.00019840868184731685,
    2.7525383098879475e-06,
    -2.3888885353380573e-08,
)

# The high part has 32 bits, so its product with n + phase is exact for |x| < _MODERATE.
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10
_MODERATE = 2.0**20

# Adding this rounds to an integer n, and leaves n in the low bits of the sum.
_ROUNDER = 1.5 * 2**52

_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5  # times 2^224

# A float whose exponent field is 128 + 8 j to 135 + 8 j is an integer times 2^(8 j - 22). Entry j
# of the four tables adds up to that power over pi, less whole turns, with 24 bits in each.
_TURNS = [
    [math.ldexp((_INVERSE_PI >> (246 - 8 * j - places)) % 2**24, -places) for j in range(16)]
    for places in (23, 47, 71, 95)
]


def sin(x: Lanes) -> Lanes:
    return (_wave(abs(x), 0.0).bits() ^ x.sign_bit()).as_float()


def cos(x: Lanes) -> Lanes:
    return _wave(abs(x), -0.5)


def _wave(size: Lanes, phase: float) -> Lanes:
    """sin(size - phase pi)."""
    moderate = size < _MODERATE
    shifted, r = _reduce_moderate(size, phase)

    def anywhere() -> Lanes:
        far_shifted, far_r = _reduce_large(size, phase)
        result = _finish(far_shifted.replace(moderate, shifted), far_r.replace(moderate, r))
        return result.replace(~(size < math.inf), math.nan)

    return shortcut(moderate, lambda: _finish(shifted, r), anywhere)


def _reduce_moderate(size: Lanes, phase: float) -> tuple[Lanes, Lanes]:
    x = size.convert(F64)
    shifted, turns = _nearest(x * (1 / math.pi), phase)
    return shifted, x - turns * _PI_HIGH - turns * _PI_LOW


def _reduce_large(size: Lanes, phase: float) -> tuple[Lanes, Lanes]:
    """Each product is exact, and so are the first two sums, where the cancelling happens."""
    group = size.bits() >> 26
    whole = ((size.bits() & 0x03FFFFFF) + (150 << 23)).as_float().convert(F64)
    first, second, third, fourth = (whole * look_up(row, group).convert(F64) for row in _TURNS)
    shifted, turns = _nearest(first + second, phase)
    return shifted, (first - turns + second + third + fourth) * math.pi


def _nearest(turns: Lanes, phase: float) -> tuple[Lanes, Lanes]:
    """A float whose bits end in n, and n + phase."""
    shifted = (turns - phase if phase else turns) + _ROUNDER
    n = shifted - _ROUNDER
    return shifted, n + phase if phase else n


def _finish(shifted: Lanes, r: Lanes) -> Lanes:
    sine = (r * polynomial(r * r, _SINE)).convert(F32)
    return (sine.bits() ^ (shifted.bits().convert(I32) << 31)).as_float()
