"""What the operators compute, on NumPy arrays.

An operator takes only tensors and plain values. So it names its recurrence by a text that holds
the whole node, which also keeps a compiled or exported graph valid in another process.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recir.api.arguments import integer_values
from recir.api.entry import compile
from recir.api.internal import core_of, node_of, step_unvalidated
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.api.sequences import Selection
from recir.api.state import State
from recir.errors import SpecError, UsageError, violation
from recir.formats.tensors import fill
from recir.schedule import Schedule

Arrays = list[np.ndarray]
Pullback = Callable[[np.ndarray, Arrays], Arrays]

# A step of this many streams, with this many weights for each element of a state, gains more from
# packed weights than it loses by comparing them and repacking the state.
_MANY_STREAMS = 8
_WEIGHT_HEAVY = 32


class Call(NamedTuple):
    """An operator's arguments."""

    inputs: Arrays
    weights: Arrays
    state: Arrays  # empty to start from the `init` bodies
    selection: Selection
    threads: int
    owner: Any  # lives as long as the weights do, and so does their packed copy


def describe(rec: Recurrence, application: int) -> str:
    options = dataclasses.asdict(core_of(rec).options)
    if options["dtype"] != "float32":
        raise UsageError("recir.torch computes in float32; compile the node without dtype=")
    return json.dumps({"node": rec.node, "options": options, "application": application})


@functools.lru_cache(maxsize=256)
def program_of(description: str) -> Program:
    parts = json.loads(description)
    options = parts["options"] | {"schedule": Schedule(**parts["options"]["schedule"])}
    # A pickled module of the first release may hold any true or false value here.
    options |= {name: bool(options[name]) for name in ("cache", "flush_subnormals")}
    return Program(compile(parts["node"], **options), parts["application"])


class Program:
    def __init__(self, rec: Recurrence, application: int) -> None:
        self.rec, self._application = rec, application
        names = [fill(weight.tensor, application) for weight in rec.weights]
        self.tensors = list(dict.fromkeys(names))  # tied declarations share one
        self.state_shapes = {record.name: record.shape for record in rec.state}
        self.integers = node_of(rec).integers & self.state_shapes.keys()
        self._declared = [self.tensors.index(name) for name in names]
        self._input_count = len(rec.inputs)
        self._layers: weakref.WeakKeyDictionary[Any, tuple[Layer, Arrays]]
        self._layers = weakref.WeakKeyDictionary()
        weights, state = (sum(t.numel for t in group) for group in (rec.weights, rec.state))
        self._weight_heavy = weights >= _WEIGHT_HEAVY * state

    def split(self, flat: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The inputs, the weights and the state, from a list that has them in that order."""
        inputs, weights = self._input_count, self._input_count + len(self.tensors)
        return flat[:inputs], flat[inputs:weights], flat[weights:]

    def run(self, call: Call) -> Arrays:
        """The rows, then the final state."""
        layer = self._layer(call)
        state = self._state(layer, call)
        rows = layer.run(state, *call.inputs, threads=call.threads, **call.selection._asdict())
        return [rows, *state.to_dict().values()]

    def step(self, call: Call) -> Arrays:
        """Runs one token of `[B, w]` inputs, on the parameters' own memory where that pays."""
        streams = len(call.inputs[0])
        if not call.state or (self._weight_heavy and streams >= _MANY_STREAMS):
            layer = self._layer(call)
            state = self._state(layer, call)
            return [layer.step(state, *call.inputs), *state.to_dict().values()]
        rows = np.empty((streams, self.rec.out_width), np.float32)
        weights = [call.weights[position] for position in self._declared]
        after = [
            integer_values(array, f"state '{name}'") if name in self.integers else array.copy()
            for name, array in zip(self.state_shapes, call.state, strict=True)
        ]
        for n in range(streams):
            step_unvalidated(
                self.rec,
                [x[n] for x in call.inputs],
                weights,
                [s[n : n + 1] for s in after],
                rows[n],
            )
        return [rows, *after]

    def vjp(self, call: Call, wanted: Sequence[bool]) -> tuple[Arrays, Pullback]:
        """What `run` returns, and a function that gives the gradient of each wanted argument.

        That takes the gradients of the rows and of the states that hold floats.
        """
        layer = self._layer(call)
        words = [*(record.decl for record in self.rec.inputs), *self.tensors, *self.state_shapes]
        rows, final, pullback = layer.vjp(
            self._state(layer, call) if call.state else None,
            *call.inputs,
            **call.selection._asdict(),
            threads=call.threads,
            wrt=list(itertools.compress(words, wanted)),
        )

        def gradients(dy: np.ndarray, dstate: Arrays) -> Arrays:
            floats = (name for name in self.state_shapes if name not in self.integers)
            found = pullback(dy, dict(zip(floats, dstate, strict=True)))
            listed: list[Any] = [
                *found.inputs,
                *map(found.weights.get, self.tensors),
                *map(found.state.get, self.state_shapes),
            ]
            return list(itertools.compress(listed, wanted))

        return [rows, *final.to_dict().values()], gradients

    def _state(self, layer: Layer, call: Call) -> State:
        values = dict(zip(self.state_shapes, call.state, strict=False))
        offsets = call.selection.offsets
        return layer.init(values, len(call.inputs[0]) if offsets is None else len(offsets) - 1)

    def _layer(self, call: Call) -> Layer:
        # The bits decide: an edit through `.data` or NumPy moves no version counter.
        bits = [array.ravel().view(np.uint32) for array in call.weights]
        layer, known = self._layers.get(call.owner, (None, []))
        if layer is None or not all(map(np.array_equal, bits, known)):
            layer = Layer(self.rec, self._counted(call.weights), self._application)
            self._layers[call.owner] = layer, [array.copy() for array in bits]
        return layer

    def _counted(self, weights: Arrays) -> dict[str, np.ndarray]:
        for record, position in zip(self.rec.weights, self._declared, strict=True):
            if (size := weights[position].size) != record.numel:
                problem = (
                    f"{record.tensor} needs {record.numel} elements, and its parameter has {size}"
                )
                raise SpecError(violation(34, problem, "weights"))
        return dict(zip(self.tensors, weights, strict=True))
