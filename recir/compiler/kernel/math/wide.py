"""64-bit integer arithmetic on limbs, as `compiler.simplify.integers` lays them out.

A function whose result is an integer takes first the number of the limb to give, as a constant.
"""

from collections.abc import Callable

from recir.compiler.kernel.math.lanes import Lanes
from recir.compiler.kernel.values import F32, F64, I32, I64
from recir.compiler.limbs import LIMB_BITS

_BASE = 2.0**LIMB_BITS
# Adding this leaves a whole number in the low bits. Unlike a conversion, it is defined for junk.
ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def _joined(*limbs: Lanes) -> Lanes:
    low, middle, high = (((x + ROUNDER).bits() - _ROUNDER_BITS).convert(I64) for x in limbs)
    return low + (middle << LIMB_BITS) + (high << 2 * LIMB_BITS)


def limb(number: Lanes, whole: Lanes) -> Lanes:
    low, middle = (part & 2**LIMB_BITS - 1 for part in (whole, whole >> LIMB_BITS))
    part = low.replace(number.equals(1.0), middle).replace(number > 1.0, whole >> 2 * LIMB_BITS)
    return part.convert(I32).convert(F32)


def _binary(operation: Callable[[Lanes, Lanes], Lanes]) -> Callable[..., Lanes]:
    def on_limbs(k: Lanes, a: Lanes, b: Lanes, c: Lanes, x: Lanes, y: Lanes, z: Lanes) -> Lanes:
        return limb(k, operation(_joined(a, b, c), _joined(x, y, z)))

    return on_limbs


def _quotient(a: Lanes, b: Lanes) -> Lanes:
    """a / b rounded down, or 0 if b is 0. The processor would trap on 0, and may on -1."""
    is_special = b.equals(0) | b.equals(-1)
    cut = a / b.replace(is_special, 1)
    rest = a - cut * b
    floor = cut.replace(~rest.equals(0) & ((rest ^ b) < 0), cut - 1)
    return floor.replace(is_special, a * b)


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    return (a - _quotient(a, b) * b).replace(b.equals(0), 0)


def _less(a: Lanes, b: Lanes, c: Lanes, x: Lanes, y: Lanes, z: Lanes) -> Lanes:
    return a.like(0.0).replace(_joined(a, b, c) < _joined(x, y, z), 1.0)


def _to_float(low: Lanes, middle: Lanes, high: Lanes) -> Lanes:
    """The nearest float32. It goes through float64, since few processors convert 64-bit lanes."""
    # Where the sum would be too long for a float64, it only matters whether the low limb is 0.
    low = low.replace((abs(high) >= 2.0**9) & (low > 0.0), 2.0**20)
    a, b, c = (each.convert(F64) for each in (low, middle, high))
    return ((c * _BASE + b) * _BASE + a).convert(F32)


def _from_float(k: Lanes, x: Lanes) -> Lanes:
    """Limb `k` of a float's whole part, by steps that are all exact."""
    size = x.like(0.0).replace(abs(x) < 2.0**63, abs(x)).math("floor")
    whole = size.replace(x < 0.0, -size)
    own = (
        whole.replace(k.equals(1.0), whole / _BASE).replace(k > 1.0, whole / _BASE**2).math("floor")
    )
    return (own - (own / _BASE).math("floor") * _BASE).replace(k > 1.0, own) + 0.0


# A processor divides one lane at a time, which takes too much code to repeat.
OUT_OF_LINE = ("wide_div", "wide_mod")
FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    "wide_add": _binary(Lanes.__add__),
    "wide_sub": _binary(Lanes.__sub__),
    "wide_mul": _binary(Lanes.__mul__),
    "wide_div": _binary(_quotient),
    "wide_mod": _binary(_remainder),
    "wide_bitand": _binary(Lanes.__and__),
    "wide_bitor": _binary(Lanes.__or__),
    "wide_bitxor": _binary(Lanes.__xor__),
    "wide_less": _less,
    "wide_float": _to_float,
    "wide_int": _from_float,
}
