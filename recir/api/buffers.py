"""`Recurrence.init` and `Recurrence.step`: the caller owns every array."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from recir.api import arguments
from recir.api.arguments import require_float_states
from recir.api.core import Core
from recir.api.guards import require_guards
from recir.api.preconditions import entries_of, require_weights
from recir.api.weights import source_for
from recir.errors import SpecError, UsageError, violation
from recir.formats.arrays import as_floats, writable_view
from recir.formats.tensors import fill


class Buffers:
    def __init__(self, core: Core) -> None:
        self._core, self._engine, self._ranges = core, core.engine, core.input_ranges
        node = self._node = core.node
        self._inputs = _Group(
            "inputs", [t.name for t in node.inputs], [t.value for t in node.inputs]
        )
        self._weights = _Group(
            "weights",
            [t.name for t in node.weights],
            [t.tensor for t in node.weights],
            [fill(t.tensor, 0) for t in node.weights],
        )
        self._state = _Group("state", [t.name for t in node.states])
        # For each weight that has preconditions: its position, and the arrays that have met them.
        self._judged = [
            (position, _Seen())
            for position, weight in enumerate(node.weights)
            if entries_of(core.node.prose, weight.name)
        ]

    def init(self, weights: Any, state: Any) -> None:
        engine = self._engine
        require_float_states(self._node, "`Recurrence.init`")
        arrays = self._judged_weights(weights)
        views = self._checked_state(self._state.listed(state))
        _refuse_overlap(views)
        named = {
            t.name: a.reshape(t.shape) for t, a in zip(self._node.weights, arrays, strict=True)
        }
        block = engine.initial(named)
        for tensor, view in zip(self._node.states, views, strict=True):
            view[...] = engine.read_state(block, tensor).reshape(view.shape)

    def step(self, inputs: Any, given: Any, state: Any, out: Any, judge: bool = True) -> None:
        """With `judge`, the preconditions are checked on weights that it has not met before."""
        if self._node.integers:
            require_float_states(self._node, "`Recurrence.step`")
        inputs = self._inputs.listed(inputs)
        weights = self._weights.listed(given)
        state = self._state.listed(state)
        engine = self._engine
        for position, seen in self._judged if judge else ():
            if id(weights[position]) not in seen.keys and not seen.has_twin_of(weights[position]):
                self._judged_weights(given)
                break
        if engine.try_step_buffers((*inputs, *weights, *state), out, self._ranges):
            if self._node.guards:
                require_guards(self._node, state[-1].ravel(), False)
            return
        rows = arguments.input_rows(self._node, inputs, engine.dtype, None, timed=False)
        for bounds in self._ranges:
            bounds.require(rows[bounds.position])
        read = [*(row.ravel() for row in rows), *self._checked_weights(weights)]
        written = self._checked_state(state)
        written.append(arguments.output_view(out, self._node.readout.target, (), engine.dtype))
        _refuse_overlap(written)
        copies = [view.flatten().view(engine.dtype) for view in written]
        engine.step_buffers([*read, *copies[:-1]], copies[-1])
        for view, copy in zip(written, copies, strict=True):
            view[...] = copy.reshape(view.shape)
        if self._node.guards:
            require_guards(self._node, copies[-2], False)

    def _judged_weights(self, given: Any) -> list[np.ndarray]:
        """Refuses what `bind` would, and remembers the rest for as long as their memory lives."""
        core, values = self._core, self._weights.listed(given)
        arrays = self._checked_weights(values)
        tensors = {fill(t.tensor, 0): v for t, v in zip(self._node.weights, values, strict=True)}
        others = dict.fromkeys(given) if isinstance(given, Mapping) else {}
        same = {name: name for name in tensors}
        require_weights(core.node.prose, self._node, source_for(core, others | tensors), same, 0)
        for position, seen in self._judged:
            seen.add(values[position])
        return arrays

    def _checked_weights(self, values: Sequence[Any]) -> list[np.ndarray]:
        arrays = []
        for tensor, value in zip(self._node.weights, values, strict=True):
            array = as_floats(value, f"weight {tensor}", self._engine.dtype)
            if array.size != tensor.numel:
                problem = f"{tensor} declares {tensor.numel} elements, but got {array.size}"
                raise SpecError(violation(34, problem, "weights"))
            arrays.append(array.ravel())
        return arrays

    def _checked_state(self, values: Sequence[Any]) -> list[np.ndarray]:
        views = []
        for tensor, value in zip(self._node.states, values, strict=True):
            view = writable_view(value, f"state '{tensor.name}'", self._engine.dtype)
            if view.size != tensor.numel:
                raise UsageError(f"state {tensor} has {tensor.numel} elements, not {view.size}")
            views.append(view)
        return views


class _Group:
    """Arrays given as a list, or as a mapping under the first naming that it covers."""

    def __init__(self, what: str, *namings: list[str]) -> None:
        self._what, self._namings, self._count = what, namings, len(namings[0])

    def listed(self, given: Any) -> Sequence[Any]:
        if isinstance(given, list | tuple) and len(given) == self._count:
            return given
        if given is None and not self._count:
            return ()
        expected = f"{self._what} must be a list or mapping of {self._count} arrays"
        expected += f" ({', '.join(self._namings[0])})"
        if not isinstance(given, Mapping):
            found = len(given) if isinstance(given, list | tuple) else type(given).__name__
            raise UsageError(f"{expected}, not {found}")
        for names in self._namings:
            if all(name in given for name in names):
                return [given[name] for name in names]
        missing = min(([n for n in names if n not in given] for names in self._namings), key=len)
        raise UsageError(f"{expected}; it lacks {', '.join(missing)}")


class _Seen:
    """Arrays by their identity, for as long as they live."""

    def __init__(self) -> None:
        self.keys: dict[object, object] = {}

    def add(self, array: Any) -> None:
        self._keep(id(array), array)
        if isinstance(base := getattr(array, "base", None), np.ndarray):
            self._keep((id(base), array.shape, array.ctypes.data), base)

    def has_twin_of(self, array: Any) -> bool:
        """Whether it has met a view of the same elements. A caller may make one for each call."""
        base = getattr(array, "base", None)
        return (
            isinstance(base, np.ndarray) and (id(base), array.shape, array.ctypes.data) in self.keys
        )

    def _keep(self, key: object, owner: Any) -> None:
        with suppress(TypeError):  # a list has no weak reference, and so is never known again
            self.keys[key] = weakref.ref(owner, partial(self.keys.pop, key))


def _refuse_overlap(views: list[np.ndarray]) -> None:
    if any(np.shares_memory(a, b) for a, b in itertools.combinations(views, 2)):
        raise UsageError("the state tensors and out must not overlap one another")
