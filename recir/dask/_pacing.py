"""Keeps Dask from reading a whole recording ahead of the run.

Chunks of time run one by one, so a scheduler's idle threads would load all of the later ones
meanwhile. The tasks that make a late chunk are therefore copied, to wait for an earlier one.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from dask._task_spec import convert_legacy_graph
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, Task, TaskRef
from dask.utils import key_split


class Pacer:
    def __init__(self, graph: HighLevelGraph, token: str) -> None:
        self.tasks: list[Task] = []
        self._token = token
        self._keys: dict[Hashable, Hashable] = {}  # of each task met, to its copy's or its own
        # A copy would lose its layer's annotations, and a shuffle finds its tasks by their names.
        plain = {
            key: task
            for layer in graph.layers.values()
            if isinstance(layer, Blockwise | MaterializedLayer) and not layer.annotations
            for key, task in layer.items()
        }
        self._graph = convert_legacy_graph(plain, graph.get_all_external_keys())

    def after(self, gate: Hashable | None, key: Hashable) -> Hashable:
        """A key for the same value. What no earlier call has needed starts only after `gate`."""
        pending = [key]
        while pending:
            current = pending.pop()
            if current in self._keys:
                continue
            task = self._graph.get(current)
            if not isinstance(task, Task | Alias):
                self._keys[current] = current
            elif unmet := [other for other in task.dependencies if other not in self._keys]:
                pending += [current, *unmet]
            else:
                self._keys[current] = current if gate is None else self._copy(current, task, gate)
        return self._keys[key]

    def _copy(self, key: Any, task: Task | Alias, gate: Hashable) -> Hashable:
        copy = f"{key_split(key)}-{self._token}", str(key)
        inner = task.substitute({other: self._keys[other] for other in task.dependencies})
        self.tasks.append(Task(copy, _first, inner, TaskRef(gate)))
        return copy


def _first(value: Any, _gate: Any) -> Any:
    return value
