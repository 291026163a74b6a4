"""What an output gives for each token."""

from __future__ import annotations

from typing import Any

import numpy as np

from recir.frontends.onnx.call import UNFINISHED, Refused
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.cuts import UNBOUNDED
from recir.frontends.onnx.sequences.gathers import REDUCES
from recir.frontends.onnx.sequences.streams import ByLength, Frame, Stream, ceiling, moved
from recir.frontends.onnx.sequences.timing import LONGEST_PERIOD


def least_latency(result: Any) -> int:
    """The tokens that a result must wait, which also keeps it clear of the sequence's end."""
    if not isinstance(result, Stream) or _is_unbounded(result):
        return 0
    return max(ceiling(-min(result.usable_lead, result.lead - result.lost), result.rate), 0)


def row_of(clock: Clock, result: Any, latency: int) -> Frame:
    """Time-major, and 0 for the first `latency` tokens, which have to be enough."""
    if not isinstance(result, Stream):
        if not latency:
            return result
        result = Stream(moved(result, lambda frame: frame[None]), 0, clock.tokens)
    if _is_unbounded(result):
        raise Refused(REDUCES, result.culprit)
    is_plain = (latency, clock.timing.period, result.rate) == (0, 1, 1)
    if is_plain and result.lengths != clock.lengths:
        raise Refused("leaves an output without exactly one row for each token", result.culprit)
    is_clean = result.lead >= 0 and not result.copies  # a history starts from zeros
    stream = clock.delayed(result, -latency * result.rate)
    if not is_clean:
        stream = clock.filled(stream, np.zeros((), stream.dtype))
    stream = stream.finest()
    rest = [n for k, n in enumerate(stream.shape_of(1)) if k != stream.axis or n > 1]
    shape = [stream.rate] * (stream.rate > 1) + rest
    return moved(stream.frame, lambda frame: stream.split(frame).reshape(shape))


def positions_in(result: Any) -> int:
    """The number of positions in one row of a result."""
    return result.rate * result.inner if isinstance(result, Stream) else 1


def _is_unbounded(stream: Stream) -> bool:
    """Strides divide the count of lost positions, but by no more than a token."""
    return stream.lost > UNBOUNDED // LONGEST_PERIOD**2


def check_finished(clock: Clock, result: Any) -> None:
    """Refuses what is from the end of a sequence that does not end where the input does."""
    final = getattr(result, "final", "")
    if isinstance(result, ByLength) or final == UNFINISHED or (final and clock.is_cut):
        raise Refused("depends on the length of the sequence")
