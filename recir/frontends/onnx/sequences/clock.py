"""The time of one graph, and the state that reaching back in time takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from fractions import Fraction
from typing import Any, NoReturn

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import Live, Refused, exact_value, value_of
from recir.frontends.onnx.ops.integers import wrapped
from recir.frontends.onnx.program import A, B, C, K, M, N, Shape, Value
from recir.frontends.onnx.sequences.streams import ByLength, Stream, by_length, ceiling
from recir.frontends.onnx.sequences.timing import LONGEST_PERIOD, Retry, Timing
from recir.ir import Integer, Op
from recir.ir.functions import where

_MOST_TRIMS = 32
_FINEST_GROWTH = 4096  # a size may grow by one in that many tokens


class Reach(IntEnum):
    """How far the ops of a graph reach back in time."""

    NONE, HISTORY, RECURRENCE = range(3)


class Clock:
    """Keeps the time of a sequence graph while it is translated.

    Its two lengths are equal if the length of the sequence is fixed.
    """

    def __init__(self, builder: ArrayBuilder, timing: Timing) -> None:
        self.builder, self.timing, self.lengths = builder, timing, timing.lengths
        self.tokens = tuple(length // timing.period for length in self.lengths)  # whole ones
        self.node = ""  # the one being lowered
        self.reach = Reach.NONE  # also that of an op which was then refused
        self.is_cut = False  # whether the graph treats the end by some fixed length
        self.is_guessed = False  # whether time was taken to be one of several axes of size 1
        self.handed_on: list[tuple[Value, Value]] = []  # from the graph's states to their updates
        # For a stream that follows from constants and the length: all of it, at either length.
        self.tables: dict[Stream, Callable[[int], np.ndarray]] = {}
        self.resampled: Fraction | None = None  # the ratio of the last gather by such a table
        # For a stream whose first positions are late: one that differs only in so many, and is not.
        self.regular: dict[Stream, tuple[Stream, int]] = {}
        self._excess = 0  # the input positions at the end that the first stride leaves over
        self._histories: dict[tuple, Value] = {}
        self._counter: Value | None = None

    @property
    def is_open(self) -> bool:
        return self.timing.length is None

    def exported_size(self, stream: Stream) -> float:
        """The size of the stream's time axis in the file, which is infinite if that is open."""
        positions, timing = stream.lengths[0], self.timing
        if self.is_open and not timing.is_one_position:
            return math.inf
        if self.is_open:
            positions -= stream.rate * (self.lengths[0] - 1) // timing.period
        return stream.shape_of(positions)[stream.axis]

    def check_not_guessed(self) -> None:
        """For an op that could stream, but works along another axis than the one taken for time."""
        if self.is_guessed:
            raise Refused(
                "works along an axis that may be time, which the reshapes of so short an export "
                "leave unclear; export it with an open length, or with several tokens"
            )

    def reaches(self, reach: Reach) -> None:
        self.reach = max(self.reach, reach)

    def whole(self, rate: Fraction) -> int:
        """Positions a token. If they are not a whole number, the token has to be longer."""
        if rate.denominator == 1:
            return rate.numerator
        period = self.timing.period * rate.denominator
        if period > (LONGEST_PERIOD if self.is_open else min(LONGEST_PERIOD, self.lengths[0])):
            most = "2^20" if period > LONGEST_PERIOD else "the whole sequence"
            raise Refused(f"needs a token of {period:,} positions, which is more than {most}")
        raise Retry(replace(self.timing, period=period))

    def growth(self, operand: Any) -> list[Fraction]:
        """How much each element of a constant grows with each token of the sequence."""
        if not isinstance(operand, ByLength):
            return [Fraction(0)] * operand.size
        tokens = self.timing.extremes[1] - self.tokens[0]
        grown = operand.at[-1].astype(float) - operand.at[0]
        return [Fraction(n / tokens).limit_denominator(_FINEST_GROWTH) for n in grown.flat]

    def leaves_over(self, stream: Stream, positions: int) -> None:
        """Notes that an op drops the last positions, which a shorter input would not have."""
        excess, misfit = divmod(positions * self.timing.period, stream.rate)
        if excess > 0 and not misfit:
            self._excess = self._excess or excess

    def misfit(self, message: str) -> NoReturn:
        """An op cannot take this length. It may take one of which the strides leave less over."""
        timing = self.timing
        if self._excess and not timing.is_stated and len(timing.trims) < _MOST_TRIMS:
            raise Retry(replace(timing, trims=(*timing.trims, self._excess)))
        raise Refused(message)

    def fix_length(self, stream: Stream, positions: int) -> None:
        """Starts again at the length that gives the stream so many positions, if there is one."""
        more, misfit = divmod((positions - stream.lengths[0]) * self.timing.period, stream.rate)
        if self.is_open and not misfit and self.lengths[0] + more > 1:
            raise Retry(replace(self.timing, length=self.lengths[0] + more, trims=()))

    def measured(self, operand: Any, measure: Callable[[Shape], Any]) -> ByLength | np.ndarray:
        tried = operand.at if isinstance(operand, ByLength) else [operand]
        shapes = [each.shape for each in tried]
        if isinstance(operand, Stream) and operand.lengths[0] != operand.lengths[1]:
            shapes.append(operand.shape_at(1))
            shapes += (operand.shape_at(0, n - self.tokens[0]) for n in self.timing.extremes)
        return by_length(*(np.array(measure(shape), np.int64) for shape in shapes))

    def counted(self, start: np.ndarray, step: np.ndarray) -> Live:
        """`start + step * t` at token t, in the type of `start`."""
        builder = self.builder
        if self._counter is None:
            self._counter = (tensor := builder.state(())).ids()
            builder.assign(tensor, builder.map(K + Integer(1), self._counter))
        operands = exact_value(builder, start), exact_value(builder, step), self._counter
        if start.dtype.kind not in "iu":
            return Live(builder.map(A + B * Op("float", N), *operands), start.dtype)
        return Live(wrapped(builder, builder.map(K + M * N, *operands), start.dtype), start.dtype)

    def since(self, positions: int, rate: int = 1) -> Value:
        """For each position of a frame, 1 if at least that many came before it, and else 0."""
        tokens = ceiling(positions, rate)
        self.builder.program.afford((tokens,))
        ones = self._history(np.ones(1, np.float32), np.zeros(tokens, np.float32))
        return ones[(np.arange(rate) + tokens * rate - positions) // rate]

    @contextmanager
    def guarding(self, stream: Stream, place: int = 0) -> Iterator[None]:
        """Inside, a guard can fail only once that place of the frame holds a real position."""
        if stream.invalid <= place:
            yield
            return
        with self.builder.assuming(self.since(stream.invalid, stream.rate)[place, ...]):
            yield

    def guarded(self, streams: Sequence[Stream], compute: Callable[[list[Stream]], list]) -> list:
        """What `compute` makes of aligned streams. Its guards heed only their real positions."""
        like, guards = streams[0], len(self.builder.program.guards)
        with self.guarding(like):
            results = compute(list(streams))
        # Those guards skip the frame in which the real positions start, so its end gets its own.
        if (start := like.invalid % like.rate) and len(self.builder.program.guards) > guards:
            with self.guarding(like, start):
                compute([stream.part(start, like.rate) for stream in streams])
        return results

    def window(self, stream: Stream, reach: int) -> Value:
        """A stack of the positions from `reach` before the frame to its end.

        If the stream has `copies`, this has to reach back to position 0 at their first token.
        """
        self.builder.program.afford((reach, *stream.shape_of(1)))
        dtype = stream.dtype if stream.dtype.kind in "iu" else np.float32
        start = np.zeros((reach, *stream.shape_of(1)), dtype)
        for place, position in zip(range(reach - 1, -1, -1), stream.prefix[::-1], strict=False):
            start[place] = position
        token = stream.first_token
        zero = reach - stream.lead - stream.rate * token  # the place of position 0 at that token
        copies = (token, zero, stream.copies) if stream.copies else None
        return self._history(stream.split(value_of(stream.frame)), start, copies)

    def _history(
        self, fresh: Value, start: Value, copies: tuple[int, int, tuple[int, ...]] | None = None
    ) -> Value:
        """The last positions, oldest first, and then the fresh ones. At first they are `start`."""
        builder = self.builder
        key = fresh.dtype.char, fresh.shape, fresh.tobytes(), len(start), start.tobytes(), copies
        if key in self._histories:
            return self._histories[key]
        found, past = fresh, None
        if len(start):
            past = builder.state(tuple(n for n in start.shape if n > 1), start.squeeze())
            found = builder.joined([past.ids().reshape(start.shape), fresh])
        if copies:
            token, zero, sources = copies
            found = builder.ids(found)
            before, padding, after = np.split(found, [zero, zero + len(sources)])
            chosen = self.since(token + 1)[0, ...], padding, found[zero + np.array(sources)]
            found = builder.joined([before, builder.map(where(A, B, C), *chosen), after])
        if past is not None:
            builder.assign(past, found[len(fresh) :])
        return self._histories.setdefault(key, found)

    def delayed(self, stream: Stream, lead: int) -> Stream:
        """Delays a stream to at most that lead, with all its padding in the frames."""
        lead = min(lead, stream.usable_lead)
        delay = stream.lead - lead
        if not delay and not stream.copies:
            return stream
        frame = stream.joined(self.builder.ids(self.window(stream, delay)[: stream.rate]))
        return replace(
            stream,
            frame=Live(frame, stream.dtype),
            lead=lead,
            prefix=stream.prefix[: max(lead, 0)],
            copies=(),
            lost=max(stream.lost - delay, 0),
        )

    def aligned(self, streams: Sequence[Stream], most: int | None = None) -> list[Stream]:
        """Gives streams one lead, of at most `most`, so that their frames belong together."""
        if len({stream.inner for stream in streams}) > 1:
            streams = [stream.finest() for stream in streams]
        if len({stream.rate for stream in streams}) > 1:
            raise Refused("combines sequences of different rates")
        if len({stream.lengths for stream in streams}) > 1:
            self.misfit("combines sequences of different lengths")
        latest = min(streams, key=lambda stream: stream.usable_lead)
        if most is not None or len({(stream.lead, stream.copies) for stream in streams}) > 1:
            lead = latest.usable_lead if most is None else min(latest.usable_lead, most)
            streams = [self.delayed(stream, lead) for stream in streams]
        lost = max(stream.lost for stream in streams)
        culprit = latest.culprit or max(stream.culprit for stream in streams)
        return [replace(stream, lost=lost, culprit=culprit) for stream in streams]

    def filled(self, stream: Stream, fill: np.ndarray) -> Stream:
        """Makes a stream's frames hold `fill` before position 0."""
        if stream.lead >= 0:
            return stream
        positions = stream.split(value_of(stream.frame))
        real = self.since(-stream.lead, stream.rate).reshape(-1, *[1] * (positions.ndim - 1))
        chosen = stream.joined(np.broadcast_to(real, positions.shape)), value_of(stream.frame)
        frame = self.builder.map(where(A, B, C), *chosen, exact_value(self.builder, fill))
        return replace(stream, frame=Live(frame, stream.dtype))

    def sliced(self, stream: Stream, count: int) -> Stream:
        """The stream without its first `count` positions."""
        if not count:
            return stream
        return replace(
            stream,
            lengths=tuple(length - count for length in stream.lengths),
            lead=stream.lead - count,
            prefix=stream.prefix[count:],
            copies=tuple(source - count for source in stream.copies[count:]),
            culprit=stream.culprit if stream.lead < 0 else self.node,
        )

    def padded(
        self, stream: Stream, front: Sequence[np.ndarray], copies: tuple[int, ...] = ()
    ) -> Stream:
        """Puts constant positions before a stream. They are stand-ins if there are `copies`."""
        if not front:
            return stream
        stream = self.delayed(stream, stream.lead)
        if stream.lead < 0 and not copies:
            if any(each.tobytes() != front[0].tobytes() for each in front):
                raise Refused("puts constants that differ before a sequence that is late")
            stream = self.filled(stream, front[0])
        lead = stream.lead + len(front)
        return replace(
            stream,
            lengths=tuple(length + len(front) for length in stream.lengths),
            lead=lead,
            prefix=(*front, *stream.prefix)[: max(lead, 0)],
            copies=copies,
            culprit=stream.culprit if lead < 0 else self.node,
        )

    def ended(self, stream: Stream, lengths: Sequence[int]) -> Stream:
        """Cut or padded at its end. No row may need padding there, so it has no values."""
        is_moved = tuple(lengths) != stream.lengths and stream.lead >= 0
        stream = replace(stream, lengths=tuple(lengths))
        lost = max(stream.lost, *(-count for count in self.beyond(stream)))
        return replace(stream, lost=lost, culprit=self.node if is_moved else stream.culprit)

    def beyond(self, stream: Stream) -> list[int]:
        """How many positions come after the frame of the last token, at each length."""
        pairs = zip(stream.lengths, self.tokens, strict=True)
        return [length - stream.lead - stream.rate * tokens for length, tokens in pairs]

    def ends_with_input(self, stream: Stream) -> bool:
        return not stream.lost and not any(self.beyond(stream))
