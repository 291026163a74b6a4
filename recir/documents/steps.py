"""A document as it runs: each node of each application, with its own sizes and tensors.

Following the values through them checks rules 25, 34, 36, 37 and those on tensors' shapes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from recir import ir
from recir.documents import signatures
from recir.documents.checks.nodes import node_faults
from recir.documents.checks.shapes import Form, flattened, output_widths
from recir.documents.outline import Outline, Placed, is_count
from recir.errors import Diagnostic, LimitError, violation
from recir.formats.source import TensorSource
from recir.formats.stored import Shape
from recir.formats.tensors import fill, near_names
from recir.frontends.language.limits import enforce

MAX_STEPS = 1 << 16  # nodes of the block, times its applications
# Applications differ by their tensors, and a file has those of only so many.
_APPLICATIONS_WITHOUT_TENSORS = 64


@dataclass(frozen=True)
class Step:
    node: Placed
    application: int
    # Of a recurrence, its weights by local name. Each tensor's name is the one in the file.
    attributes: Mapping[str, Any]
    input_widths: tuple[Form, ...]
    output_widths: tuple[Form, ...]
    recurrence: ir.Node | None = None
    tensor_sizes: tuple[int, ...] = ()

    @property
    def structure(self) -> Hashable:
        """Equal for two steps that differ in their floats and their tensors' values alone."""
        values = (*signatures.FLOATS, *signatures.TENSORS, "sizes")
        fixed = (
            () if self.recurrence else (v for k, v in self.attributes.items() if k not in values)
        )
        return self.node.place, *fixed, self.input_widths, self.output_widths, self.tensor_sizes


@dataclass(frozen=True)
class Unrolled:
    embed: list[Step]
    applications: list[list[Step]]
    head: list[Step]


def unroll(
    outline: Outline,
    model: Mapping[str, Any],
    tensors: TensorSource | None,
    recurrences: Mapping[str, ir.Node],
) -> tuple[Unrolled, list[Diagnostic]]:
    """The steps of a document whose nodes are each valid, and the first fault of each node."""
    count = outline.repeat * max(1, len(outline.block))
    enforce(count, MAX_STEPS, "the block", "nodes in all its applications")
    flow = Flow(model, tensors, recurrences)
    embed = flow.section(outline.embed)
    if "x" not in flow.widths:
        flow.add(violation(36, 'no node writes "x"', "embed", section="3.5"))
        flow.widths["x"] = None
    applications = [
        [
            flow.step(node, application, outline.tensor_number(node, application))
            for node in outline.block
            if node.runs_in(application)
        ]
        for application in range(outline.repeat)
    ]
    head = flow.section(outline.head)
    if not any("logits" in node.outputs for node in outline.head):
        flow.add(violation(36, 'no node writes "logits"', "head", section="3.4"))
    elif flow.widths["logits"] not in (None, model["vocab"]):
        text = f"the logits have the width {flow.widths['logits']}, but model.vocab is "
        flow.add(violation(37, text + str(model["vocab"]), "head", section="3.4"))
    return Unrolled(embed, applications, head), list(flow.faults.values())


def width_faults(
    outline: Outline, tensors: TensorSource | None, recurrences: Mapping[str, ir.Node]
) -> list[Diagnostic]:
    """Rule 34 alone, in a document whose other nodes may be faulty or of unknown ops."""
    model = {"d": outline.model_width} if is_count(outline.model_width) else {}
    flow = Flow(model, tensors, recurrences, checks_shapes=False)
    plain = {node.place for node in (*outline.embed, *outline.block) if _is_plain(node, outline)}

    def follow(node: Placed, application: int, number: int) -> None:
        if node.place in plain or (node.place in recurrences and node.runs_in(application)):
            flow.step(node, application, number)
        else:
            flow.widths.update(dict.fromkeys(node.outputs))

    for node in outline.embed:
        follow(node, 0, 0)
    count = len(tensors.names if tensors else ()) + _APPLICATIONS_WITHOUT_TENSORS
    for application in range(min(outline.repeat, count)):
        for node in outline.block:
            follow(node, application, outline.tensor_number(node, application))
    return [fault for fault in flow.faults.values() if fault.rule == 34]


def _is_plain(node: Placed, outline: Outline) -> bool:
    """Whether it is a valid fixed op that runs alike in every application."""
    if node.is_recurrence or node.applied or "apply" in node.raw or signatures.varies(node.raw):
        return False
    with suppress(LimitError):
        return not any(node_faults(node, 1, outline.has_weight_index))
    return False


class Flow:
    """The widths of the values written so far. `recurrences` are checked nodes, by place.

    If it `checks_shapes`, what follows from an op that does not fit has no known width.
    """

    def __init__(
        self,
        model: Mapping[str, Any],
        tensors: TensorSource | None,
        recurrences: Mapping[str, ir.Node],
        checks_shapes: bool = True,
    ) -> None:
        self._model, self._tensors, self._recurrences = model, tensors, recurrences
        self._checks_shapes = checks_shapes
        self._writers: dict[str, Placed] = {}
        self.widths: dict[str, Form] = dict.fromkeys(signatures.GIVEN_VALUES)
        self.faults: dict[str | None, Diagnostic] = {}  # by place

    def add(self, fault: Diagnostic) -> None:
        self.faults.setdefault(fault.where, fault)

    def section(self, nodes: Iterable[Placed]) -> list[Step]:
        return [self.step(node, 0, 0) for node in nodes]

    def step(self, node: Placed, application: int, number: int) -> Step:
        """Checks one application of a node, and follows its widths. `number` fills `{i}`."""
        when = f" in application {application}" if node.place.startswith("block") else ""
        for name in node.inputs:
            if name not in self.widths:
                text = f"nothing has written {name!r}{when}"
                self.add(violation(36, text, node.place, section="3.5"))
        widths = tuple(self.widths.get(name) for name in node.inputs)
        attributes: dict[str, Any] = {}
        results: list[Form] = [None] * len(node.outputs)
        recurrence, stored = None, {}
        if node.is_recurrence:
            recurrence = self._recurrence(node, widths, when)
            attributes = {each.name: fill(each.tensor, number) for each in recurrence.weights}
            results = [recurrence.readout.target.numel] * len(results)
        elif node.raw["op"] in signatures.SIGNATURES:
            attributes = signatures.attributes_of(node.raw, application)
            self._name_tensors(attributes, number)
            if node.raw["op"] == "depth_attend" and len(flattened(widths)) == 1:
                attributes["weight"] = None  # it is not read, and so need not exist
            stored = self._stored_shapes(node, attributes)
            results = self._widths_after(node, attributes, widths, stored, when) or results
        self.widths.update(zip(node.outputs, results, strict=True))
        self._writers.update(dict.fromkeys(node.outputs, node))
        sizes = tuple(map(math.prod, stored.values()))
        return Step(node, application, attributes, widths, tuple(results), recurrence, sizes)

    def _recurrence(self, node: Placed, widths: tuple[Form, ...], when: str) -> ir.Node:
        recurrence = self._recurrences[node.place]
        for position, (declared, width) in enumerate(zip(recurrence.inputs, widths, strict=True)):
            if width not in (None, declared.numel):
                writer = self._writers[declared.value]
                text = (
                    f"{declared} has width {declared.numel}, but {writer.place} "
                    f"({writer.raw['op']}) gives {declared.value!r} the width {width}{when}"
                )
                self.add(violation(34, text, f"{node.place}.inputs[{position}]"))
        return recurrence

    def _name_tensors(self, attributes: dict[str, Any], number: int) -> None:
        for key in signatures.TENSORS:
            if attributes.get(key) is not None:
                attributes[key] = fill(attributes[key], number)
        tied, names = attributes.pop("tied_to", None), self._tensors.names if self._tensors else ()
        if tied in names and attributes["weight"] not in names:
            attributes["weight"] = tied

    def _stored_shapes(self, node: Placed, attributes: dict[str, Any]) -> dict[str, Shape]:
        tensors, stored = self._tensors, {}
        for key in signatures.TENSORS:
            if tensors is None or (name := attributes.get(key)) is None:
                continue
            if name in tensors.names:
                stored[key] = tensors.shape(name)
            elif node.place not in self.faults:  # the search for near names is slow
                text = f"needs tensor {name!r}, which {tensors.label} lacks"
                self.add(violation(25, f"{text}; {near_names(name, tensors)}", node.place))
        return stored

    def _widths_after(
        self,
        node: Placed,
        attributes: dict[str, Any],
        widths: tuple[Form, ...],
        stored: dict[str, Shape],
        when: str,
    ) -> list[Form] | None:
        op = node.raw["op"]
        results, mismatches = output_widths(op, attributes, widths, stored, self._model)
        if mismatches and self._checks_shapes:
            (rule, text), section = mismatches[0], signatures.SIGNATURES[op].section
            self.add(violation(rule, f"{op}{when}: {text}", node.place, section=section))
            return None
        return results
