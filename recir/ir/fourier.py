"""Fast Fourier transforms of any length, written as lets.

A transform of `rows * columns` numbers first transforms each column, and then each row, in stages
of small radices. So every stage has an index that it does not mix, for the vectors to run along.
The factors follow from the length alone, which fixes the bits. The twiddle factors are formulas of
indices, and the compiler computes those once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from recir.errors import LimitError, UsageError
from recir.ir.base import Expr, Index
from recir.ir.builder import Builder
from recir.ir.expr import IndexValue, Sum
from recir.ir.functions import floor, literal, stacked, unravel, where
from recir.ir.node import Node
from recir.ir.subscript import Subscript

LONGEST = 2**20  # up to here, the numbers of turns are exact in float32

_LARGEST_BUTTERFLY = 5  # a larger prime takes a sum
_LARGEST_RADIX = 128  # a larger prime takes Bluestein's algorithm
_LANES = 8  # that the choice of rows and columns assumes, on every processor


@dataclass(frozen=True)
class Complex:
    re: Expr
    im: Expr

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Complex | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.re * other, self.im * other)
        a, b = self, other
        return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)

    @property
    def swapped(self) -> Complex:
        """A transform between two swaps of the parts is the inverse, but for its scale."""
        return Complex(self.im, self.re)

    def minus_and_plus_i(self, other: Complex) -> tuple[Complex, Complex]:
        """`self - i * other` and `self + i * other`."""
        a, b = self, other
        return Complex(a.re + b.im, a.im - b.re), Complex(a.re - b.im, a.im + b.re)

    def part(self, index: Index) -> Expr:
        return stacked(index, [self.re, self.im])


Signal = Callable[..., Complex]  # reads the element at a subscript, or +0 out of range


def transform(kind: str, size: int, shape: Sequence[int]) -> Node:
    """The node of NumPy's `fft`, `ifft`, `rfft` or `irfft`, whose input `x` has that shape.

    Its axes are the terms and, if there is a second, their real and imaginary parts. What it lacks
    is taken as zeros.
    """
    check_length(size)
    builder = Builder()
    x = builder.input("x", [builder.index(*pair) for pair in zip("tp", shape, strict=False)], "x")
    fourier, c = Fourier(builder), builder.index("c", 2)
    n = builder.index("n", size // 2 + 1 if kind == "rfft" else size)

    def term(at: Subscript) -> Complex:
        return Complex(x(at, 0), x(at, 1)) if len(shape) > 1 else Complex(x(at), literal(0))

    if kind == "irfft":
        builder.output("y", [n], fourier.irfft(term, size)(Subscript(n)))
    else:
        method = {"fft": fourier.fft, "ifft": fourier.ifft, "rfft": fourier.rfft}[kind]
        builder.output("y", [n, c], method(term, size)(Subscript(n)).part(c))
    return builder.node()


class Fourier:
    """Adds transforms to a node. Each returns a reader of its result."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def fft(self, x: Signal, size: int) -> Signal:
        if max(_radices(size), default=1) > _LARGEST_RADIX:
            return self._by_convolution(x, size)
        rows = _rows(size)
        k, q = self._index("k", rows), self._index("q", size // rows)
        columns = self._stages(lambda p, own: x(p.times(q.size).plus(own)), rows, q, 1)
        turned = self._let("turned", [k, q], columns(Subscript(k), Subscript(q)))
        found = self._stages(lambda p, own: turned(own, p), q.size, k, rows)
        return lambda at: found(*unravel(at, (q.size, rows)))

    def ifft(self, x: Signal, size: int) -> Signal:
        found = self.fft(lambda at: x(at).swapped, size)
        return lambda at: found(at).swapped * (1 / size)

    def rfft(self, x: Signal, size: int) -> Signal:
        """The first `size // 2 + 1` bins. Pairs of samples go through a transform half as long."""
        half, odd = divmod(size, 2)
        f = self._index("f", half + 1)
        at = Subscript(f)
        if odd:
            z = self.fft(lambda n: Complex(x(n).re, literal(0)), size)(at)
            return self._let("bin", [f], Complex(z.re, where(IndexValue(f), z.im, 0)))
        m = self._index("m", half)
        even = Subscript(m).times(2)
        pairs = self.fft(self._let("pair", [m], Complex(x(even).re, x(even.plus(1)).re)), half)
        around = _where(half - IndexValue(f), pairs(at), pairs(Subscript(None)))
        wrapped = self._let("wrapped", [f], around)
        own, mirror = wrapped(f), wrapped(at.times(-1).plus(half))
        evens = Complex(own.re + mirror.re, own.im - mirror.im)
        odds = Complex(own.im + mirror.im, mirror.re - own.re)
        return self._let("bin", [f], (evens + odds * self.roots([f], IndexValue(f), size)(f)) * 0.5)

    def irfft(self, x: Signal, size: int) -> Callable[[Subscript], Expr]:
        """The inverse real FFT. It ignores imaginary parts that a real signal cannot have."""
        half, odd = divmod(size, 2)
        f, m = self._index("f", half + 1), self._index("m", size if odd else half)
        given, is_complex = x(Subscript(f)), IndexValue(f) * (size - 2 * IndexValue(f))
        x = self._let("scaled", [f], Complex(given.re, where(is_complex, given.im, 0)) * (1 / size))
        own, mirror = x(m), x(Subscript(m).times(-1).plus(m.size))
        if odd:
            bins = _where(IndexValue(m) - half, Complex(mirror.re, -mirror.im), own)
            found = self.fft(self._let("bin", [m], bins.swapped), size)
            return lambda at: found(at).im
        # These hold their parts swapped.
        evens = Complex(own.im - mirror.im, own.re + mirror.re)
        odds = Complex(own.im + mirror.im, own.re - mirror.re)
        bins, _ = evens.minus_and_plus_i(odds * self.roots([m], IndexValue(m), size)(m))
        pairs = self.fft(self._let("bin", [m], bins), half)(Subscript(m))
        c = self._index("c", 2)
        samples = self._real("pair", [m, c], pairs.swapped.part(c))
        return lambda at: samples(*unravel(at, (half, 2)))

    def roots(self, indices: Sequence[Index], turns: Expr, order: int) -> Signal:
        """A table of `exp(-2 pi i * turns / order)`, for whole numbers from `-order` to `order`.

        Quarter turns are exact. Series take the rest, so that no back end rounds differently.
        """
        quarters = self._real("quarters", indices, floor(4 * turns / order + 0.5))(*indices)
        rest = (4 * turns - quarters * order) * (math.pi / 2 / order)
        angle = self._real("angle", indices, rest)(*indices)
        cosine = sine = literal(1)
        for k in range(10, 0, -2):
            cosine = 1 - angle * angle / (k * (k - 1)) * cosine
            sine = 1 - angle * angle / (k * (k + 1)) * sine
        near = self._let("near", indices, Complex(cosine, 0 - angle * sine))(*indices)
        near = _where(quarters - 2 * floor(quarters / 2), Complex(near.im, 0 - near.re), near)
        is_far = quarters - 4 * floor(quarters / 4) - 1.5
        far = Complex(0 - near.re, 0 - near.im)
        return self._let("root", indices, _where(is_far, far, near))

    def _stages(self, x: Signal, size: int, lane: Index, before: int) -> Signal:
        """Stockham's transform along the first subscript of `x`, whose second is `lane`.

        If `before` is not 1, `lane` is the bin of earlier stages of that length, and these go on.
        """
        done, rest = 1, size
        stage: Signal = lambda m, _, own: x(m, own)  # noqa: E731
        for radix in _radices(size):
            rest //= radix
            indices = self._index("b", rest), self._index("j", radix), self._index("a", done), lane
            stage = self._stage(stage, indices, before)
            done *= radix
        return lambda at, own: stage(Subscript(None), at, own)

    def _stage(self, x: Signal, indices: tuple[Index, Index, Index, Index], before: int) -> Signal:
        """A stage has an element for each position that is left, bin so far and lane."""
        m, j, k, lane = indices
        radix, i, length = j.size, self._index("i", j.size), k.size * before
        bins = [k, lane] if before > 1 else [k]
        number = IndexValue(k) * before + IndexValue(lane) if before > 1 else IndexValue(k)
        if length > 1:
            twiddles = self.roots([i, *bins], IndexValue(i) * number, length * radix)

        def term(n: Subscript) -> Complex:
            found = x(n.times(m.size).plus(Subscript(m)), Subscript(k), Subscript(lane))
            return found * twiddles(n, *bins) if length > 1 and n != Subscript(None) else found

        if radix > _LARGEST_BUTTERFLY:
            terms = self._let("term", [m, i, k, lane], term(Subscript(i)))(m, i, k, lane)
            terms *= self.roots([i, j], _modulo(IndexValue(i) * IndexValue(j), radix), radix)(i, j)
            body = Complex(Sum(i, terms.re), Sum(i, terms.im))
        else:
            found = _butterfly([term(Subscript(None, n)) for n in range(radix)])
            body = Complex(stacked(j, [z.re for z in found]), stacked(j, [z.im for z in found]))
        made = self._let("stage", indices, body)
        return lambda left, at, own: made(left, *unravel(at, (radix, k.size)), own)

    def _by_convolution(self, x: Signal, size: int) -> Signal:
        """Bluestein's algorithm, which convolves with a chirp by longer transforms."""
        length = 1 << (2 * size - 2).bit_length()
        n, t = self._index("n", size), self._index("t", length)
        chirp = self.roots([n], self._squares(n, 2 * size), 2 * size)
        both = _where(
            IndexValue(t) - size + 1, chirp(Subscript(t).times(-1).plus(length)), chirp(t)
        )
        kernel = self._let("kernel", [t], Complex(both.re, -both.im) * (1 / length))
        chirped = self._let("chirped", [n], x(Subscript(n)) * chirp(n))
        spectra = [self.fft(each, length)(Subscript(t)) for each in (chirped, kernel)]
        product = self._let("product", [t], (spectra[0] * spectra[1]).swapped)
        found = self.fft(product, length)(Subscript(n)).swapped
        return self._let("bin", [n], found * chirp(n))

    def _squares(self, n: Index, modulus: int) -> Expr:
        """Horner's rule on the digits of one factor keeps every number below 2^24."""
        base, found = 2**22 >> modulus.bit_length() or 2, literal(0)
        for place in reversed(range(math.ceil(math.log(n.size + 1, base)))):
            digit = _modulo(floor(IndexValue(n) / base**place), base)
            body = _modulo(found * base + IndexValue(n) * digit, modulus)
            found = self._real("square", [n], body)(n)
        return found

    def _index(self, letter: str, size: int) -> Index:
        return self._builder.index(f"{letter}f", size)

    def _real(self, name: str, indices: Sequence[Index], body: Expr) -> Callable[..., Expr]:
        return self._builder.let(self._builder.name(name), indices, body).__call__

    def _let(self, name: str, indices: Sequence[Index], body: Complex) -> Signal:
        re = self._real(f"{name}_re", indices, body.re)
        im = self._real(f"{name}_im", indices, body.im)
        return lambda *at: Complex(re(*at), im(*at))


def check_length(size: int) -> None:
    if size < 1:
        raise UsageError(f"a Fourier transform needs at least one point, not {size}")
    if size > LONGEST:
        raise LimitError(f"a Fourier transform has {size:,} points; recir's limit is {LONGEST:,}")


def _radices(size: int) -> list[int]:
    """Fours, and then primes in ascending order."""
    found = []
    for radix in (4, *range(2, math.isqrt(size) + 1)):
        while size % radix == 0:
            found.append(radix)
            size //= radix
    return found + [size] * (size > 1)


def _rows(size: int) -> int:
    """The divisor that leaves the fewest lanes idle, and of those the nearest to a square."""

    def cost(rows: int) -> tuple[int, int, int]:
        sides = (rows, size // rows), (size // rows, rows)
        vectors = sum((1 + len(_radices(length))) * length * -(-n // _LANES) for length, n in sides)
        return vectors, max(sides[0]), -(rows & -rows)

    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return min((*small, *(size // n for n in small)), key=cost)


def _butterfly(x: list[Complex]) -> list[Complex]:
    """The transform of two or four numbers, or of an odd count."""
    radix = len(x)
    if radix == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if radix == 4:
        first, third = (x[0] - x[2]).minus_and_plus_i(x[1] - x[3])
        return [(x[0] + x[2]) + (x[1] + x[3]), first, (x[0] + x[2]) - (x[1] + x[3]), third]
    half = range(1, radix // 2 + 1)
    found = [reduce(add, (x[n] + x[-n] for n in half), x[0])] * radix
    for k in half:
        angles = {n: 2 * math.pi * n * k / radix for n in half}
        even = reduce(add, ((x[n] + x[-n]) * math.cos(a) for n, a in angles.items()), x[0])
        odd = reduce(add, ((x[n] - x[-n]) * math.sin(a) for n, a in angles.items()))
        found[k], found[-k] = even.minus_and_plus_i(odd)
    return found


def _where(test: Expr, a: Complex, b: Complex) -> Complex:
    return Complex(where(test, a.re, b.re), where(test, a.im, b.im))


def _modulo(x: Expr, modulus: int) -> Expr:
    """Congruent to `x` and smaller than the modulus, but negative where the quotient rounds up."""
    return x - modulus * floor(x / modulus)
