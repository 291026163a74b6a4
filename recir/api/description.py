"""What a recurrence says about itself."""

from __future__ import annotations

import copy
import itertools
import math
from typing import Any, NamedTuple

from recir.api.core import Core
from recir.frontends import language
from recir.ir import Output, Tensor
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


class OutputInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    numel: int
    start: int  # in the row


class Description:
    """The part of `Recurrence` that computes nothing."""

    __slots__ = ("_core",)

    def __init__(self, core: Core) -> None:
        self._core = core

    @property
    def node(self) -> dict[str, Any]:
        """A copy of the node's JSON, with open sizes filled in."""
        return copy.deepcopy(self._core.json)

    @property
    def state(self) -> tuple[StateInfo, ...]:
        initialised = {assignment.target.name for assignment in self._core.node.init}
        return tuple(
            StateInfo(t.name, t.shape, t.numel, t.name in initialised)
            for t in self._core.node.states
        )

    @property
    def weights(self) -> tuple[WeightInfo, ...]:
        return tuple(
            WeightInfo(t.name, t.tensor, t.shape, t.numel) for t in self._core.node.weights
        )

    @property
    def inputs(self) -> tuple[InputInfo, ...]:
        return tuple(InputInfo(t.name, t.value, t.shape, t.numel) for t in self._core.node.inputs)

    @property
    def outputs(self) -> tuple[OutputInfo, ...]:
        """The parts of a row, in order."""
        node = self._core.node
        parts = node.outputs or (Output(node.readout.target.name, node.readout.target.shape),)
        sizes = [math.prod(part.shape) for part in parts]
        starts = itertools.accumulate(sizes, initial=0)
        return tuple(
            OutputInfo(part.name, part.shape, size, start)
            for part, size, start in zip(parts, sizes, starts, strict=False)
        )

    @property
    def input_widths(self) -> tuple[int, ...]:
        return tuple(tensor.numel for tensor in self._core.node.inputs)

    @property
    def out_width(self) -> int:
        return self._core.node.readout.target.numel

    @property
    def exact(self) -> bool:
        """Whether every conforming engine gives these very bits."""
        return self._core.node.rounding_cause is None and not self._core.options.flush_subnormals

    @property
    def flush_subnormals(self) -> bool:
        return self._core.options.flush_subnormals

    @property
    def backend(self) -> str:
        return self._core.options.backend

    @property
    def schedule(self) -> Schedule:
        return self._core.options.schedule

    def shapes(self) -> dict[str, str]:
        """Each tensor's shape in terms of the indices, such as `[batch, T, h*e]`, by local name."""
        node = self._core.node

        def spelled(tensor: Tensor, *leading: str, is_flat: bool = False) -> tuple[str, str]:
            names = [index.name for index in tensor.indices]
            axes = [*leading, *(["*".join(names) or "1"] if is_flat else names)]
            return tensor.name, f"[{', '.join(axes)}]"

        return dict(
            [
                *(spelled(tensor, "batch", "T", is_flat=True) for tensor in node.inputs),
                *(spelled(tensor) for tensor in node.weights),
                *(spelled(tensor, "batch") for tensor in node.states),
                spelled(node.readout.target, "batch", "T", is_flat=True),
            ]
        )

    def slot_errors(self, slot: Any) -> list[str]:
        """Why a document's state slot does not fit this node; empty when it does."""
        return [found.message for found in language.slot_diagnostics(self._core.node, slot)]
