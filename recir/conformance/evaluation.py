"""Runs a node on the data of a case or of an adapter request, which spell it the same way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from recir.api.entry import compile
from recir.api.layer import Layer
from recir.api.state import State
from recir.conformance.hex_tensors import decode, decode_all, members_of
from recir.errors import UsageError
from recir.formats.tensors import select_weights


class Unsupported(Exception):
    """A case or a request that is not recir's to judge. Its text is the reason."""


class Evaluation:
    def __init__(self, request: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """`options` are those of `recir.compile`."""
        node = request.get("node")
        if not isinstance(node, dict):  # a string must not be taken for a path
            raise UsageError("node must be a JSON object")
        if node.get("op", "recurrence") != "recurrence":
            raise Unsupported(f"recir runs the recurrence op alone, not {node['op']!r}")
        rec = compile(node, **options)
        self.node = rec._ir
        values = decode_all(request.get("inputs"), "inputs")
        for tensor in self.node.inputs:
            if tensor.value not in values:
                raise UsageError(f"inputs lacks {tensor.value!r}")
        self._inputs = [values[tensor.value] for tensor in self.node.inputs]
        weights = decode_all(request.get("weights"), "weights")
        # Not `bind`, which would warn of the odd shapes that cases use on purpose.
        self.layer = Layer(rec, select_weights(self.node, weights), 0)

    def run(self, state: State) -> np.ndarray:
        return self.layer.run(state, *self._inputs)

    def run_by_steps(self, state: State) -> np.ndarray:
        rows = [self.layer.step(state, *token) for token in zip(*self._inputs, strict=True)]
        return np.array(rows).reshape(len(rows), self.node.readout.target.numel).astype(np.float32)

    def gradients(self, out_grad: Any) -> dict[str, np.ndarray]:
        """Those of `sum(out * out_grad)`, by `in` name and by tensor name."""
        pullback = self.layer.vjp(None, *self._inputs, wrt=("inputs", "weights"))[2]
        found = pullback(decode(out_grad, "out_grad"))
        totals: dict[str, np.ndarray] = {}
        for tensor, given, rows in zip(self.node.inputs, self._inputs, found.inputs, strict=True):
            assert rows is not None
            name, gradient = tensor.value, rows.reshape(given.shape)
            with np.errstate(all="ignore"):
                totals[name] = totals[name] + gradient if name in totals else gradient
        for name in totals.keys() & found.weights.keys():
            raise Unsupported(f"{name!r} names an input and a tensor, which share one gradient key")
        return totals | found.weights

    def for_slot(self, by_slot: Any, what: str) -> tuple[str, dict[str, Any]]:
        """The name and the entry of this node's slot. A node that names none takes the only one."""
        entries = members_of(by_slot, what)
        slot = self.node.slot or next(iter(entries), "state")
        if entries and slot not in entries:
            raise UsageError(f"{what} has no entry for the node's slot, {slot!r}")
        return slot, members_of(entries.get(slot), f"{slot!r} of {what}")
