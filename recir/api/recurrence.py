"""A checked node, ready to run."""

from __future__ import annotations

import os
from collections.abc import Set
from pathlib import Path
from typing import Any

import numpy as np

from recir.api import arguments, exporting, preconditions
from recir.api.buffers import Buffers
from recir.api.core import Core
from recir.api.description import Description
from recir.api.layer import Layer
from recir.api.options import Options
from recir.api.weights import source_for
from recir.errors import UsageError
from recir.formats.tensors import Rename, select_stored, stored_names
from recir.ir import Node


class Recurrence(Description):
    """Immutable, picklable and safe to share between threads. Make one with `recir.compile`."""

    __slots__ = ("__weakref__", "_buffers")

    def __init__(self, source: dict[str, Any] | Node, options: Options) -> None:
        super().__init__(Core(source, options))
        self._buffers = Buffers(self._core)

    def source(self, kernel: str | None = None, *, after: str | None = None) -> str:
        """The generated numba source of `init`, `step` and `run`, or of the one kernel named.

        With `after`, it is that kernel or the step as the named pass leaves it, for people to read.
        """
        from recir.runtime import dumps

        for name, given in ("kernel", kernel), ("after", after):
            if not isinstance(given, str | None):
                raise UsageError(f"{name} must be the name of one, not {type(given).__name__}")
        kernels = self._core.options.kernels_for(self._core.node)
        if after is None:
            return dumps.module(kernels, kernel)
        return dumps.after(kernels, after, kernel or "step")

    def explain(self) -> str:
        """Shapes, class, costs and the schedule, in words."""
        from recir.api.explain import explain

        return explain(self)

    def export(
        self, folder: str | os.PathLike[str], name: str = "op", *, target: str = "native"
    ) -> tuple[Path, ...]:
        """Writes `name.h` and `name.c` for an engine that owns row-major weights and states."""
        return exporting.recurrence_files(self._core, folder, name, target)

    def init(self, weights: Any, state: Any) -> None:
        """Writes the initial state into the caller's arrays, and checks weights as `bind` does."""
        self._buffers.init(weights, state)

    def step(self, inputs: Any, weights: Any, state: Any, out: Any) -> np.ndarray:
        """One token on the caller's row-major arrays: replaces `state`, fills and returns `out`.

        Each group is a list in the order of the records, or a mapping by name.
        """
        self._buffers.step(inputs, weights, state, out)
        return out

    def bind(
        self,
        weights: Any = None,
        application: int = 0,
        *,
        prefix: str = "",
        rename: Rename = None,
    ) -> Layer[Recurrence]:
        """Checks and copies the weights, from a mapping by tensor name or from a file.

        `application` fills `{i}` in the names. A tensor is looked up as `prefix` plus its name, or
        plus what `rename` makes of its name. Weights that break the node's preconditions, that are
        stored transposed, or that are only a part of a torch module, are refused.
        """
        return self._bind(weights, application, prefix, rename, frozenset())

    def _bind(
        self, weights: Any, application: int, prefix: str, rename: Rename, elsewhere: Set[str]
    ) -> Layer[Recurrence]:
        application = arguments.whole_number(application, "application", 0)
        core, source = self._core, source_for(self._core, weights)
        node = core.node
        found = select_stored(node, source, application, prefix, rename)
        stored = stored_names([t.tensor for t in node.weights], application, prefix, rename)
        preconditions.require_weights(node.prose, node, source, stored, application, elsewhere)
        return Layer(self, found, application)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recurrence, (self._core.json, self._core.options)

    def __repr__(self) -> str:
        node = self._core.node
        inputs, state = (", ".join(map(str, group)) for group in (node.inputs, node.states))
        return f"<Recurrence {inputs} -> {node.readout.target}, state {state}>"
