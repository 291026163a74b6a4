"""Values that follow time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recir.frontends.onnx.call import Live, Refused
from recir.frontends.onnx.program import Shape

Frame = Live | np.ndarray


@dataclass(frozen=True)
class ByLength:
    """A constant that follows the length of the sequence: at the two lengths, and the extremes.

    Its shape may follow the length too, as that of padding to a multiple does, but does not grow.
    """

    at: tuple[np.ndarray, ...]

    @property
    def shape(self) -> Shape:
        return self.at[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.at[0].dtype


@dataclass(frozen=True, eq=False)
class Stream:
    """A tensor with a time axis, whose `rate` positions from `lead + rate * t` on are `frame`.

    With a lead below 0 the stream is late: its first frames lie before position 0, and hold
    anything. After a reshape the axis may hold more than time. `outer` is then the size of what
    runs slower than time, and `inner` that of what runs faster.
    """

    frame: Frame
    axis: int
    lengths: tuple[int, ...]  # in positions, at each of the clock's lengths
    rate: int = 1
    outer: int = 1
    lead: int = 0
    prefix: tuple[np.ndarray, ...] = ()  # the positions before the first token
    # The first positions may be padding that repeats later ones, and so is not in the frames.
    copies: tuple[int, ...] = ()
    lost: int = 0  # the positions in the last frames of a sequence that its end has changed
    culprit: str = ""  # the node to blame if it ends up late, longer or shorter

    @property
    def dtype(self) -> np.dtype:
        return self.frame.dtype

    @property
    def shape(self) -> Shape:
        return self.shape_at(0)

    @property
    def inner(self) -> int:
        return self.frame.shape[self.axis] // (self.outer * self.rate)

    @property
    def first_token(self) -> int:
        """The token from which on the padding in `copies` is known."""
        return max((max(self.copies) - self.lead) // self.rate, 0) if self.copies else 0

    @property
    def usable_lead(self) -> int:
        """The greatest lead at which the frames hold the padding in `copies` too."""
        return min(self.lead, -self.rate * self.first_token) if self.copies else self.lead

    @property
    def invalid(self) -> int:
        """How many positions of the first frames hold no value of the tensor."""
        return max(len(self.copies) - self.lead, 0)

    def part(self, start: int, stop: int) -> Stream:
        """The stream of the places from `start` to before `stop` in each frame."""
        if (start, stop) == (0, self.rate):
            return self
        frame = moved(self.frame, lambda frame: self.joined(self.split(frame)[start:stop]))
        return replace(self, frame=frame, rate=stop - start, lead=self.lead + start)

    def shape_at(self, probe: int, tokens: int = 0) -> Shape:
        """The shape at one of the probed lengths, with `tokens` more tokens."""
        return self.shape_of(self.lengths[probe] + self.rate * tokens)

    def shape_of(self, positions: int) -> Shape:
        sizes = enumerate(self.frame.shape)
        return tuple(n // self.rate * positions if k == self.axis else n for k, n in sizes)

    def split(self, array: np.ndarray) -> np.ndarray:
        """Some positions along the time axis, as a stack of them."""
        before, after = array.shape[: self.axis], array.shape[self.axis + 1 :]
        count = array.shape[self.axis] // (self.outer * self.inner)
        apart = array.reshape(*before, self.outer, count, self.inner, *after)
        return np.moveaxis(apart, self.axis + 1, 0).reshape(count, *self.shape_of(1))

    def joined(self, positions: np.ndarray) -> np.ndarray:
        """The inverse of `split`."""
        before, after = self.frame.shape[: self.axis], self.frame.shape[self.axis + 1 :]
        apart = positions.reshape(len(positions), *before, self.outer, self.inner, *after)
        return np.moveaxis(apart, 0, self.axis + 1).reshape(self.shape_of(len(positions)))

    def finest(self) -> Stream:
        """This tensor as a stream in which what runs faster than time counts as time."""
        if (inner := self.inner) <= 1:
            return self
        found = replace(
            self,
            lengths=tuple(inner * length for length in self.lengths),
            rate=inner * self.rate,
            lead=inner * self.lead,
            copies=tuple(inner * source + k for source in self.copies for k in range(inner)),
            lost=inner * self.lost,
        )
        parts = once_for_each(lambda own: [*found.split(own[0])], [[p] for p in self.prefix])
        return replace(found, prefix=tuple(position for part in parts for position in part))

    def unmixed(self) -> Stream:
        """This stream for an op that works along time, which no slower axis may be mixed with."""
        if self.outer != 1:
            raise Refused("works along an axis in which a reshape has mixed time with another")
        return self.finest()

    def squeezed(self) -> Frame:
        return moved(self.frame, lambda frame: frame.squeeze(self.axis))

    def with_axis_at(self, axis: int) -> Stream:
        return replace(self, frame=moved(self.frame, lambda f: np.moveaxis(f, 0, axis)), axis=axis)


def moved(frame: Frame, move: Callable[[np.ndarray], np.ndarray]) -> Frame:
    return replace(frame, ids=move(frame.ids)) if isinstance(frame, Live) else move(frame)


def follows_time(operand: Any) -> bool:
    return isinstance(operand, Stream | ByLength)


def by_length(first: np.ndarray, *others: np.ndarray) -> ByLength | np.ndarray:
    is_constant = all((o.shape, o.tobytes()) == (first.shape, first.tobytes()) for o in others)
    return first if is_constant else ByLength((first, *others))


def is_steady(operand: Any) -> bool:
    """Whether each element that is the same at the clock's lengths is so at the extremes too."""
    if not isinstance(operand, ByLength):
        return True
    first, second, *extremes = operand.at
    return bool(((second != first) | (extremes == first)).all())


def check_not_final(operand: Any) -> None:
    if isinstance(operand, Live) and operand.final:
        raise Refused(f"gives every token {operand.final}, so it looks ahead in time")


def once_for_each(compute: Callable[[Sequence[Any]], Any], groups: Sequence[Any]) -> list:
    """Padding repeats one position many times, so the results are shared as the positions are."""
    keys = [tuple(map(id, group)) for group in groups]
    found = {key: compute(group) for key, group in dict(zip(keys, groups, strict=True)).items()}
    return [found[key] for key in keys]


def ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def size_of(frame: Frame) -> int:
    return math.prod(frame.shape)
