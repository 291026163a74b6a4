"""Which way of running along a course adds least to a plain run. All ways give the same bits."""

from __future__ import annotations

import math

from recir.ir import Node
from recir.runtime.masks.course import Course

# Rough nanoseconds. Only their ratios matter.
_CALL = 25  # of a kernel, by the walker
_GROUP_CALL = 400  # with the bookkeeping of its lanes
_STREAMED = 0.02  # an element of weights or state that a call has to bring in again
_FIRST_CACHE = 8192  # elements
_COPIED_ROW, _COPIED = 1, 0.1  # a token's rows, and each of their elements
_GATED_TOKEN, _GATED = 0.7, 0.08  # a token, and each element of the state
_VARIANT = 20_000  # to pass a state and the flags to the gated kernel
_WORTH_A_THREAD = 100_000
_NEGLIGIBLE = 0.02  # of a token's time
_FEW_GAPS = 2  # in a stream, as padding leaves
_MOST_TO_GATE = 2**24  # elements, since a gated kernel has its own copy of the weights


class Costs:
    def __init__(self, node: Node) -> None:
        self._state = sum(tensor.numel for tensor in node.states)
        held = self._state + sum(tensor.numel for tensor in node.weights)
        self._width = sum(tensor.numel for tensor in (*node.inputs, node.readout.target))
        self._reloading = _STREAMED * max(0, held - _FIRST_CACHE)
        self._token = 2 + held / 20  # a low estimate: each element is used at least once
        self.may_pick_rows = self._copy(self._width) >= _NEGLIGIBLE * self._token
        self.may_gate = bool(node.updates) and held <= _MOST_TO_GATE

    def worth_a_call(self, width: int) -> int:
        """How many tokens in a row are cheaper to run where they lie than to copy."""
        return math.ceil((_CALL + self._reloading) / self._copy(width))

    def pick_rows(self, course: Course) -> bool:
        """Whether a kernel that takes a list of rows gains enough to be worth compiling."""
        if not self.may_pick_rows:
            return False
        return course.reverse or course.gap_count > _FEW_GAPS * len(course.lengths)

    def gate_resets(self, course: Course, grouped: bool) -> bool:
        """Whether a kernel that reads the resets beats stopping at each."""
        stop = (_GROUP_CALL if grouped else _CALL) + self._reloading + _COPIED * self._state / 2
        gating = _VARIANT + course.size * (_GATED_TOKEN + _GATED * self._state)
        # A group that stops is copied, while a gated rectangle runs where it lies.
        copying = course.size * self._copy(self._width) if grouped and course.is_rectangle else 0
        return course.reset_count * stop + copying > gating

    def threads_for(self, course: Course) -> int:
        """Among which to share out the streams."""
        if course.threads == 1:
            return 1
        worthwhile = int(course.lengths.sum() * self._token // _WORTH_A_THREAD)
        return max(1, min(course.threads, len(course.lengths), worthwhile))

    def _copy(self, width: int) -> float:
        return _COPIED_ROW + _COPIED * width
