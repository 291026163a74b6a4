"""Advances a state along a course."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from recir.engine.base import Arrays, Bound, Engine, Tokens, Workspace
from recir.engine.courses.costs import Costs
from recir.engine.courses.course import Course
from recir.engine.courses.gating import RESET, gated
from recir.engine.courses.variants import Variant
from recir.ir import Node
from recir.lazy import lazy

_COPIED = 2**20  # elements of rows at a time
_LONG_PIECE = 64  # tokens


class Follower:
    """A layer's way along courses. `engine_for` puts another node on the same backend."""

    def __init__(self, bound: Bound, engine_for: Callable[[Node], Engine], native: bool) -> None:
        self.bound, self._engine_for, self._native = bound, engine_for, native
        self._costs = Costs(bound.engine.node)
        self._walkers: dict[Bound, Any] = {}

    @lazy
    def initial(self) -> np.ndarray | float:
        """What a stream starts and restarts from."""
        return self.bound.initial() if self.bound.engine.node.init else 0.0

    @lazy
    def gated(self) -> Variant:
        """The layer with its resets as one more input."""
        return Variant(self.bound, self._engine_for(gated(self.bound.engine.node)))

    def run(
        self, block: np.ndarray, course: Course, outs: Arrays, traced: bool, workspace: Workspace
    ) -> None:
        """Fills `outs`, `[N, width]` each: the readout's rows, or if `traced` any that it names."""
        node = self.bound.engine.node
        if (course.threads > len(block) and self._divides(course)) or not self._native:
            self._by_plain_runs(block, course, outs, traced, workspace)
            return
        arrays = {t.name: rows for t, rows in zip(node.inputs, course.rows, strict=True)} | outs
        names = list(outs) if traced else None
        grouped = not traced and self.bound.groups(len(block))
        if course.reset is not None and self._costs.gate_resets(course, grouped):
            arrays[RESET.name], ungated = course.restart_rows(), replace(course, reset=None)
            with self.gated.holding(block) as held:
                self._walk(self.gated.bound, held, ungated, arrays, names, None, workspace)
            if course.mask is not None:
                block[course.restarts.trailing] = self.initial
        else:
            initial = self.initial if node.init and course.reset is not None else None
            self._walk(self.bound, block, course, arrays, names, initial, workspace)
        for out in outs.values():
            course.clear_padding(out)

    def _walk(self, bound: Any, *arguments: Any) -> None:
        if bound not in self._walkers:
            from recir.engine.courses.native import Walkers

            self._walkers.setdefault(bound, Walkers(bound, self._costs))
        self._walkers[bound].run(*arguments)

    def _divides(self, course: Course) -> bool:
        """Whether plain runs could put several threads on one stream, and are long enough to."""
        long = course.size >= _LONG_PIECE * (len(course.lengths) + course.reset_count)
        return self._native and long and self.bound.engine.kernels.run.plan.parts > 1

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
                    state[...] = self.initial
                taken = episode if course.mask is None else episode[course.mask[episode]]
                for start in range(0, len(taken), most):
                    self._plain(state, course, taken[start : start + most], outs, traced, workspace)

    def _plain(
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
        if traced:
            self.bound.trace(state, tokens, made, workspace)
        else:
            (rows,) = made.values()
            self.bound.run(state, tokens, rows, workspace)
        for name, rows in () if in_place else made.items():
            outs[name][where] = rows[0]


def clear_padding(rows: np.ndarray, tokens: Tokens) -> None:
    count = tokens.count
    for stream, length in enumerate(tokens.lengths):
        if length < count:
            rows[stream, length:] = 0
