"""Tensors along time whose values are known at import, as streams."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from recir.frontends.onnx.call import Live, Refused
from recir.frontends.onnx.program import compact, constant
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.streams import Stream, check_not_final, moved

_LONGEST_PERIOD = 4096  # positions
_LARGEST = 2**22  # elements of a table that is made only to see whether it repeats
_ROUNDING = 2**-21  # relative, of a coordinate that took a few operations
TOO_SHORT = (
    "reads a tensor that may have its own value for each position, as a count of positions does, "
    "and the exported sequence is too short to tell; export it with an open length, or with "
    "several tokens"
)


def as_stream(clock: Clock, operand: Any, axis: int, like: Stream) -> Stream:
    """A tensor as long as a sequence of fixed length has to count or to repeat itself."""
    if isinstance(operand, Stream):
        return operand
    check_not_final(operand)
    sizes = list(operand.shape)
    sizes[axis], rate = like.frame.shape[like.axis], like.rate
    outline = Stream(np.broadcast_to(0, sizes), axis, (), rate, like.outer, culprit=clock.node)
    positions = outline.split(operand.ids if isinstance(operand, Live) else operand)
    outline = replace(outline, lengths=(len(positions),) * 2)
    if len(positions) < 2 * rate:
        raise Refused(TOO_SHORT)
    if len(compact(positions)) == 1:
        frame = outline.joined(positions[:1].repeat(rate, 0))
        return replace(outline, frame=moved(operand, lambda _: frame))
    if isinstance(operand, np.ndarray):
        numbers = positions if positions.dtype.kind in "iu" else constant(positions)
        if len(numbers) == 2 and (numbers % 1).any():  # any two values rise in equal steps
            raise Refused(TOO_SHORT)
        if not np.diff(numbers, 2, axis=0).any():
            step = numbers[1:2] - numbers[:1]
            start = np.concatenate([numbers[:1] + k * step for k in range(rate)])
            counting = outline.joined(clock.counted(start, rate * step).ids)
            return replace(outline, frame=Live(counting, operand.dtype))
        shares = _shares(clock, positions)
        if found := _repeating(clock, outline, positions if shares is None else shares):
            return found
    raise Refused("reads a tensor that has its own value for each token of one fixed length")


def settled(clock: Clock, x: Stream) -> Stream:
    """The weights of a resampling that is spelt out, as constants, and any other stream as it is.

    They are the fractions of a coordinate, which in float32 would lose them as the stream goes on.
    """
    is_counted = x in clock.tables and isinstance(x.frame, Live)
    if not is_counted or not clock.resampled or math.prod(x.shape) > _LARGEST:
        return x
    outline = replace(x.finest(), lead=0, prefix=(), copies=(), lost=0)
    shares = _shares(clock, outline.split(clock.tables[x](0)))
    return (shares is not None and _repeating(clock, outline, shares)) or x


def _shares(clock: Clock, positions: np.ndarray) -> np.ndarray | None:
    """The exact fractions, if these are those of the last resampling but for their rounding."""
    if not clock.resampled or positions.dtype.kind != "f":
        return None
    steps, flat = 2 * clock.resampled.numerator, positions.reshape(len(positions), -1)
    exact = np.round(flat.astype(float) * steps) / steps
    coordinates = 1 + np.arange(len(flat))[:, None] / float(clock.resampled)
    is_near = (abs(flat - exact) <= _ROUNDING * coordinates) & (exact >= 0) & (exact <= 1)
    return exact.astype(positions.dtype).reshape(positions.shape) if is_near.all() else None


def period_of(table: np.ndarray) -> int | None:
    """The least after which the middle half of a table repeats, along its first axis."""
    middle = table[len(table) // 4 : len(table) - len(table) // 4]
    start = middle[: 2 * _LONGEST_PERIOD]  # which is quick to compare
    for period in range(1, min(len(middle) // 2, _LONGEST_PERIOD) + 1):
        if all(np.array_equal(own[period:], own[:-period]) for own in (start, middle)):
            return period
    return None


def _repeating(clock: Clock, outline: Stream, positions: np.ndarray) -> Stream | None:
    """A table as a stream, if it is periodic.

    It may differ near its ends, as the sum of overlapped windows does.
    """
    if (period := period_of(positions)) is None:
        return None
    length, rate, middle = len(positions), outline.rate, len(positions) // 2
    clock.whole(Fraction(rate, period))
    changes = (positions[period:] != positions[:-period]).reshape(length - period, -1).any(1)
    start = int(np.flatnonzero(changes[:middle]).max(initial=-1)) + 1
    short = len(changes) - middle - int(np.append(changes[middle:], True).argmax())
    frame = outline.joined(positions[start + np.arange(rate) % period])
    found = replace(outline, frame=frame, lead=start, prefix=tuple(positions[:start]))
    found = clock.ended(found, [length - short for length in outline.lengths])
    return replace(found, lengths=outline.lengths)
