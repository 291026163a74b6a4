"""A `Loop` whose pass i reads position i of a sequence, so that it is a recurrence along time.

Arithmetic on the number of the pass is done at the first and the last passes, for each length.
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
class ByPass:
    """A constant that follows the number of the pass, at each pass that is tried."""

    passes: Passes
    at: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.at[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.at[0].dtype


def is_counter(start: Any) -> bool:
    return isinstance(start, np.ndarray) and start.dtype.kind == "i" and start.size == 1


class Passes:
    """`time` is one of the sequences that the body reads, all of which are aligned."""

    def __init__(self, clock: Clock, time: Stream) -> None:
        self._clock, self.time = clock, time
        self.rows: dict[int, Frame] = {}  # the current position, by the identity of its sequence
        # Which of the clock's lengths, and the number of the pass.
        self.tried = [(k, i) for k, n in enumerate(time.lengths) for i in (0, 1, n - 2, n - 1)]

    def counter(self, start: np.ndarray) -> ByPass:
        return ByPass(self, tuple(np.asarray(start + i, start.dtype) for _, i in self.tried))

    def values(self, operand: Any) -> list[Any]:
        if isinstance(operand, ByPass):
            return list(operand.at)
        return [operand.at[k] if isinstance(operand, ByLength) else operand for k, _ in self.tried]

    def is_number(self, operand: Any, offset: int = 0) -> bool:
        """Whether it is the number of the pass plus `offset`."""
        pairs = zip(self.values(operand), self.tried, strict=True)
        return isinstance(operand, ByPass) and all((at == i + offset).all() for at, (_, i) in pairs)

    def row_of(self, x: Stream) -> Frame | None:
        """The position of this pass. A sequence that the body itself makes has to keep in step."""
        if id(x) in self.rows:
            return self.rows[id(x)]
        x, time = self._clock.delayed(x.unmixed(), self.time.lead), self.time
        fits = (x.rate, x.lead, x.lengths) == (1, time.lead, time.lengths) and x.lost <= time.lost
        return x.squeezed() if fits and time.rate == 1 else None

    def counted(self, start: np.ndarray, after: Any) -> Any:
        """The final value of a carried integer, which is `after` at the end of a pass."""
        if not self.is_number(after, start.item() + 1):
            raise Refused("carries an integer that does not count its passes")
        return self._clock.measured(self.time, lambda shape: start + shape[self.time.axis])

    def check_count(self, count: Any, going: Any, more: Any) -> None:
        """The limit, and the conditions before and after a pass, have to give each token a pass."""

        def is_right(tried: tuple[int, int], limit: Any, first: Any, on: Any) -> bool:
            done, length = tried[1] + 1, self.time.lengths[tried[0]]
            goes_on = bool(on.item()) and (limit is None or done < limit.item())
            return (first is None or first.item()) and goes_on == (done < length)

        given = count, going, more
        is_known = not any(isinstance(each, Live | Stream) for each in given)
        if is_known and all(map(is_right, self.tried, *map(self.values, given))):
            return
        raise Refused("reads the sequence, but does not make one pass for each token")


def lowered_by_pass(clock: Clock, node: onnx.NodeProto, opset: int, operands: list[Any]) -> list:
    passes, x = next(each.passes for each in operands if isinstance(each, ByPass)), operands[0]
    if all(is_fixed(each) or isinstance(each, ByLength | ByPass) for each in operands):
        tried = zip(*map(passes.values, operands), strict=True)
        results = [applied(clock.builder, node, opset, each) for each in tried]
        return [ByPass(passes, values) for values in zip(*results, strict=True)]
    if node.op_type == "Gather" and isinstance(x, Stream) and passes.is_number(operands[1]):
        axis = axis_of(library.attributes_of(node, opset)["axis"], len(x.shape))
        if axis == x.axis and (row := passes.row_of(x)) is not None:
            first = 0 * operands[1].at[0]
            return [moved(row, lambda own: np.expand_dims(own, axis).take(first, axis))]
    raise Refused("uses the number of a pass along time for more than reading that position")
