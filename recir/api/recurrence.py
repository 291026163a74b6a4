"""A checked node, ready to run."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from recir import frontend
from recir.api import arguments
from recir.api.buffers import Buffers
from recir.api.core import Core
from recir.api.description import Description
from recir.api.layer import Layer
from recir.api.options import Options
from recir.engine.base import Given
from recir.errors import RecirWarning
from recir.formats.arrays import as_floats
from recir.formats.tensors import Rename, fill, select_stored, stored_names


class Recurrence(Description):
    """Immutable, picklable and safe to share between threads. Make one with `recir.compile`."""

    __slots__ = ("__weakref__", "_buffers")

    def __init__(self, raw: dict[str, Any], options: Options) -> None:
        super().__init__(Core(raw, options))
        self._buffers = Buffers(self._core.engine)

    def source(self, kernel: str | None = None) -> str:
        """The generated numba source of `init`, `step` and `run`, or of the one kernel named."""
        return self._core.options.kernels_for(self._core.node).module(kernel)

    def explain(self) -> str:
        """Shapes, class, costs and the schedule, in words."""
        from recir.api.explain import explain

        return explain(self)

    def init(self, weights: Any, state: Any) -> None:
        """Writes the initial state into the caller's arrays."""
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
        plus what `rename` makes of its name.
        """
        application = arguments.whole_number(application, "application", 0)
        found: Mapping[str, Given]
        found = select_stored(self._core.node, weights, application, prefix, rename)
        if self._core.engine.dtype == np.float64 and isinstance(weights, Mapping):
            # `select_stored` rounds them to float32.
            stored = stored_names(
                [t.tensor for t in self._core.node.weights], application, prefix, rename
            )
            found = {n: as_floats(weights[stored[n]], n, self._core.engine.dtype) for n in found}
        layer = Layer(self, found, application)
        shapes = {t.name: found[fill(t.tensor, application)].shape for t in self._core.node.weights}
        for warning in frontend.stored_shape_warnings(self._core.node, shapes, self._core.json):
            warnings.warn(warning.message, RecirWarning, stacklevel=2)
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        return Recurrence, (self._core.json, self._core.options)

    def __repr__(self) -> str:
        node = self._core.node
        inputs, state = (", ".join(map(str, group)) for group in (node.inputs, node.states))
        return f"<Recurrence {inputs} -> {node.readout.target}, state {state}>"
