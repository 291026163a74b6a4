"""The primitives that choose or round, and so have no error."""

from recir.compiler.kernel.values import F32, I32

from .lanes import Lanes

_WHOLE = 2.0**23  # from here on, every float is an integer


def _holds(relation: str, a: Lanes, b: Lanes) -> Lanes:
    return a.wrap(a.builder.compare(relation, a.value, b.value))


def _is_positive(x: Lanes) -> Lanes:
    return _holds("lt", x.like(0.0), x)


def relu(x: Lanes) -> Lanes:
    return x.like(0.0).replace(_is_positive(x), x)


def where(test: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return b.replace(_is_positive(test), a)


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return b.replace(_holds("le", b, a), a)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return b.replace(_holds("le", a, b), a)


def gate(test: Lanes, x: Lanes) -> Lanes:
    return x.replace(_holds("eq", test, test.like(0.0)), 0.0)


def atleast(a: Lanes, b: Lanes) -> Lanes:
    return a.like(0.0).replace(_holds("le", b, a), 1.0)


def second(old: Lanes, new: Lanes) -> Lanes:
    """What a scatter does that replaces an element."""
    return new


def distance(a: Lanes, b: Lanes) -> Lanes:
    """abs(a - b) for two whole numbers, so that a pass may take it for a test of equality."""
    return abs(a - b)


def floor(x: Lanes) -> Lanes:
    """Rounds down by additions, since SSE2 has no instruction for it."""
    size = abs(x)
    nearest = ((size + _WHOLE - _WHOLE).bits() | x.sign_bit()).as_float()
    return x.replace(size < _WHOLE, nearest.replace(nearest > x, nearest - 1.0))


def floor_index(x: Lanes) -> Lanes:
    """The floor as an int32. NaN and what does not fit give -2^31, which is in no range."""
    fitting = x.like(-(2.0**31)).replace(abs(x) < 2.0**31, x)
    cut = fitting.convert(I32)
    return cut.replace(cut.convert(F32) > fitting, cut - 1)


def signed_field(word: Lanes, factor: Lanes, bits: Lanes) -> Lanes:
    """The highest `bits` of the product of two raw int32, as a signed number."""
    return _top_bits(word, factor, bits).convert(F32)


def field(word: Lanes, factor: Lanes, bits: Lanes) -> Lanes:
    """The highest `bits` of the product of two raw int32, as an unsigned number."""
    mask = (word.bits().like(1) << bits.convert(I32)) - 1
    return (_top_bits(word, factor, bits) & mask).convert(F32)


def _top_bits(word: Lanes, factor: Lanes, bits: Lanes) -> Lanes:
    """A second shift in place of the product would compete for the same ports."""
    return word.bits() * factor.bits() >> 32 - bits.convert(I32)


def widen_half(half: Lanes) -> Lanes:
    """The float16 whose bits are the low 16 of an int32."""
    size = half & 0x7FFF
    bits = (size << 13) + (112 << 23)
    bits = bits.replace(size >= 0x7C00, bits + (112 << 23))
    bits = bits.replace(size < 0x0400, (size.convert(F32) * 2.0**-24).bits())
    return (bits | ((half & 0x8000) << 16)).as_float()
