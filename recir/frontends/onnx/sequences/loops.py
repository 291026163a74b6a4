"""A `Loop` whose iteration i reads position i of a sequence, so that it is a recurrence along time.

Arithmetic on i is done at the first two and the last two iterations, for each length.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from recir.frontends.onnx import library
from recir.frontends.onnx.call import Live, Refused, axis_of, is_fixed
from recir.frontends.onnx.lowering import applied
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.streams import ByLength, Frame, Stream, moved


@dataclass(frozen=True)
class ByIteration:
    """A constant that follows the number of the iteration, at each iteration that is tried."""

    iterations: Iterations
    at: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.at[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.at[0].dtype


def is_counter(start: Any) -> bool:
    return isinstance(start, np.ndarray) and start.dtype.kind == "i" and start.size == 1


class Iterations:
    """The iterations of a loop that runs along time.

    `time` is one of the sequences that the body reads, all of which are aligned.
    """

    def __init__(self, clock: Clock, time: Stream) -> None:
        self._clock, self.time = clock, time
        self.rows: dict[int, Frame] = {}  # the current position, by the identity of its sequence
        # Which of the clock's lengths, and the number of the iteration.
        self.tried = [(k, i) for k, n in enumerate(time.lengths) for i in (0, 1, n - 2, n - 1)]

    def counter(self, start: np.ndarray) -> ByIteration:
        return ByIteration(self, tuple(np.asarray(start + i, start.dtype) for _, i in self.tried))

    def values(self, operand: Any) -> list[Any]:
        if isinstance(operand, ByIteration):
            return list(operand.at)
        return [operand.at[k] if isinstance(operand, ByLength) else operand for k, _ in self.tried]

    def is_number(self, operand: Any, offset: int = 0) -> bool:
        """Whether it is the number of the iteration plus `offset`."""
        if not isinstance(operand, ByIteration):
            return False
        pairs = zip(operand.at, self.tried, strict=True)
        return all((at == i + offset).all() for at, (_, i) in pairs)

    def row_of(self, x: Stream) -> Frame | None:
        """The position of this iteration. A sequence that the body makes has to keep in step."""
        if id(x) in self.rows:
            return self.rows[id(x)]
        x, time = self._clock.delayed(x.unmixed(), self.time.lead), self.time
        fits = (x.rate, x.lead, x.lengths) == (1, time.lead, time.lengths) and x.lost <= time.lost
        return x.squeezed() if fits and time.rate == 1 else None

    def counted(self, start: np.ndarray, after: Any) -> Any:
        """The final value of a carried integer, which is `after` at the end of an iteration."""
        if not self.is_number(after, start.item() + 1):
            raise Refused("carries an integer that does not count its iterations")
        return self._clock.measured(self.time, lambda shape: start + shape[self.time.axis])

    def check_count(self, count: Any, going: Any, more: Any) -> None:
        """The limit, the first condition and the body's have to give each token one iteration."""

        def is_right(tried: tuple[int, int], limit: Any, first: Any, on: Any) -> bool:
            done, length = tried[1] + 1, self.time.lengths[tried[0]]
            goes_on = bool(on.item()) and (limit is None or done < limit.item())
            return (first is None or first.item()) and goes_on == (done < length)

        given = count, going, more
        is_known = not any(isinstance(each, Live | Stream) for each in given)
        if is_known and all(map(is_right, self.tried, *map(self.values, given))):
            return
        raise Refused("reads the sequence, but does not make one iteration for each token")


def lowered_by_iteration(
    clock: Clock, node: onnx.NodeProto, opset: int, operands: list[Any]
) -> list:
    iterations = next(each.iterations for each in operands if isinstance(each, ByIteration))
    x = operands[0]
    if all(is_fixed(each) or isinstance(each, ByLength | ByIteration) for each in operands):
        tried = zip(*map(iterations.values, operands), strict=True)
        results = [applied(clock.builder, node, opset, each) for each in tried]
        return [ByIteration(iterations, values) for values in zip(*results, strict=True)]
    if node.op_type == "Gather" and isinstance(x, Stream) and iterations.is_number(operands[1]):
        axis = axis_of(library.attributes_of(node, opset)["axis"], len(x.shape))
        if axis == x.axis and (row := iterations.row_of(x)) is not None:
            first = 0 * operands[1].at[0]
            return [moved(row, lambda own: np.expand_dims(own, axis).take(first, axis))]
    raise Refused("uses the number of an iteration along time for more than reading that position")
