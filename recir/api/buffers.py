"""`Recurrence.init` and `Recurrence.step`: the caller owns every array."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from recir.api import arguments
from recir.api.core import Core
from recir.api.guards import require_guards
from recir.api.preconditions import require_weights, weights_checked_by_value
from recir.api.weights import source_for
from recir.errors import SpecError, UsageError, violation
from recir.formats.arrays import as_floats, writable_view
from recir.formats.tensors import fill
from recir.ir import Tensor

_MOST_REMEMBERED = 4096  # sets of weights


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
        # A step that can be refused after it has run works on copies of the state.
        self._is_in_place = not (node.guards or any(t.is_integer for t in node.states))
        by_value = weights_checked_by_value(node)
        self._hashed = [n for n, weight in enumerate(node.weights) if weight.name in by_value]
        self._matrices = [n for n, weight in enumerate(node.weights) if len(weight.shape) > 1]
        self._accepted: set[Hashable] = set()

    def init(self, weights: Any, state: Any) -> None:
        engine, node = self._engine, self._node
        arrays = self._validated_weights(weights)
        views = self._checked_state(self._state.listed(state))
        _refuse_overlap(views)
        block = engine.initial(
            {t.name: a.reshape(t.shape) for t, a in zip(node.weights, arrays, strict=True)}
        )
        self._store(views, [engine.read_state(block, tensor) for tensor in node.states])

    def step(self, inputs: Any, given: Any, state: Any, out: Any, validate: bool = True) -> None:
        """Runs one token. With `validate`, it refuses the weights that `bind` would."""
        inputs = self._inputs.listed(inputs)
        weights = self._weights.listed(given)
        state = self._state.listed(state)
        if validate and (key := self._key(given, weights)) not in self._accepted:
            self._validated_weights(given)
            if len(self._accepted) >= _MOST_REMEMBERED:
                self._accepted.clear()
            if key is not None:
                self._accepted.add(key)
        arrays = (*inputs, *weights, *state)
        if not (self._is_in_place and self._engine.try_step_buffers(arrays, out, self._ranges)):
            self._step_on_copies(inputs, weights, state, out)

    def _step_on_copies(
        self, inputs: Sequence[Any], weights: Sequence[Any], state: Sequence[Any], out: Any
    ) -> None:
        engine, node = self._engine, self._node
        rows = arguments.input_rows(node, inputs, engine.dtype, None, timed=False)
        for bounds in self._ranges:
            bounds.require(rows[bounds.position])
        read = [*(row.ravel() for row in rows), *self._checked_weights(weights)]
        views = self._checked_state(state)
        target = arguments.output_view(out, node.readout.target, (), engine.dtype)
        _refuse_overlap([*views, target])
        copies = [
            arguments.integer_values(view, _title(tensor)).ravel()
            if tensor.is_integer
            else view.flatten().view(engine.dtype)
            for tensor, view in zip(node.states, views, strict=True)
        ]
        row = np.empty(target.size, engine.dtype)
        engine.step_buffers([*read, *copies], row, self._ranges)
        if node.guards:
            require_guards(node, copies[-1], views[-1].ravel())
        self._store(views, copies)
        target[...] = row.reshape(target.shape)

    def _store(self, views: list[np.ndarray], values: list[np.ndarray]) -> None:
        """Writes all of the state, or none of it if a float array would round an integer."""
        for tensor, view, value in zip(self._node.states, views, values, strict=True):
            if tensor.is_integer and view.dtype != np.int64:
                try:
                    as_floats(value, _title(tensor), view.dtype)
                except UsageError:
                    raise UsageError(
                        f"{_title(tensor)} would get an integer that {view.dtype} cannot hold; "
                        "keep it in an int64 array"
                    ) from None
        for view, value in zip(views, values, strict=True):
            view[...] = value.reshape(view.shape)

    def _key(self, given: Any, weights: Sequence[Any]) -> Hashable:
        """All that decides whether these weights are accepted, or None if that is hard to tell."""
        key: list[Any] = [] if given is weights else list(given or ())  # a mapping's names
        try:
            for position in self._matrices:
                key.append(weights[position].shape)
            for position in self._hashed:
                values = as_floats(weights[position], "a weight", self._engine.dtype)
                key.append(xxhash.xxh3_64_intdigest(values.data))
        except (AttributeError, UsageError):
            return None
        return tuple(key)

    def _validated_weights(self, given: Any) -> list[np.ndarray]:
        """Refuses what `bind` would."""
        core, values = self._core, self._weights.listed(given)
        arrays = self._checked_weights(values)
        tensors = {fill(t.tensor, 0): v for t, v in zip(self._node.weights, values, strict=True)}
        others = dict.fromkeys(given) if isinstance(given, Mapping) else {}
        same = {name: name for name in tensors}
        require_weights(core.node.prose, self._node, source_for(core, others | tensors), same, 0)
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
            is_int64 = tensor.is_integer and "int" in str(getattr(value, "dtype", "int"))
            dtype = np.dtype(np.int64) if is_int64 else self._engine.dtype
            view = writable_view(value, _title(tensor), dtype)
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


def _title(state: Tensor) -> str:
    return f"state '{state.name}'"


def _refuse_overlap(views: list[np.ndarray]) -> None:
    if any(np.shares_memory(a, b) for a, b in itertools.combinations(views, 2)):
        raise UsageError("the state tensors and out must not overlap one another")
