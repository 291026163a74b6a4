"""Gradients along a course: those of plain runs over the tokens that are taken.

How the streams are divided decides the order in which a weight's gradient is added up, so no
estimate of cost may change that order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from recir.formats.arrays import aligned_empty
from recir.ir import Node
from recir.runtime.base import Adjoints, Arrays, Pullback, Tokens
from recir.runtime.masks.course import Course
from recir.runtime.masks.forward import Follower
from recir.runtime.masks.windows import Queues, View, Window

_WORTH_A_VIEW = 2**15  # elements in a stream's rows
_MOST_PADDING = 4  # times the course's own rows, in one window


def vjp(
    follower: Follower,
    block: np.ndarray,
    course: Course,
    out: np.ndarray,
    wanted: frozenset[str],
    through_init: bool,
) -> Pullback:
    """As `Bound.vjp`, but rows and their gradients are `[N, width]`."""
    resets = course.reset is not None
    rows = [*course.rows, *([course.restart_rows()] if resets else [])]

    def plain(states: np.ndarray, tokens: Tokens, made: np.ndarray) -> Pullback:
        bound = follower.gated.bound if resets else follower.bound
        with follower.gated.holding(states) if resets else nullcontext(states) as held:
            return bound.vjp(held, tokens, made, wanted, through_init)

    if course.is_rectangle:
        course.clear_padding(out)
        whole = plain(block, course.tokens(rows), course.by_stream(out))
        return lambda dy, dstate: whole(course.by_stream(dy), dstate)

    queues, parts = Queues(course), []
    course.clear_gaps(out)
    windows: list[Window | View] = [
        Window(queues, some) for some in _neighbours(queues.counts, _MOST_PADDING * course.size)
    ]
    node = follower.bound.engine.node
    # One window adds up its streams' gradients in their order, just as they are added up here.
    if len(windows) == 1 and not (through_init and node.init) and _copies_cost_more(node, queues):
        windows = [View(queues, stream) for stream in range(len(block))]
    for window in windows:
        tokens = Tokens(list(map(window.gather, rows)), window.lengths, course.threads)
        staged = window.empty(out)
        parts.append((window, plain(block[window.streams], tokens, staged)))
        window.scatter(staged, out)
    inputs = [tensor for tensor in node.inputs if tensor.name in wanted]

    def pullback(dy: np.ndarray, dstate: Arrays) -> Adjoints:
        found, states = Adjoints(), []
        for tensor in inputs:
            flat = aligned_empty(course.size * tensor.numel, dy.dtype)
            found.inputs[tensor.name] = flat.reshape(course.size, tensor.numel)
            course.clear_gaps(found.inputs[tensor.name])
        for window, part in parts:
            result = part(window.gather(dy), {n: v[window.streams] for n, v in dstate.items()})
            for name, gradient in found.inputs.items():
                window.scatter(result.inputs.pop(name), gradient)
            _add(found.weights, result.weights)
            states.append(result.state)
        found.state = {name: np.concatenate([one[name] for one in states]) for name in states[0]}
        return found

    if resets and len(course.restarts.trailing):
        return _ending_on_resets(follower, block, course.restarts.trailing, wanted, pullback)
    return pullback


def _copies_cost_more(node: Node, queues: Queues) -> bool:
    """Than it does to take the streams one by one where they lie, if that can be done."""
    course, streams = queues.course, len(queues.counts)
    if (
        queues.places is not None
        or course.reverse
        or not streams
        or min(course.threads, streams) > 1
    ):
        return False
    width = sum(tensor.numel for tensor in (*node.inputs, node.readout.target))
    weights = sum(tensor.numel for tensor in node.weights)
    return bool(queues.counts.sum() * width >= streams * (_WORTH_A_VIEW + 4 * weights))


def _neighbours(counts: np.ndarray, room: float) -> Iterator[slice]:
    """All streams at once, unless a few long ones would make the others' padding huge."""
    start, longest = 0, 0
    if len(counts) * counts.max(initial=0) > room:
        for stream, count in enumerate(counts.tolist()):
            longest = max(longest, count)
            if (stream + 1 - start) * longest > room:
                yield slice(start, stream)
                start, longest = stream, count
    yield slice(start, len(counts))


def _ending_on_resets(
    follower: Follower,
    block: np.ndarray,
    streams: np.ndarray,
    wanted: frozenset[str],
    earlier: Pullback,
) -> Pullback:
    """The final state of `streams` is that of a run of no tokens from the `init` bodies."""
    node = follower.bound.engine.node
    tensors = (*node.inputs, node.readout.target)
    *rows, out = (np.empty((len(streams), 0, tensor.numel), block.dtype) for tensor in tensors)
    follower.restart(block, streams)
    last = follower.bound.vjp(block[streams], Tokens(rows, [0] * len(streams)), out, wanted, True)

    def pullback(dy: np.ndarray, dstate: Arrays) -> Adjoints:
        cut_off = {name: value.copy() for name, value in dstate.items()}
        for value in cut_off.values():
            value[streams] = 0
        found = earlier(dy, cut_off)
        _add(found.weights, last(out, {n: value[streams] for n, value in dstate.items()}).weights)
        return found

    return pullback


def _add(totals: Arrays, more: Arrays) -> None:
    for name, gradient in more.items():
        totals[name] = totals[name] + gradient if name in totals else gradient
