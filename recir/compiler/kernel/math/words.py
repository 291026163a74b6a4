"""Arithmetic on words: 32-bit integers whose bits lie where a float's would."""

from collections.abc import Callable

from recir.compiler.kernel.math.lanes import Lanes
from recir.compiler.kernel.math.wide import ROUNDER, limb
from recir.compiler.kernel.values import F32, I32, I64


def _from_float(x: Lanes) -> Lanes:
    """A conversion is not defined for the junk that a spare lane may hold."""
    return x.like(0.0).replace(abs(x) < 2.0**31, x).convert(I32).as_float()


def _binary(operation: Callable[[Lanes, Lanes], Lanes]) -> Callable[[Lanes, Lanes], Lanes]:
    return lambda a, b: operation(a.bits(), b.bits()).as_float()


def _halves(low: Lanes, high: Lanes) -> Lanes:
    """The low 16 bits of two whole numbers, each below 2^22 in size."""
    return ((low + ROUNDER).bits() & 0xFFFF | (high + ROUNDER).bits() << 16).as_float()


def _bytes(a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> Lanes:
    return _halves(a + b * 256.0, c + d * 256.0)


def _dot(codes: Lanes, even: Lanes, odd: Lanes) -> Lanes:
    operands = (x.bits().value for x in (codes, even, odd))
    return codes.wrap(codes.builder.apply("dot", *operands)).as_float()


FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    "truncate": lambda x: x.convert(I32).convert(F32),  # of what is known to fit
    "word": _from_float,
    "word_float": lambda x: x.bits().convert(F32),
    "word_limb": lambda number, x: limb(number, x.bits().convert(I64)),
    "word_add": _binary(Lanes.__add__),
    "word_sub": _binary(Lanes.__sub__),
    "word_mul": _binary(Lanes.__mul__),
    "word_of_halves": _halves,
    "word_of_bytes": _bytes,
    "word_dot": _dot,
}
