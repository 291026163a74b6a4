"""Keeps Dask from reading a whole recording ahead of the run.

Chunks of time run one by one, so a scheduler's idle threads would load all of the later ones
meanwhile. The tasks that make a late chunk are therefore copied, to wait for an earlier one.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

from dask.blockwise import Blockwise
from dask.core import get_dependencies, istask, subs
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, GraphNode, Task, TaskRef
from dask.utils import key_split


class Pacer:
    def __init__(self, graph: HighLevelGraph, token: str) -> None:
        self.tasks: dict[Hashable, Any] = {}
        self._token = token
        self._keys: dict[Hashable, Hashable] = {}  # of each task met, to its copy's or its own
        # A copy would lose its layer's annotations, and a shuffle finds its tasks by their names.
        self._graph = {
            key: task
            for layer in graph.layers.values()
            if isinstance(layer, Blockwise | MaterializedLayer) and not layer.annotations
            for key, task in layer.items()
        }
        self._known = dict.fromkeys(graph.get_all_external_keys())

    def after(self, gate: Hashable | None, key: Hashable) -> Hashable:
        """A key for the same value. What no earlier call has needed starts only after `gate`."""
        pending = [key]
        while pending:
            current = pending.pop()
            if current in self._keys:
                continue
            needs = self._needs(self._graph.get(current))
            if needs is None or current in needs:
                self._keys[current] = current  # data, or a future, which refers to itself
            elif unmet := [other for other in needs if other not in self._keys]:
                pending += [current, *unmet]
            else:
                self._keys[current] = current if gate is None else self._copy(current, needs, gate)
        return self._keys[key]

    def _needs(self, task: Any) -> Collection[Hashable] | None:
        """The keys that a task needs, or None for plain data. It may be an object or a tuple."""
        if isinstance(task, GraphNode | TaskRef):
            return task.dependencies if isinstance(task, Task | Alias) else None
        needs = set() if task is None else get_dependencies(self._known, task=task)
        return needs if needs or istask(task) else None

    def _copy(self, key: Any, needs: Collection[Hashable], gate: Hashable) -> Hashable:
        copy, task = (f"{key_split(key)}-{self._token}", str(key)), self._graph[key]
        moved = {other: self._keys[other] for other in needs if self._keys[other] != other}
        if isinstance(task, GraphNode):
            self.tasks[copy] = Task(copy, _first, task.substitute(moved), TaskRef(gate))
        else:
            for old, new in moved.items():
                task = subs(task, old, new)
            self.tasks[copy] = _first, task, gate
        return copy


def _first(value: Any, _gate: Any) -> Any:
    return value
