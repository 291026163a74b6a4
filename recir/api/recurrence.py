"""A checked node, ready to run."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from recir import frontend
from recir.api import arguments
from recir.api.buffers import Buffers
from recir.api.layer import Layer
from recir.api.options import Options
from recir.errors import RecirWarning
from recir.formats.arrays import as_floats
from recir.formats.tensors import Rename, fill, select_weights, stored_names
from recir.ir import Tensor
from recir.schedule import Schedule


class StateInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    numel: int
    init_body: bool


class WeightInfo(NamedTuple):
    decl: str
    tensor: str
    shape: tuple[int, ...]
    numel: int


class InputInfo(NamedTuple):
    decl: str
    value: str
    shape: tuple[int, ...]
    numel: int


class Recurrence:
    """Immutable, picklable and safe to share between threads. Make one with `recir.compile`."""

    __slots__ = (
        "__weakref__",
        "_buffers",
        "_engine",
        "_fingerprint",
        "_ir",
        "_options",
        "_out_width",
        "_raw",
    )

    def __init__(self, raw: dict[str, Any], options: Options) -> None:
        self._raw, self._options = raw, options
        self._ir = frontend.build(raw)
        self._fingerprint = frontend.fingerprint(self._ir)
        self._out_width = self._ir.readout.target.numel
        self._engine = options.engine_for(self._ir, self._fingerprint)
        self._buffers = Buffers(self._engine)

    @property
    def node(self) -> dict[str, Any]:
        """A copy of the node's JSON, with open sizes filled in."""
        return copy.deepcopy(self._raw)

    @property
    def state(self) -> tuple[StateInfo, ...]:
        initialised = {assignment.target.name for assignment in self._ir.init}
        return tuple(
            StateInfo(t.name, t.shape, t.numel, t.name in initialised) for t in self._ir.states
        )

    @property
    def weights(self) -> tuple[WeightInfo, ...]:
        return tuple(WeightInfo(t.name, t.tensor, t.shape, t.numel) for t in self._ir.weights)

    @property
    def inputs(self) -> tuple[InputInfo, ...]:
        return tuple(InputInfo(t.name, t.value, t.shape, t.numel) for t in self._ir.inputs)

    @property
    def input_widths(self) -> tuple[int, ...]:
        return tuple(tensor.numel for tensor in self._ir.inputs)

    @property
    def out_width(self) -> int:
        return self._out_width

    @property
    def exact(self) -> bool:
        """Whether every conforming engine gives these very bits."""
        return self._ir.rounding_cause is None and not self._options.flush_subnormals

    @property
    def flush_subnormals(self) -> bool:
        return self._options.flush_subnormals

    @property
    def backend(self) -> str:
        return self._options.backend

    @property
    def schedule(self) -> Schedule:
        return self._options.schedule

    def shapes(self) -> dict[str, str]:
        """Each tensor's shape in terms of the indices, such as `[batch, T, h*e]`, by local name."""
        node = self._ir

        def spelled(tensor: Tensor, before: str, between: str) -> tuple[str, str]:
            return tensor.name, f"[{before}{between.join(i.name for i in tensor.indices)}]"

        return dict(
            [
                *(spelled(tensor, "batch, T, ", "*") for tensor in node.inputs),
                *(spelled(tensor, "", ", ") for tensor in node.weights),
                *(spelled(tensor, "batch, ", ", ") for tensor in node.states),
                spelled(node.readout.target, "batch, T, ", "*"),
            ]
        )

    def slot_errors(self, slot: Any) -> list[str]:
        """Why a document's state slot does not fit this node; empty when it does."""
        return [found.message for found in frontend.slot_diagnostics(self._ir, slot)]

    def source(self, kernel: str | None = None) -> str:
        """The generated numba source of `init`, `step` and `run`, or of the one kernel named."""
        return self._options.kernels_for(self._ir).module(kernel)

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
    ) -> Layer:
        """Checks and copies the weights, from a mapping by tensor name or from a file.

        `application` fills `{i}` in the names. A tensor is looked up as `prefix` plus its name, or
        plus what `rename` makes of its name.
        """
        application = arguments.whole_number(application, "application", 0)
        found = select_weights(self._ir, weights, application, prefix, rename)
        if self._engine.dtype == np.float64 and isinstance(weights, Mapping):
            # `select_weights` has rounded them to float32.
            stored = stored_names([t.tensor for t in self._ir.weights], application, prefix, rename)
            found = {n: as_floats(weights[stored[n]], n, self._engine.dtype) for n in found}
        layer = Layer(self, found, application)
        shapes = {t.name: found[fill(t.tensor, application)].shape for t in self._ir.weights}
        for warning in frontend.stored_shape_warnings(self._ir, shapes, self._raw):
            warnings.warn(warning.message, RecirWarning, stacklevel=2)
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        return Recurrence, (self._raw, self._options)

    def __repr__(self) -> str:
        node = self._ir
        inputs, state = (", ".join(map(str, group)) for group in (node.inputs, node.states))
        return f"<Recurrence {inputs} -> {node.readout.target}, state {state}>"
