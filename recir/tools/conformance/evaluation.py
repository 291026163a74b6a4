"""Runs a node on the data of a case or of an adapter request, which spell it the same way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from recir.api.entry import compile
from recir.api.internal import node_of
from recir.api.layer import Layer
from recir.api.state import State
from recir.documents import token_ids
from recir.documents.lone_op import check_lone_op, lower_lone_op
from recir.documents.lowering.writer import slot_values
from recir.documents.signatures import EXACT_OPS, GIVEN_VALUES
from recir.errors import SpecError, UsageError
from recir.formats.tensors import open_tensors, select_weights
from recir.frontends import language
from recir.tools.conformance.hex_tensors import decode, decode_all, members_of

Arrays = dict[str, np.ndarray]
Options = Mapping[str, Any]  # those of `recir.compile`


class Unsupported(Exception):
    """A case or a request that is not recir's to judge. Its text is the reason."""


def evaluation_of(request: Mapping[str, Any], options: Options) -> Evaluation:
    kind = RecurrenceEvaluation if _is_recurrence(request) else OpEvaluation
    return kind(request, options)


class Evaluation(ABC):
    layer: Layer
    exact: bool
    slot: str | None  # the node's `state`
    output_widths: Mapping[str | None, int]  # in the order of the row; None if `out` is left out
    _inputs: list[np.ndarray]

    @abstractmethod
    def start(self, declaration: Any = None, tensors: Any = None) -> State:
        """A state with the given tensors of the slot, once its declaration is found to fit."""

    @abstractmethod
    def slot_tensors(self, state: State) -> Arrays: ...

    def run(self, state: State) -> np.ndarray:
        return self.layer.run(state, *self._inputs)

    def run_by_steps(self, state: State) -> np.ndarray:
        rows = [self.layer.step(state, *token) for token in zip(*self._inputs, strict=True)]
        return np.array(rows, np.float32).reshape(len(rows), self.layer.recurrence.out_width)

    def outputs(self, rows: np.ndarray) -> dict[str | None, np.ndarray]:
        ends = np.cumsum(list(self.output_widths.values()))
        return dict(zip(self.output_widths, np.split(rows, ends[:-1], axis=1), strict=True))

    def for_slot(self, by_slot: Any, what: str) -> tuple[str, dict[str, Any]]:
        """The name and the entry of this node's slot. A node that names none takes the only one."""
        entries = members_of(by_slot, what)
        slot = self.slot or next(iter(entries), "state")
        if entries and slot not in entries:
            raise UsageError(f"{what} has no entry for the node's slot, {slot!r}")
        return slot, members_of(entries.get(slot), f"{slot!r} of {what}")


class RecurrenceEvaluation(Evaluation):
    def __init__(self, request: Mapping[str, Any], options: Options) -> None:
        if not _is_recurrence(request):
            raise Unsupported(
                f"recir has gradients for recurrence alone, not {request['node']['op']!r}"
            )
        self.node = language.build(request["node"], strict=True)
        self.exact, self.slot = self.node.rounding_cause is None, self.node.slot
        self.output_widths = {self.node.out: self.node.readout.target.numel}
        self._inputs = [_input(request, tensor.value) for tensor in self.node.inputs]
        weights = select_weights(self.node, decode_all(request.get("weights"), "weights"))
        # Not `bind`, which would warn of the odd shapes that cases use on purpose.
        self.layer = Layer(compile(request["node"], **options), weights, 0)

    def start(self, declaration: Any = None, tensors: Any = None) -> State:
        if declaration is not None:
            for fault in language.slot_diagnostics(self.node, declaration):
                raise SpecError(fault)
        return self.layer.init(decode_all(tensors, "the state's tensors"))

    def slot_tensors(self, state: State) -> Arrays:
        return state.to_dict()

    def gradients(self, out_grad: Any) -> Arrays:
        """Those of `sum(out * out_grad)`, by `in` name and by tensor name."""
        pullback = self.layer.vjp(None, *self._inputs, wrt=("inputs", "weights"))[2]
        found = pullback(decode(out_grad, "out_grad"))
        totals: Arrays = {}
        for tensor, given, rows in zip(self.node.inputs, self._inputs, found.inputs, strict=True):
            assert rows is not None
            name, gradient = tensor.value, rows.reshape(given.shape)
            with np.errstate(all="ignore"):
                totals[name] = totals[name] + gradient if name in totals else gradient
        for name in totals.keys() & found.weights.keys():
            raise Unsupported(f"{name!r} names an input and a tensor, which share one gradient key")
        return totals | found.weights


class OpEvaluation(Evaluation):
    """Any other op, lowered as it would be in a document."""

    def __init__(self, request: Mapping[str, Any], options: Options) -> None:
        self._node = node = check_lone_op(request["node"])
        self.exact, self.slot = node.raw["op"] in EXACT_OPS, node.raw.get("state")
        values = {name: _input(request, name) for name in node.inputs if name not in GIVEN_VALUES}
        for name, rows in values.items():
            if rows.ndim != 2 or not rows.shape[1]:
                raise UsageError(f"{name!r} of inputs must be [T, w], not {list(rows.shape)}")
        widths = {name: values[name].shape[1] if name in values else 1 for name in node.inputs}
        tensors = open_tensors(decode_all(request.get("weights"), "weights"))
        step, (lowered, weights, self._slots) = lower_lone_op(node, widths, tensors)
        self.output_widths = dict(zip(node.outputs, step.output_widths, strict=True))  # type: ignore[arg-type]
        for name in widths.keys() - values.keys():
            rows_of_tables = sum(table.shape[0] for table in weights.values())
            values[name] = token_ids.sequences(
                _given(request, name), None, None, rows_of_tables
            ).rows[0]
        self._inputs = [values[name] for name in widths]
        self.layer = compile(lowered, **options).bind(weights)

    def start(self, declaration: Any = None, tensors: Any = None) -> State:
        if declaration is not None and self._slots:
            check_lone_op(self._node.raw, members_of(declaration, "decl"))
        kept = {each.name: each for each in self._slots}
        shapes = {tensor.name: tensor.shape for tensor in node_of(self.layer).states}
        values = {}
        for name, array in decode_all(tensors, "the state's tensors").items():
            if name not in kept or array.size != np.prod(kept[name].shape):
                raise UsageError(
                    f"the slot has no tensor {name!r} of the shape {list(array.shape)}"
                )
            values[kept[name].state] = array.reshape(shapes[kept[name].state])
        return self.layer.init(values)

    def slot_tensors(self, state: State) -> Arrays:
        slots = slot_values(self._slots, state.to_dict())
        return {} if self.slot is None else slots[self.slot][0]


def _is_recurrence(request: Mapping[str, Any]) -> bool:
    if not isinstance(request.get("node"), dict):  # a string must not be taken for a path
        raise UsageError("node must be a JSON object")
    return request["node"].get("op", "recurrence") == "recurrence"


def _given(request: Mapping[str, Any], name: str) -> Any:
    inputs = members_of(request.get("inputs"), "inputs")
    if name not in inputs:
        raise UsageError(f"inputs lacks {name!r}")
    return inputs[name]


def _input(request: Mapping[str, Any], name: str) -> np.ndarray:
    return decode(_given(request, name), f"{name!r} of inputs")
