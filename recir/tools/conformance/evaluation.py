"""Runs a node on the data of a case or of an adapter request, which spell it the same way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from recir.api.entry import compile
from recir.api.internal import node_of
from recir.api.layer import Layer
from recir.api.state import State
from recir.documents import token_ids
from recir.documents.checks.shapes import Form, ListOf, flattened
from recir.documents.lone_op import check_lone_op, lower_lone_op
from recir.documents.lowering.writer import slot_values
from recir.documents.signatures import EXACT_OPS, GIVEN_VALUES
from recir.errors import SpecError, UsageError
from recir.formats.tensors import open_tensors, select_weights
from recir.frontends import language
from recir.frontends.language.limits import MAX_INDEX_SIZE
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
    output_widths: Mapping[Any, Form]  # in the order of the row; None if `out` is left out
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

    def outputs(self, rows: np.ndarray) -> dict[str | None, Any]:
        """An array for each, or a list of them."""
        ends = np.cumsum(np.array(flattened(list(self.output_widths.values()))))
        parts = iter(np.split(rows, ends[:-1], axis=1))
        return {
            name: [next(parts) for _ in form.widths] if isinstance(form, ListOf) else next(parts)
            for name, form in self.output_widths.items()
        }

    def gradients(self, out_grad: Any) -> Arrays:
        """The gradients of `sum(out * out_grad)`, by `in` name and by tensor name."""
        pullback = self.layer.vjp(None, *self._inputs, wrt=("inputs", "weights"))[2]
        found = pullback(decode(out_grad, "out_grad"))
        given = zip(node_of(self.layer).inputs, self._inputs, found.inputs, strict=True)
        inputs = _totals((t.value, np.reshape(rows, own.shape)) for t, own, rows in given)  # type: ignore[arg-type]
        weights = _totals(self.weight_gradients(found.weights))
        for name in inputs.keys() & weights.keys():
            raise Unsupported(f"{name!r} names an input and a tensor, which share one gradient key")
        return inputs | weights

    def weight_gradients(self, found: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        """The layer's, by the request's names for the tensors."""
        return iter(found.items())

    def for_slot(self, by_slot: Any, what: str) -> tuple[str, dict[str, Any]]:
        """The name and the entry of this node's slot. A node that names none takes the only one."""
        entries = members_of(by_slot, what)
        slot = self.slot or next(iter(entries), "state")
        if entries and slot not in entries:
            raise UsageError(f"{what} has no entry for the node's slot, {slot!r}")
        return slot, members_of(entries.get(slot), f"{slot!r} of {what}")


class RecurrenceEvaluation(Evaluation):
    def __init__(self, request: Mapping[str, Any], options: Options) -> None:
        self.node = language.build(request["node"], strict=True)
        self.exact, self.slot = self.node.rounding_cause is None, self.node.slot
        self.output_widths = {self.node.out: self.node.readout.target.numel}
        self._inputs = [_input(request, tensor.value) for tensor in self.node.inputs]
        weights = select_weights(self.node, decode_all(request.get("weights"), "weights"))
        # Not `bind`, which refuses some shapes that IR_SPEC allows.
        self.layer = Layer(compile(request["node"], **options), weights, 0)

    def start(self, declaration: Any = None, tensors: Any = None) -> State:
        if declaration is not None:
            for fault in language.slot_diagnostics(self.node, declaration):
                raise SpecError(fault)
        return self.layer.init(decode_all(tensors, "the state's tensors"))

    def slot_tensors(self, state: State) -> Arrays:
        return state.to_dict()


class OpEvaluation(Evaluation):
    """Any other op, lowered as it would be in a document."""

    def __init__(self, request: Mapping[str, Any], options: Options) -> None:
        self._node = node = check_lone_op(request["node"])
        op, names = node.raw["op"], dict.fromkeys(node.inputs)
        self.exact, self.slot = op in EXACT_OPS, node.raw.get("state")
        values = {name: _matrices(request, name) for name in names if name not in GIVEN_VALUES}
        forms: dict[str, Form] = dict.fromkeys(names, 1)
        for name, entries in values.items():
            widths = tuple(rows.shape[1] for rows in entries)
            forms[name] = ListOf(widths) if isinstance(_given(request, name), list) else widths[0]
        length = max((len(entries[0]) for entries in values.values()), default=0)
        tensors = open_tensors(decode_all(request.get("weights"), "weights"))
        if op == "rope":
            values["pos"] = [_counts(request, "pos", MAX_INDEX_SIZE)]
            length = int(values["pos"][0].max(initial=0)) + 1
        step, lowered = lower_lone_op(node, forms, tensors, max(length, 1))
        for name in names.keys() - values.keys():
            values[name] = [
                _counts(request, name, sum(t.shape[0] for t in lowered.weights.values()))
            ]
        self.output_widths = dict(zip(node.outputs, step.output_widths, strict=True))
        self._inputs = [rows for name in names for rows in values[name]]
        self._slots, self._shapes = lowered.slots, {n: tensors.shape(n) for n in tensors.names}
        self._origins = lowered.origins
        self.layer = Layer(compile(lowered.node, **options), lowered.weights, 0)

    def weight_gradients(self, found: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        for local, name in self._origins.items():
            yield name, found[local].reshape(self._shapes[name])

    def start(self, declaration: Any = None, tensors: Any = None) -> State:
        if declaration is not None and self.slot is not None:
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
        return slots[self.slot][0] if self.slot and slots else {}


def _totals(gradients: Iterable[tuple[str, np.ndarray]]) -> Arrays:
    totals: Arrays = {}
    with np.errstate(all="ignore"):
        for name, gradient in gradients:
            totals[name] = totals[name] + gradient if name in totals else gradient
    return totals


def _is_recurrence(request: Mapping[str, Any]) -> bool:
    if not isinstance(request.get("node"), dict):  # a string must not be taken for a path
        raise UsageError("node must be a JSON object")
    return request["node"].get("op", "recurrence") == "recurrence"


def _matrices(request: Mapping[str, Any], name: str) -> list[np.ndarray]:
    """An input, or the entries of one that is a list."""
    given, what = _given(request, name), f"{name!r} of inputs"
    entries = [decode(each, what) for each in (given if type(given) is list and given else [given])]
    for rows in entries:
        if rows.ndim != 2 or not rows.shape[1]:
            raise UsageError(f"{what} must be [T, w], not {list(rows.shape)}")
    return entries


def _counts(request: Mapping[str, Any], name: str, limit: int) -> np.ndarray:
    return token_ids.sequences(_given(request, name), None, None, limit).rows[0]


def _given(request: Mapping[str, Any], name: str) -> Any:
    inputs = members_of(request.get("inputs"), "inputs")
    if name not in inputs:
        raise UsageError(f"inputs lacks {name!r}")
    return inputs[name]


def _input(request: Mapping[str, Any], name: str) -> np.ndarray:
    return decode(_given(request, name), f"{name!r} of inputs")
