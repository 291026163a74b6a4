"""Advances a state along a course."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from recir.ir import Node
from recir.lazy import lazy
from recir.runtime.base import Arrays, Bound, Engine, Tokens, Workspace
from recir.runtime.masks.costs import Costs
from recir.runtime.masks.course import Course
from recir.runtime.masks.gating import gated
from recir.runtime.masks.variants import Variant

if TYPE_CHECKING:
    from recir.runtime.masks.native import Walkers

_COPIED = 2**20  # elements of rows at a time
_LONG_PIECE = 64  # tokens


class Follower:
    """A layer's way along courses. `engine_for` puts another node on the same backend."""

    def __init__(self, bound: Bound, engine_for: Callable[[Node], Engine], native: bool) -> None:
        self.bound, self._engine_for, self._native = bound, engine_for, native
        self._costs = Costs(bound.engine.node)
        self._walkers: dict[Bound, Walkers] = {}

    @lazy
    def initial(self) -> np.ndarray | None:
        """What a stream starts and restarts from; None if that is zeros."""
        return self.bound.initial() if self.bound.engine.node.init else None

    def restart(self, block: np.ndarray, streams: Any = slice(None)) -> None:
        block[streams] = 0 if self.initial is None else self.initial

    @lazy
    def gated(self) -> Variant:
        """The layer with its resets as one more input."""
        return Variant(self.bound, self._engine_for(gated(self.bound.engine.node)))

    def run(
        self, block: np.ndarray, course: Course, outs: Arrays, traced: bool, workspace: Workspace
    ) -> None:
        """Fills `outs`, `[N, width]` each: the readout's rows, or if `traced` any that it names."""
        if not self._native or (course.threads > len(block) and self._divides(course)):
            self._by_plain_runs(block, course, outs, traced, workspace)
            return
        grouped = not traced and self.bound.groups(len(block))
        if course.reset is not None and self._may_gate and self._costs.gate_resets(course, grouped):
            with self.gated.holding(block) as held:
                self._gated_run(held, course, outs, traced, workspace)
            if course.mask is not None:
                self.restart(block, course.restarts.trailing)
        else:
            self._walk(self.bound, block, course, outs, traced, workspace)
        for out in outs.values():
            course.clear_padding(out)

    def warm(self, streams: int, threads: int) -> None:
        """Compiles all that a call can need for up to so many streams and threads, but a trace."""
        self.restart(self.bound.engine.new_block(1))
        self.bound.warm(streams, threads)
        if self._native:
            self._walkers_of(self.bound).warm(streams)
        if self._may_gate:
            self.gated.bound.warm(streams, threads, runs_only=True)
            self._walkers_of(self.gated.bound).warm(streams)

    @property
    def _may_gate(self) -> bool:
        # A gate would keep a history from moving its origin.
        return self._native and self._costs.may_gate and not self.bound.engine.states.moves

    def _gated_run(
        self, block: np.ndarray, course: Course, outs: Arrays, traced: bool, workspace: Workspace
    ) -> None:
        bound, rows = self.gated.bound, [*course.rows, course.restart_rows()]
        if course.is_rectangle:
            made = {name: course.by_stream(out) for name, out in outs.items()}
            _plain(bound, block, course.tokens(rows), made, traced, workspace)
        else:
            ungated = replace(course, rows=rows, reset=None)
            self._walk(bound, block, ungated, outs, traced, workspace)

    def _walk(
        self,
        bound: Any,
        block: np.ndarray,
        course: Course,
        outs: Arrays,
        traced: bool,
        workspace: Workspace,
    ) -> None:
        initial = None if course.reset is None else self.initial
        with bound.canonical(block) if traced else nullcontext((bound, block)) as (used, held):
            initial = used.initial() if initial is not None and used is not bound else initial
            self._walkers_of(used).run(held, course, outs, traced, initial, workspace)

    def _walkers_of(self, bound: Any) -> Walkers:
        if bound not in self._walkers:
            from recir.runtime.masks.native import Walkers

            self._walkers.setdefault(bound, Walkers(bound, self._costs))
        return self._walkers[bound]

    def _divides(self, course: Course) -> bool:
        """Whether plain runs could put several threads on one stream, and are long enough to."""
        long = course.size >= _LONG_PIECE * (len(course.lengths) + course.reset_count)
        return long and self.bound.most_threads > 1

    def _by_plain_runs(
        self, block: np.ndarray, course: Course, outs: Arrays, traced: bool, workspace: Workspace
    ) -> None:
        """Stream by stream and episode by episode."""
        most = max(1, _COPIED // sum(rows.shape[1] for rows in (*course.rows, *outs.values())))
        for out in outs.values():
            course.clear_gaps(out)
        for stream, (begin, length) in enumerate(zip(course.begins, course.lengths, strict=True)):
            order, state = np.arange(begin, begin + length), block[stream : stream + 1]
            order = order[::-1] if course.reverse else order
            cuts = np.flatnonzero(() if course.reset is None else course.reset[order])
            for number, episode in enumerate(np.split(order, cuts)):
                if number:
                    self.restart(state)
                taken = episode if course.mask is None else episode[course.mask[episode]]
                for start in range(0, len(taken), most):
                    self._take(state, course, taken[start : start + most], outs, traced, workspace)

    def _take(
        self,
        state: np.ndarray,
        course: Course,
        taken: np.ndarray,
        outs: Arrays,
        traced: bool,
        workspace: Workspace,
    ) -> None:
        in_place = taken[-1] - taken[0] == len(taken) - 1
        where = slice(taken[0], taken[-1] + 1) if in_place else taken
        tokens = Tokens([rows[where][None] for rows in course.rows], [len(taken)], course.threads)
        made = {name: out[where][None] for name, out in outs.items()}
        _plain(self.bound, state, tokens, made, traced, workspace)
        for name, rows in () if in_place else made.items():
            outs[name][where] = rows[0]


def _plain(
    bound: Bound,
    block: np.ndarray,
    tokens: Tokens,
    outs: Arrays,
    traced: bool,
    workspace: Workspace,
) -> None:
    if traced:
        bound.trace(block, tokens, outs, workspace)
    else:
        (out,) = outs.values()
        bound.run(block, tokens, out, workspace)
