"""The blocks between samples and spectra. Their tables are formulas, so they need no weights."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from recir import ir
from recir.cells._cell import Cell, Count, cell
from recir.cells._draws import normal, uniform
from recir.errors import LimitError, UsageError
from recir.formats import sample_rates
from recir.formats.frames import KEY as FRAMES_KEY
from recir.ir import Expr, IndexValue, Subscript, Sum
from recir.ir.fourier import LONGEST, Fourier, check_length, transform
from recir.ir.functions import (
    floor,
    literal,
    log,
    maximum,
    minimum,
    sqrt,
    stacked,
    unravel,
    where,
)
from recir.ir.node import stated_latency

_MOST_BANDS = 512
_MOST_PHASES = 2048  # the table of such a filter is still computed once
_SMALLEST_POWER = 1e-10  # librosa's floor under a logarithm
_ZERO_CROSSINGS, _KAISER_BETA = 10, 5  # of SciPy's filter, on each side


def _finished(builder: ir.Builder, **prose: Any) -> Cell:
    return Cell.built(builder.node(), normal(), uniform(0, 1), **prose)


def _windowed(builder: ir.Builder, window: str, n: ir.Index, sample: Expr) -> Expr:
    """The named windows are periodic, as those of `torch.hann_window` and librosa are."""
    if window == "none":
        return sample
    if window == "given":
        return sample * builder.weight("window", [n], "window")(n)
    check_length(n.size)
    sine = 0 - Fourier(builder).roots([n], IndexValue(n), 2 * n.size)(n).im
    shapes = {"sqrt_hann": sine, "hann": sine * sine, "hamming": 0.08 + 0.92 * (sine * sine)}
    return sample * builder.let("window", [n], shapes[window])(n)


def _delay_line(builder: ir.Builder, x: ir.Ref, new: int, old: int) -> ir.Ref:
    """The token's `new` samples, after the `old` ones before them."""
    if not old:
        return x
    n, o, past = builder.index("l", old + new), builder.index("o", old), builder.state("past")
    joined = where(IndexValue(n) - (old - 0.5), x(Subscript(n, -old)), past(n))
    line = builder.let("line", [n], joined)
    builder.update("past", [o], line(Subscript(o, new)))
    return line


@cell
def frames(
    *,
    size: int = 512,
    hop: int = 256,
    window: Literal["none", "hann", "sqrt_hann", "hamming", "given"] = "none",
) -> Cell:
    """Takes `hop` samples a token, and gives the last `size`, times a window."""
    builder = ir.Builder()
    x, n = builder.input("x", [builder.index("h", hop)], "x"), builder.index("n", size)
    line = _delay_line(builder, x, hop, max(0, size - hop))
    sample = line(Subscript(n, max(0, hop - size)))
    builder.output("y", [n], _windowed(builder, window, n, sample))
    return _finished(builder, **{FRAMES_KEY: [hop, 0]})


@cell
def overlap_add(
    *,
    size: int = 512,
    hop: int = 256,
    window: Literal["none", "hann", "sqrt_hann", "hamming", "given"] = "none",
) -> Cell:
    """Adds frames of `size` samples, times a window, `hop` apart, and gives `hop` a token.

    A frame ends with its token, as those of `frames` do, so the rows are `size - hop` samples late.
    """
    builder = ir.Builder()
    n, h = builder.index("n", size), builder.index("h", hop)
    frame = _windowed(builder, window, n, builder.input("x", [n], "x")(n))
    total = builder.let("total", [n], builder.state("tail")(n) + frame if size > hop else frame)
    if size > hop:
        o = builder.index("o", size - hop)
        builder.update("tail", [o], total(Subscript(o, hop)))
    builder.output("y", [h], total(h))
    return _finished(
        builder, **{FRAMES_KEY: [size, hop]}, **stated_latency(Fraction(size - hop, hop))
    )


@cell
def rfft(*, size: int = 512) -> Cell:
    """numpy.fft.rfft. A row is `[size // 2 + 1, 2]`, and ends in (re, im)."""
    return Cell.built(transform("rfft", size, [size]), normal(), normal())


@cell
def irfft(*, size: int = 512) -> Cell:
    """numpy.fft.irfft, from `[size // 2 + 1, 2]` to `size` samples."""
    return Cell.built(transform("irfft", size, [size // 2 + 1, 2]), normal(), normal())


@cell
def mel(
    *,
    size: int = 512,
    bands: int = 80,
    rate: Count = 16000,
    low: Count = 0,
    high: Count = 0,
    scale: Literal["slaney", "htk"] = "slaney",
    norm: bool = True,
    of: Literal["power", "magnitude", "bins"] = "power",
    log: bool = False,
) -> Cell:
    """librosa's mel filter bank, on a row of `rfft`. Each band sums its own bins alone."""
    if bands > _MOST_BANDS:
        raise LimitError(f"bands of mel is above the limit of {_MOST_BANDS}")
    top = high or rate / 2
    if not low < top <= rate / 2:
        raise UsageError(
            f"mel needs low < high <= rate / 2, not {low} < {top:g} <= {rate / 2:g} Hz"
        )
    builder = ir.Builder()
    f = builder.index("f", size // 2 + 1)
    bins = builder.input("x", [f] if of == "bins" else [f, builder.index("c", 2)], "x")
    if of != "bins":
        power = bins(f, 0) * bins(f, 0) + bins(f, 1) * bins(f, 1)
        bins = builder.let(of, [f], power if of == "power" else sqrt(power))
    edges, sums = _mel_edges(bands + 2, low, top, scale) * size / rate, []
    for number, (left, peak, right) in enumerate(zip(edges, edges[1:], edges[2:], strict=False)):
        # Rounding must not bring in a bin that lies on an edge.
        first, stop = math.floor(left + 1e-9) + 1, math.ceil(right - 1e-9)
        if first >= stop:
            sums.append(literal(0))
            continue
        k, height = (
            builder.index("k", stop - first),
            2 * size / rate / (right - left) if norm else 1,
        )
        rising = (IndexValue(k) + (first - left)) * (height / (peak - left))
        falling = (k.size - 1 - IndexValue(k) + (right - stop + 1)) * (height / (right - peak))
        total = Sum(k, minimum(rising, falling) * bins(Subscript(k, first)))
        sums.append(builder.let(f"band{number}", [], total)())
    b = builder.index("b", bands)
    energy = builder.let("energy", [b], stacked(b, sums))(b)
    builder.output("y", [b], _logarithm(energy) if log else energy)
    draw = uniform(0, 1) if of == "bins" else normal()
    return Cell.built(builder.node(), draw, draw, **{sample_rates.KEY: rate})


def _logarithm(energy: Expr) -> Expr:
    return log(where(_SMALLEST_POWER - energy, _SMALLEST_POWER, energy))


def _mel_edges(count: int, low: float, high: float, scale: str) -> np.ndarray:
    """Frequencies that are evenly spaced in mels. Slaney's are linear up to 1 kHz."""
    ends = np.array([low, high], float)
    if scale == "htk":
        return 700 * np.expm1(np.linspace(math.log1p(low / 700), math.log1p(high / 700), count))
    step = math.log(6.4) / 27
    ends = np.where(ends < 1000, ends * 0.015, 15 + np.log(np.maximum(ends, 1000) / 1000) / step)
    mels = np.linspace(ends[0], ends[1], count)
    return np.where(mels < 15, mels / 0.015, 1000 * np.exp(step * (mels - 15)))


@cell
def resample(*, up: int = 1, down: int = 3, size: Count = 0) -> Cell:
    """scipy.signal.resample_poly, some tokens late. A token is `size` samples, or the fewest."""
    up, down = up // math.gcd(up, down), down // math.gcd(up, down)
    size, widest = size or down, max(up, down)
    if size % down:
        raise UsageError(
            f"size of resample must be a multiple of {down}, for a ratio of {up}/{down}"
        )
    if widest > _MOST_PHASES or size // down * widest > LONGEST:
        raise LimitError(
            f"resample takes ratios of numbers up to {_MOST_PHASES} and tokens of up to "
            f"{LONGEST:,} samples, not {up}/{down} and {size // down * widest:,}"
        )
    builder = ir.Builder()
    x, m = (
        builder.input("x", [builder.index("n", size)], "x"),
        builder.index("m", size // down * up),
    )
    if widest == 1:
        builder.output("y", [m], x(m))
        return _finished(builder, **{FRAMES_KEY: [size, size]})
    behind, ahead = _ZERO_CROSSINGS * widest // up, -(-_ZERO_CROSSINGS * widest // up)
    latency = -(-(ahead + (up - 1) * down // up - down + 1) // size)
    u, p = builder.index("u", size // down), builder.index("p", up)
    k = builder.index("k", behind + 1 + ahead)
    taps = _polyphase_filter(builder, p, k, down, behind)
    line = _delay_line(builder, x, size, behind + latency * size)
    at = Subscript(u).times(down).plus(Subscript(p).times(down).divided(up)).plus(Subscript(k))
    filtered = builder.let("filtered", [u, p], Sum(k, taps(p, k) * line(at)))
    seen = builder.state("seen")()
    builder.update("seen", [], minimum(seen + 1, latency + 1))
    builder.output(
        "y", [m], where(seen - latency, filtered(*unravel(Subscript(m), (u.size, up))), 0)
    )
    timing = {ir.LATENCY_KEY: latency, FRAMES_KEY: [size, m.size]}
    return _finished(builder, **timing, **{sample_rates.RATIO_KEY: [up, down]})


def _polyphase_filter(
    builder: ir.Builder, p: ir.Index, k: ir.Index, down: int, behind: int
) -> ir.Ref:
    """Tap `k` of phase `p` of a sinc under a Kaiser window, whose gain is the number of phases."""
    up, widest = p.size, max(p.size, down)
    half, moved = _ZERO_CROSSINGS * widest, IndexValue(p) * down
    distance = moved - up * floor(moved / up) - (IndexValue(k) - behind) * up
    d = builder.let("distance", [p, k], distance)(p, k)
    turns = d - 2 * widest * floor(d / (2 * widest))
    sine = 0 - Fourier(builder).roots([p, k], turns, 2 * widest)(p, k).im
    square = maximum(0, (half - d) * (half + d)) * (_KAISER_BETA / 2 / half) ** 2
    square, bessel = builder.let("square", [p, k], square)(p, k), literal(1)
    for order in range(14, 0, -1):
        bessel = 1 + square / order**2 * bessel
    sinc = where(abs(d), sine / d, math.pi / widest)
    raw = builder.let("raw", [p, k], where(half - abs(d), sinc * bessel, 0))
    offsets = np.arange(-half, half + 1)
    total = np.sinc(offsets / widest) @ np.i0(_KAISER_BETA * np.sqrt(1 - (offsets / half) ** 2))
    return builder.let("taps", [p, k], raw(p, k) * float(up * widest / math.pi / total))
