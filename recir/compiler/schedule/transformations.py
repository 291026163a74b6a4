"""The loop transformations. Each rewrites a loop's ranges, and leaves it to a pass to say where."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from recir.compiler.plan import Bound, Extent, Loop, Range
from recir.compiler.program import Program

_MOST_REPEATED = 3  # copies of a body; with more, repeating the last value wastes too much


def vectorised(loop: Loop, lanes: int, last: int) -> Loop:
    """Steps by vectors of `lanes`. What those leave takes vectors of `last` lanes.

    With a run-time extent those are whole vectors too, and the last few values go one by one.
    """
    loop = replace(loop, is_vector=True)
    if not loop.is_dynamic:
        return replace(loop, ranges=_with_remainder(loop.size, lanes, last))
    steps = dict.fromkeys([lanes, math.gcd(lanes, last), 1])
    bounds: list[Bound] = [0, *map(Extent, steps)]
    return replace(loop, ranges=tuple(map(Range, bounds, bounds[1:], steps)))


def jammed(loop: Loop, copies: int) -> Loop:
    """Unroll-and-jam: each trip takes `copies` values through the body side by side."""
    if not loop.is_dynamic:
        return replace(loop, ranges=_with_remainder(loop.size, copies, loop.size % copies))
    if copies <= _MOST_REPEATED:
        return replace(loop, ranges=(Range(0, Extent(), copies),))
    whole = Extent(copies)
    return replace(loop, ranges=(Range(0, whole, copies), Range(whole, Extent(), -(-copies // 2))))


def may_repeat(program: Program, loop: Loop) -> bool:
    """Whether a loop with a run-time extent may be jammed, which repeats its last value."""
    return all(
        s.name not in program.state_of and s.descends(loop.along) is None for s in loop.statements
    )


def strip_mined(loop: Loop, length: int) -> Loop:
    """Makes two loops of a scalar one. The inner one takes `length` trips, which divides them."""
    return replace(loop, ranges=(Range(0, loop.size, length, (Range(0, length),)),))


def narrowed(loop: Loop, lanes: int) -> Loop:
    """Strip-mines each vector that is wider than `lanes` into vectors of that many."""

    def cut(each: Range) -> Range:
        if each.step <= lanes:
            return each
        valid = min(each.step, len(each.values))
        last = min(lanes, each.step - valid // lanes * lanes)
        return each._replace(inner=_with_remainder(valid, lanes, last))

    return replace(loop, ranges=tuple(map(cut, loop.ranges)))


def split(loop: Loop, points: Iterable[int]) -> Loop:
    """Index-set splitting: a range starts at each of `points`. With all values, that unrolls."""
    ranges: list[Range] = []
    for each in loop.ranges:
        starts = each.values[:: each.step]
        bounds = [each.start, *sorted(at for at in points if at in starts[1:]), each.stop]
        ranges += (each._replace(start=start, stop=stop) for start, stop in pairwise(bounds))
    return replace(loop, ranges=tuple(ranges))


def _with_remainder(size: int, step: int, last: int) -> tuple[Range, ...]:
    whole = size - size % step
    return tuple(each for each in (Range(0, whole, step), Range(whole, size, last)) if each.values)
