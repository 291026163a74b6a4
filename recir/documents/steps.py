"""A document as it runs: each node of each application, with its own sizes and tensors.

Following the values through them judges rules 25, 34, 36 and 37.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from recir import ir
from recir.documents import signatures
from recir.documents.checks.shapes import MisfitError, Width, output_widths
from recir.documents.outline import Outline, Placed
from recir.errors import Diagnostic, violation
from recir.formats.source import TensorSource
from recir.formats.tensors import fill, near_names
from recir.frontends import language
from recir.frontends.language.limits import enforce

MAX_STEPS = 1 << 16  # nodes of the block, times its applications


@dataclass(frozen=True)
class Step:
    node: Placed
    application: int
    # Of a recurrence, its weights by local name. Each tensor's name is the one in the file.
    attributes: Mapping[str, Any]
    input_widths: tuple[Width, ...]
    output_widths: tuple[Width, ...]
    recurrence: ir.Node | None = None

    @property
    def structure(self) -> Hashable:
        """Equal for two steps that differ in their floats and their tensors' values alone."""
        values = (*signatures.FLOATS, *signatures.TENSORS, "sizes")
        fixed = (
            () if self.recurrence else (v for k, v in self.attributes.items() if k not in values)
        )
        return self.node.place, *fixed, self.input_widths, self.output_widths


@dataclass(frozen=True)
class Unrolled:
    embed: list[Step]
    applications: list[list[Step]]
    head: list[Step]


def unroll(
    outline: Outline, model: Mapping[str, Any], tensors: TensorSource | None
) -> tuple[Unrolled, list[Diagnostic]]:
    """The steps of a document whose nodes are each sound, and the first fault of each node."""
    count = outline.repeat * max(1, len(outline.block))
    enforce(count, MAX_STEPS, "the block", "nodes in all its applications")
    flow = Flow(model, tensors)
    embed = flow.section(outline.embed)
    if "x" not in flow.widths:
        flow.add(violation(36, 'no node writes "x"', "embed", section="3.5"))
        flow.widths["x"] = None
    applications = [
        [
            flow.step(node, application, outline.tensor_number(node, application))
            for node in outline.block
            if signatures.in_application(node.raw.get("apply", True), application)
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


class Flow:
    """The widths of the values written so far."""

    def __init__(self, model: Mapping[str, Any], tensors: TensorSource | None) -> None:
        self._model, self._tensors = model, tensors
        self._recurrences: dict[str, ir.Node] = {}
        self.widths: dict[str, Width] = dict.fromkeys(signatures.GIVEN_VALUES)
        self.faults: dict[str | None, Diagnostic] = {}  # by place

    def add(self, fault: Diagnostic) -> None:
        self.faults.setdefault(fault.where, fault)

    def section(self, nodes: Iterable[Placed]) -> list[Step]:
        return [self.step(node, 0, 0) for node in nodes]

    def step(self, node: Placed, application: int, number: int) -> Step:
        """`number` fills `{i}`."""
        when = f" in application {application}" if node.place.startswith("block") else ""
        for name in node.inputs:
            if name not in self.widths:
                text = f"nothing has written {name!r}{when}"
                self.add(violation(36, text, node.place, section="3.5"))
        widths = tuple(self.widths.get(name) for name in node.inputs)
        attributes: dict[str, Any] = {}
        results: list[Width] = [None] * len(node.outputs)
        recurrence = None
        if node.is_recurrence:
            recurrence = self._recurrence(node, widths, when)
            attributes = {each.name: fill(each.tensor, number) for each in recurrence.weights}
            results = [recurrence.readout.target.numel]
        elif node.raw["op"] in signatures.SIGNATURES:
            attributes = signatures.attributes_of(node.raw, application)
            self._name_tensors(attributes, number)
            results = self._widths_after(node, attributes, widths, when) or results
        self.widths.update(zip(node.outputs, results, strict=True))
        return Step(node, application, attributes, widths, tuple(results), recurrence)

    def _recurrence(self, node: Placed, widths: tuple[Width, ...], when: str) -> ir.Node:
        if node.place not in self._recurrences:
            self._recurrences[node.place] = language.build(node.bare)
        recurrence = self._recurrences[node.place]
        for position, (declared, width) in enumerate(zip(recurrence.inputs, widths, strict=True)):
            if width not in (None, declared.numel):
                text = f"{declared} has width {declared.numel}, but {declared.value!r} has {width}"
                self.add(violation(34, text + when, f"{node.place}.inputs[{position}]"))
        return recurrence

    def _name_tensors(self, attributes: dict[str, Any], number: int) -> None:
        for key in signatures.TENSORS:
            if attributes.get(key) is not None:
                attributes[key] = fill(attributes[key], number)
        tied, names = attributes.pop("tied_to", None), self._tensors.names if self._tensors else ()
        if tied in names and attributes["weight"] not in names:
            attributes["weight"] = tied

    def _widths_after(
        self, node: Placed, attributes: dict[str, Any], widths: tuple[Width, ...], when: str
    ) -> list[Width] | None:
        op, tensors, stored = node.raw["op"], self._tensors, {}
        for key in signatures.TENSORS:
            if tensors is None or (name := attributes.get(key)) is None:
                continue
            if name in tensors.names:
                stored[key] = tensors.shape(name)
            elif node.place not in self.faults:  # the search for near names is slow
                text = f"needs tensor {name!r}, which {tensors.label} lacks"
                self.add(violation(25, f"{text}; {near_names(name, tensors)}", node.place))
        try:
            return output_widths(op, attributes, widths, stored, self._model)
        except MisfitError as misfit:
            section = signatures.SIGNATURES[op].section
            self.add(violation(37, f"{op}{when}: {misfit}", node.place, section=section))
            return None
