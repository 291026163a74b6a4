"""Gradients along a course: those of a plain run over copies of the tokens that are taken."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from recir.engine.base import Adjoints, Arrays, Pullback, Tokens
from recir.engine.courses.course import Course
from recir.engine.courses.forward import Follower, clear_padding
from recir.engine.courses.windows import Queues, Window
from recir.formats.arrays import aligned_empty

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
    node, resets = follower.bound.engine.node, course.reset is not None
    bound = follower.gated.bound if resets else follower.bound
    holding = follower.gated.holding if resets else nullcontext
    rows = [*course.rows, *([course.restart_rows()] if resets else [])]
    if not course.packed and course.mask is None and not course.reverse:
        shaped = [course.by_stream(flat) for flat in (*rows, out)]
        tokens = Tokens(shaped[:-1], course.lengths.tolist(), course.threads)
        clear_padding(shaped[-1], tokens)
        with holding(block) as held:
            whole = bound.vjp(held, tokens, shaped[-1], wanted, through_init)
        return lambda dy, dstate: whole(course.by_stream(dy), dstate)

    queues, parts = Queues(course), []
    course.clear_gaps(out)
    for some in _neighbours(queues.counts, _MOST_PADDING * course.size):
        window = Window(queues, some)
        tokens = Tokens(list(map(window.gather, rows)), window.lengths, course.threads)
        staged = window.empty(out)
        with holding(block[some]) as held:
            parts.append((some, window, bound.vjp(held, tokens, staged, wanted, through_init)))
        window.scatter(staged, out)
    trailing = course.restarts.trailing if resets else np.empty(0, np.int64)
    if len(trailing):
        block[trailing] = follower.initial
        parts_of_init = _through_init(follower, block[trailing], wanted)

    def pullback(dy: np.ndarray, dstate: Arrays) -> Adjoints:
        found = Adjoints()
        for tensor, flat in zip(node.inputs, course.rows, strict=True):
            if tensor.name in wanted:
                found.inputs[tensor.name] = aligned_empty(flat.size, flat.dtype).reshape(flat.shape)
                course.clear_gaps(found.inputs[tensor.name])
        kept = {name: value.copy() for name, value in dstate.items()} if len(trailing) else dstate
        for value in kept.values() if len(trailing) else ():
            value[trailing] = 0
        results = []
        for some, window, part in parts:
            result = part(window.gather(dy), {name: value[some] for name, value in kept.items()})
            for name, gradient in found.inputs.items():
                window.scatter(result.inputs.pop(name), gradient)
            _add(found.weights, result.weights)
            results.append(result.state)
        found.state = {name: np.concatenate([r[name] for r in results]) for name in results[0]}
        if len(trailing):
            no_rows = np.empty((len(trailing), 0, dy.shape[1]), dy.dtype)
            final = {name: value[trailing] for name, value in dstate.items()}
            _add(found.weights, parts_of_init(no_rows, final).weights)
        return found

    return pullback


def _neighbours(counts: np.ndarray, room: int) -> Iterator[slice]:
    """All streams at once, unless a few long ones would make the others' padding huge."""
    start, longest = 0, 0
    if len(counts) * counts.max(initial=0) > room:
        for stream, count in enumerate(counts.tolist()):
            longest = max(longest, count)
            if (stream + 1 - start) * longest > room:
                yield slice(start, stream)
                start, longest = stream, count
    yield slice(start, len(counts))


def _through_init(follower: Follower, block: np.ndarray, wanted: frozenset[str]) -> Pullback:
    """A run of no tokens from the `init` bodies, for streams that end on a reset."""
    node = follower.bound.engine.node
    tensors = (*node.inputs, node.readout.target)
    *rows, out = (np.empty((len(block), 0, tensor.numel), block.dtype) for tensor in tensors)
    return follower.bound.vjp(block, Tokens(rows, [0] * len(block)), out, wanted, True)


def _add(totals: Arrays, more: Arrays) -> None:
    for name, gradient in more.items():
        totals[name] = totals[name] + gradient if name in totals else gradient
