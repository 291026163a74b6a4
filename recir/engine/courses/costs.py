"""Which way of running along a course adds least to a plain run. All ways give the same bits."""

from __future__ import annotations

import math

import numpy as np

from recir.engine.courses.course import Course
from recir.ir import Node

# Rough nanoseconds. Only their ratios matter.
_CALL = 25  # of a kernel, by the walker
_GROUP_CALL = 400  # with the bookkeeping of its lanes
_STREAMED = 0.02  # an element of weights or state that a call has to bring in again
_FIRST_CACHE = 8192  # elements
_COPIED_ROW, _COPIED = 1, 0.1  # a token's rows, and each of their elements
_GATED_TOKEN, _GATED = 0.7, 0.08  # a token, and each element of the state
_WORTH_A_THREAD = 100_000


def worth_a_call(node: Node, width: int) -> int:
    """How many tokens in a row are cheaper to run where they lie than to copy."""
    return math.ceil((_CALL + _reloading(node)) / (_COPIED_ROW + _COPIED * width))


def gate_resets(node: Node, course: Course, grouped: bool) -> bool:
    """Whether a kernel that reads the resets beats stopping at each."""
    if course.reset is None:
        return False
    state = sum(tensor.numel for tensor in node.states)
    stop = (_GROUP_CALL if grouped else _CALL) + _reloading(node) + _COPIED * state / 2
    return int(np.count_nonzero(course.reset)) * stop > course.size * (
        _GATED_TOKEN + _GATED * state
    )


def threads_for(node: Node, course: Course) -> int:
    """Among which to share out the streams."""
    if course.threads == 1:
        return 1
    token = 2 + _held(node) / 20  # a low estimate: each element is used at least once
    worthwhile = int(course.lengths.sum() * token // _WORTH_A_THREAD)
    return max(1, min(course.threads, len(course.lengths), worthwhile))


def _held(node: Node) -> int:
    return sum(tensor.numel for tensor in (*node.weights, *node.states))


def _reloading(node: Node) -> float:
    return _STREAMED * max(0, _held(node) - _FIRST_CACHE)
