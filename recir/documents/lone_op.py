"""One node of any op, outside a document, as the conformance cases have it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recir.documents.checks.nodes import node_faults
from recir.documents.checks.shapes import Form
from recir.documents.checks.slots import declaration_faults, reader_faults
from recir.documents.lowering import Lowered, lower_step
from recir.documents.outline import DeclinedError, Placed
from recir.documents.rules import precedence
from recir.documents.signatures import SIGNATURES
from recir.documents.steps import Flow, Step
from recir.errors import Diagnostic, SpecError
from recir.formats.source import TensorSource


def check_lone_op(raw: dict[str, Any], slot: Any = None) -> Placed:
    """Raises the first fault of a node, as the only application of a block, or of its slot."""
    node, op = Placed("node", raw), raw.get("op")
    if isinstance(op, str) and op not in SIGNATURES:
        raise DeclinedError(f"recir does not run the op {op!r}")
    _raise_first(list(node_faults(node, repeat=1, has_weight_index=False)))
    if raw.get("mask") == "turn_state":
        raise DeclinedError("recir lacks the mask turn_state")
    if isinstance(slot, dict):
        declared = Placed("decl", slot)
        _raise_first(list(declaration_faults(declared, 1)))
        _raise_first(list(reader_faults(node, declared, 1)))
    return node


def lower_lone_op(
    node: Placed, forms: Mapping[str, Form], tensors: TensorSource, ctx: int
) -> tuple[Step, Lowered]:
    """Checks one op outside any model, and translates it to a node.

    `forms` has each value that the node reads, and `ctx` is the length of the sequence.
    """
    flow = Flow({}, tensors, {})
    flow.widths.update(forms)
    step = flow.step(node, 0, 0)
    _raise_first(list(flow.faults.values()))
    return step, lower_step(step, forms, tensors, ctx)


def _raise_first(faults: list[Diagnostic]) -> None:
    if faults:
        raise SpecError(min(faults, key=precedence))
