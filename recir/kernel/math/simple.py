"""The primitives that choose or round, and so have no error."""

from recir.kernel.values import F32, I32

from .lanes import Lanes

_WHOLE = 2.0**23  # from here on, every float is an integer


def relu(x: Lanes) -> Lanes:
    return x.like(0.0).replace(x > 0.0, x)


def where(test: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return b.replace(test > 0.0, a)


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return b.replace(a >= b, a)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return b.replace(a <= b, a)


def gate(test: Lanes, x: Lanes) -> Lanes:
    return x.replace(test.equals(0.0), 0.0)


def atleast(a: Lanes, b: Lanes) -> Lanes:
    return a.like(0.0).replace(a >= b, 1.0)


def floor(x: Lanes) -> Lanes:
    """By additions, since SSE2 has no instruction for it."""
    size = abs(x)
    nearest = ((size + _WHOLE - _WHOLE).bits() | x.sign_bit()).as_float()
    return x.replace(size < _WHOLE, nearest.replace(nearest > x, nearest - 1.0))


def floor_index(x: Lanes) -> Lanes:
    """The floor as an int32. NaN and what does not fit give -2^31, which is in no range."""
    fitting = x.like(-(2.0**31)).replace(abs(x) < 2.0**31, x)
    cut = fitting.convert(I32)
    return cut.replace(cut.convert(F32) > fitting, cut - 1)


def widen_half(half: Lanes) -> Lanes:
    """The float16 whose bits are the low 16 of an int32."""
    size = half & 0x7FFF
    bits = (size << 13) + (112 << 23)
    bits = bits.replace(size >= 0x7C00, bits + (112 << 23))
    bits = bits.replace(size < 0x0400, (size.convert(F32) * 2.0**-24).bits())
    return (bits | ((half & 0x8000) << 16)).as_float()
