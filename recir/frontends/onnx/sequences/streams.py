"""Values that follow time, and the state that reaching back in time takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import Live, Refused, value_of
from recir.frontends.onnx.program import A, B, C, IdTensor, Shape, Value, compact, constant
from recir.ir.functions import atleast, where

Frame = Live | np.ndarray
# An open length is tried at both of these: what then differs follows the length. Their difference
# is prime, so that no remainder of the length passes for a constant.
PROBES = (100_003, 120_014)
# Arithmetic on the length is also done at these, so that they enclose any threshold.
# A length of 1 is left out, since the first token is as well the start of a longer sequence.
_EXTREMES = (2, 2**30)
_DIGIT = 2**24


class Reach(IntEnum):
    """How far the ops of a graph reach back in time."""

    NONE, HISTORY, RECURRENCE = range(3)


class FixedLength(Exception):
    """The file leaves the length of the sequence open, but one of its nodes takes only this one."""

    def __init__(self, length: int) -> None:
        self.length = length


@dataclass(frozen=True)
class ByLength:
    """A constant that follows the length of the sequence, at each length that is tried."""

    at: tuple[np.ndarray, ...]

    @property
    def shape(self) -> Shape:
        return self.at[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.at[0].dtype


@dataclass(frozen=True)
class Stream:
    """A tensor with a time axis, whose position `lead + t` is `frame` at token `t`.

    After a reshape the axis may hold more than time. The frame is then longer than 1 there, and
    `outer` is the size of what runs slower than time.
    """

    frame: Frame
    axis: int
    lengths: tuple[int, ...]  # in positions, at each of the clock's lengths
    outer: int = 1
    lead: int = 0  # below 0, the stream is ahead of the tokens
    prefix: tuple[np.ndarray, ...] = ()  # the frames before the first token
    lost: int = 0  # the last tokens of the sequence whose positions were cut off
    mover: str = ""  # the node to blame if it ends up ahead, longer or shorter

    @property
    def dtype(self) -> np.dtype:
        return self.frame.dtype

    @property
    def shape(self) -> Shape:
        return self.shape_at(0)

    def shape_at(self, probe: int, more: int = 0) -> Shape:
        """`more` is added to the length."""
        length = self.lengths[probe] + more
        return tuple(n * length if k == self.axis else n for k, n in enumerate(self.frame.shape))

    def check_unmixed(self) -> None:
        if self.frame.shape[self.axis] != 1:
            raise Refused("works along an axis in which a reshape has mixed time with another")

    def squeezed(self) -> Frame:
        return moved(self.frame, lambda frame: frame.squeeze(self.axis))

    def of_row(self, row: Frame) -> Stream:
        """A stream that keeps this one's time, as its first axis."""
        return replace(self, frame=moved(row, lambda frame: frame[None]), axis=0)

    def with_axis_at(self, axis: int) -> Stream:
        return replace(self, frame=moved(self.frame, lambda f: np.moveaxis(f, 0, axis)), axis=axis)


def moved(frame: Frame, move: Callable[[np.ndarray], np.ndarray]) -> Frame:
    return replace(frame, ids=move(frame.ids)) if isinstance(frame, Live) else move(frame)


def follows_time(operand: Any) -> bool:
    return isinstance(operand, Stream | ByLength)


def by_length(first: np.ndarray, *others: np.ndarray) -> ByLength | np.ndarray:
    if any(other.shape != first.shape for other in others):
        raise Refused("makes a tensor whose size follows the length of the sequence")
    is_constant = all(other.tobytes() == first.tobytes() for other in others)
    return first if is_constant else ByLength((first, *others))


def check_not_final(operand: Any) -> None:
    if isinstance(operand, Live) and operand.final:
        raise Refused(f"gives every token {operand.final}, so it looks ahead in time")


class Clock:
    """The time of one graph. Its two lengths are equal if the file fixes the length."""

    def __init__(self, builder: ArrayBuilder, lengths: tuple[int, ...]) -> None:
        self.builder, self.lengths = builder, lengths
        self.node = ""  # the one being lowered
        self.reach = Reach.NONE  # also that of an op which was then refused
        self.is_cut = False  # whether the graph drops what comes after some fixed length
        self.is_guessed = False  # whether time was taken to be one of several axes of size 1
        self.handed_on: list[tuple[Value, Value]] = []  # from the graph's states to their updates
        self._histories: dict[tuple, Value] = {}
        self._counter: Value | None = None

    @property
    def is_open(self) -> bool:
        return self.lengths == PROBES

    def reaches(self, reach: Reach) -> None:
        self.reach = max(self.reach, reach)

    def is_unfinished(self, result: Any) -> bool:
        """Whether it is from the end of a sequence that does not end where the input does."""
        final = result.final if isinstance(result, Live) else ""
        return final == UNFINISHED or (bool(final) and self.is_cut)

    def last(self, stream: Stream, count: int) -> Live:
        """The last positions so far, along the time axis."""
        stream.check_unmixed()
        if stream.lost or stream.lengths[0] != self.lengths[0] + stream.lead:
            raise Refused("takes the end of a sequence that does not end where the input does")
        if count > max(stream.lead, 0) + 1:
            raise Refused("takes a fixed part of the sequence, so it reduces over time")
        frames = self.builder.ids(self.window(stream, count - 1)).swapaxes(0, stream.axis + 1)[0]
        return Live(frames, stream.dtype, f"the end of the sequence from {self.node}")

    def measured(self, operand: Any, measure: Callable[[Shape], Any]) -> ByLength | np.ndarray:
        if not isinstance(operand, Stream):
            return np.array(measure(operand.shape), np.int64)
        shapes = [operand.shape_at(0), operand.shape_at(1)]
        if self.is_open:
            shapes += (operand.shape_at(0, length - self.lengths[0]) for length in _EXTREMES)
        return by_length(*(np.array(measure(shape), np.int64) for shape in shapes))

    def counted(self, start: Value, step: Value) -> Value:
        """`start + step * t` at token t."""
        if self._counter is None:
            # In two digits, since adding 1 to a float32 stops at 2^24.
            digits, each = self.builder.state((2,)), self.builder.map
            high, low = digits.ids()[:, None]
            carry = each(atleast(A, _DIGIT - 1), low)
            after = [each(A + B, high, carry), each(where(B, 0, A + 1), low, carry)]
            self.builder.assign(digits, self.builder.joined(after))
            self._counter = each(_DIGIT * A + B, high, low).reshape(())
        return self.builder.map(A + B * C, start, step, self._counter)

    def as_stream(self, operand: Any, axis: int, like: Stream | None = None) -> Stream:
        """A tensor as long as the sequence, which has to stay the same or count the tokens."""
        if isinstance(operand, Stream):
            return operand
        check_not_final(operand)
        outer, width = (like.outer, like.frame.shape[like.axis]) if like else (1, 1)
        before, after = operand.shape[:axis], operand.shape[axis + 1 :]
        whole = operand.ids if isinstance(operand, Live) else operand
        steps = np.moveaxis(whole.reshape(*before, outer, -1, width // outer, *after), axis + 1, 0)
        steps = steps.reshape(len(steps), *before, width, *after)
        if len(compact(steps)) == 1:
            frame = moved(operand, lambda _: steps[0])
        elif not isinstance(operand, Live) and not np.diff(constant(steps), 2, axis=0).any():
            counting = self.counted(constant(steps[0]), constant(steps[1] - steps[0]))
            frame = Live(counting, operand.dtype)
        else:
            raise Refused(
                "reads a tensor that has its own value for each token of one fixed length"
            )
        return Stream(frame, axis, (len(steps), len(steps)), outer, mover=self.node)

    def history(self, frame: Frame, start: Value) -> Value:
        """The last frames, oldest first, and then this one. At first they are `start`."""
        builder, value = self.builder, value_of(frame)
        key = value.dtype.char, value.tobytes(), start.shape, start.tobytes()
        if key not in self._histories:
            past = builder.state(tuple(n for n in start.shape if n > 1), start.squeeze())
            self._histories[key] = builder.joined([past.ids().reshape(start.shape), value[None]])
            builder.assign(past, self._histories[key][1:])
        return self._histories[key]

    def window(self, stream: Stream, reach: int) -> Value:
        """The frames from `reach` positions back up to the current one."""
        self.builder.program.afford((reach, *stream.frame.shape))
        start = np.zeros((reach, *stream.frame.shape), np.float32)
        for place, frame in zip(range(reach - 1, -1, -1), stream.prefix[::-1], strict=False):
            start[place] = frame
        return self.history(stream.frame, start) if reach else value_of(stream.frame)[None]

    def since(self, tokens: int) -> Value:
        """1 from that token on, and 0 before."""
        self.builder.program.afford((tokens,))
        return self.history(np.ones((), np.float32), np.zeros(tokens, np.float32))[0, ...]

    def delayed(self, stream: Stream, lead: int) -> Stream:
        """The same tensor with a smaller lead."""
        delay = stream.lead - lead
        if not delay:
            return stream
        frame = Live(self.window(stream, delay)[0], stream.dtype)
        lost = max(stream.lost - delay, 0)
        return replace(
            stream, frame=frame, lead=lead, prefix=stream.prefix[: max(lead, 0)], lost=lost
        )

    def aligned(self, streams: Sequence[Stream], most: float = np.inf) -> list[Stream]:
        """With one lead, of at most `most`, so that their frames belong together."""
        if len({stream.lengths for stream in streams}) > 1:
            raise Refused("combines sequences of different lengths")
        foremost = min(streams, key=lambda stream: stream.lead)
        found = [self.delayed(stream, int(min(foremost.lead, most))) for stream in streams]
        lost = max(stream.lost for stream in found)
        mover = foremost.mover or max(stream.mover for stream in streams)
        return [replace(stream, lost=lost, mover=mover) for stream in found]

    def from_the_start(self, streams: Sequence[Stream]) -> list[Stream]:
        """With position t at token t."""
        for stream in streams:
            stream.check_unmixed()
            if stream.lead < 0:
                ahead = f"looks ahead in time, by {-stream.lead}"
                raise Refused(
                    ahead if self.lengths[0] > -stream.lead + 1 else _AT_END, stream.mover
                )
        return self.aligned(streams, 0)

    def sliced(self, stream: Stream, front: int, back: int) -> Stream:
        """Without that many positions at each end."""
        if not front and not back:
            return stream
        stream.check_unmixed()
        lead, lengths = stream.lead - front, tuple(n - front - back for n in stream.lengths)
        return replace(
            stream,
            lengths=lengths,
            lead=lead,
            prefix=stream.prefix[front:],
            lost=max(stream.lost, self.lengths[0] + lead - lengths[0]),
            mover=stream.mover if stream.lead < 0 else self.node,
        )

    def padded(self, stream: Stream, front: Sequence[np.ndarray], back: int) -> Stream:
        """With constant frames before it, and `back` positions after it that no row may need."""
        if not front and not back:
            return stream
        stream.check_unmixed()
        lead, frame = stream.lead + len(front), stream.frame
        if stream.lead < 0 and front:
            # The padding takes the place of the first tokens, which were cut off.
            if any(each.tobytes() != front[0].tobytes() for each in front):
                raise Refused("replaces the first tokens with constants that differ")
            chosen = self.since(-stream.lead), value_of(frame), constant(front[0])
            frame = Live(self.builder.map(where(A, B, C), *chosen), stream.dtype)
        return replace(
            stream,
            frame=frame,
            lengths=tuple(n + len(front) + back for n in stream.lengths),
            lead=lead,
            prefix=(*front, *stream.prefix)[: max(lead, 0)],
            mover=stream.mover if lead < 0 else self.node,
        )

    def row(self, stream: Stream) -> Frame:
        """What an output gives for each token."""
        if stream.lead < 0:
            self.from_the_start([stream])
        stream = self.delayed(stream, 0)
        if stream.lengths != self.lengths or stream.lost:
            raise Refused("leaves an output without exactly one row for each token", stream.mover)
        return stream.squeezed() if stream.frame.shape[stream.axis] == 1 else stream.frame

    def carried(self, start: Any) -> Carried:
        """The state of a recurrent op that runs along time."""
        builder = self.builder
        self.reaches(Reach.RECURRENCE)
        if isinstance(start, np.ndarray):
            tensor = builder.state(start.shape, constant(start))
            return Carried(self, Live(tensor.ids(), start.dtype), tensor)
        if not isinstance(start, Live):
            raise Refused("starts from a state that depends on the whole sequence")
        if set(builder.program.sources(start.ids)) <= set(builder.program.kept):
            return Carried(self, replace(start, final=""), None)
        check_not_final(start)
        tensor = builder.state(start.shape)
        held = builder.map(where(A, B, C), self.since(1), tensor.ids(), start.ids)
        return Carried(self, Live(held, start.dtype), tensor)


_AT_END = "takes the end of the sequence, so it looks ahead in time"


@dataclass(frozen=True)
class Carried:
    """`tensor` is None if the state is one of the graph's own."""

    clock: Clock
    value: Live
    tensor: IdTensor | None

    def advance(self, result: Frame, over: Stream) -> Frame:
        """Stores the new state, and returns it as the op's final one."""
        clock = self.clock
        ids = clock.builder.ids(value_of(result))
        if self.tensor is None:
            clock.handed_on.append((self.value.ids, ids))
        else:
            clock.builder.assign(self.tensor, ids)
        if over.lengths != clock.lengths or over.lost:
            return Live(ids, result.dtype, UNFINISHED)
        return Live(ids, result.dtype, f"the final state of {clock.node}")


UNFINISHED = "the final state of a recurrence over another length than the input's"
