"""Which way of following a course adds least to a plain run. All ways give the same bits."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import numpy as np

from recir.engine.base import Bound
from recir.engine.courses.course import Course
from recir.ir import Node

# Rough nanoseconds. Only their ratios matter.
PYTHON_CALL = 8_000
WINDOW = 60_000  # a window's bookkeeping
_STREAMED = 0.1  # an element of weights or state that comes from beyond the first cache
_FIRST_CACHE = 8192  # elements
_COPIED_ROW, _COPIED = 4, 0.3  # a row, and each of its elements
_MASK_GATE, _RESET_GATE = 0.7, 0.08  # an element of the state


class Way(Enum):
    GATED = "the whole run at once, with the mask as an input"
    PIECES = "each piece where it lies, stream by stream"
    WINDOWS = "copies of the tokens that are taken"


class Choice(NamedTuple):
    way: Way
    gated_resets: bool  # or else the state is written between two pieces


def token_time(node: Node) -> float:
    """A low estimate: each weight and each element of the state is used at least once."""
    return 2 + sum(tensor.numel for tensor in (*node.weights, *node.states)) / 20


def choose(bound: Bound, course: Course, out_width: int, traced: bool) -> Choice:
    node, tokens = bound.engine.node, int(course.lengths.sum())
    state, weights = (sum(t.numel for t in group) for group in (node.states, node.weights))
    taken = tokens if course.mask is None else min(tokens, int(np.count_nonzero(course.mask)))
    resets = 0 if course.reset is None else int(np.count_nonzero(course.reset))
    gating = taken * (0.5 + state * _RESET_GATE) if resets else 0
    widths = [rows.shape[1] for rows in course.rows] + [out_width]
    copying = taken * (_COPIED_ROW * len(widths) + _COPIED * sum(widths))
    costs = {Choice(Way.WINDOWS, resets > 0): WINDOW + copying + gating}
    if not course.packed and not course.reverse and not (traced and course.mask is not None):
        masking = tokens * (2 + state * _MASK_GATE) + (tokens - taken) * token_time(node)
        costs[Choice(Way.GATED, resets > 0)] = gating + (0 if course.mask is None else masking)
    if traced or not bound.groups(len(course.begins)):
        # A new piece goes through the weights and the state once more.
        reloading = _STREAMED * max(0, weights + state - _FIRST_CACHE)
        piece = (PYTHON_CALL if traced else bound.piece_time) + reloading
        cutting = WINDOW / 2 + piece * (taken if course.reverse else course.most_pieces)
        costs[Choice(Way.PIECES, resets > 0)] = cutting + gating
        restart = PYTHON_CALL + reloading + state * _STREAMED
        costs[Choice(Way.PIECES, False)] = cutting + resets * restart
    return min(costs, key=costs.__getitem__)
