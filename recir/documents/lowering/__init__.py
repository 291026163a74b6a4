"""From the steps of a document to one node in the dialect, and its weights.

Equal applications become a scan over the layer. Its state is the values that cross
from one application to the next, and its weights and slots are stacked along the layer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from recir.documents.checks.shapes import Form, ListOf, flattened
from recir.documents.lowering.ops import outputs_of
from recir.documents.lowering.runs import Run, runs_of
from recir.documents.lowering.site import ModelBuilder, OpSite, Row, Value, rows_of
from recir.documents.lowering.writer import POSITION, SlotTensor
from recir.documents.signatures import GIVEN_VALUES, KV_OPS
from recir.documents.steps import Step, Unrolled
from recir.formats.source import TensorSource
from recir.formats.stored import StoredTensor
from recir.frontends.language.warnings import QUIET_KEY
from recir.ir import DIALECT, SECOND_DIALECT, Expr, Index, Integer, Node, Op, Ref, Region
from recir.ir.functions import floor, where


class Lowered(NamedTuple):
    node: Node
    weights: dict[str, StoredTensor]
    slots: list[SlotTensor]
    origins: dict[str, str]  # the file's name for each weight that is one whole tensor


def lower_model(unrolled: Unrolled, tensors: TensorSource, vocab: int, ctx: int) -> Lowered:
    """The node's one input is the token's id, and its row is the logits."""
    builder = ModelBuilder(tensors, ctx)
    token, position = builder.input_row("tokens", 1)(0), _count_tokens(builder)
    builder.given = {"tokens": token, "pos": Op("float", position)}
    runs = [[unrolled.embed], *runs_of(unrolled.applications), [unrolled.head]]
    needed_after = [{"logits"}]
    for run in reversed(runs[1:]):
        needed_after.append(_needed_before(run[0], needed_after[-1]))
    values: dict[str, Value] = {}
    for run, needed in zip(runs, reversed(needed_after), strict=True):
        if len(run) == 1:
            _add_steps(builder, builder, run, values)
        else:
            _add_scan(builder, run, values, needed)
    is_id = where(token - floor(token), 0, where(token + 1, vocab - token, 0))  # NaN fails too
    has_room = Op("float", Op("less", position, Integer(ctx)))
    builder.let(builder.name("is_id"), [], is_id, guard=f"an id is not one from 0 to {vocab - 1}")
    builder.let(builder.name("has_room"), [], has_room, guard=f"the model's ctx, {ctx}, is full")
    return _finished(builder, {"logits": values["logits"]}, SECOND_DIALECT)


def lower_step(step: Step, forms: Mapping[str, Form], tensors: TensorSource, ctx: int) -> Lowered:
    """One op alone. The inputs are the values in `forms`, and the row joins the outputs.

    A list has an input, or a part of the row, for each entry.
    """
    builder = ModelBuilder(tensors, ctx)
    if has_cache := step.node.raw["op"] in KV_OPS:
        _count_tokens(builder)
    values: dict[str, Value] = {}
    for name, form in forms.items():
        if isinstance(form, ListOf):
            entries = enumerate(form.widths)
            values[name] = [builder.input_row(f"{name}[{n}]", width or 1) for n, width in entries]
        elif name in GIVEN_VALUES:
            builder.given[name] = builder.input_row(name, 1)(0)
        else:
            values[name] = builder.input_row(name, form or 1)
    _add_steps(builder, builder, [[step]], values)
    outputs = {name: values[name] for name in step.node.outputs}
    return _finished(builder, outputs, SECOND_DIALECT if has_cache else DIALECT)


def _count_tokens(builder: ModelBuilder) -> Expr:
    position = builder.state(builder.name(POSITION))()
    builder.update(POSITION, [], position + Integer(1), is_integer=True)
    return position


def _needed_before(steps: list[Step], needed_after: set[str]) -> set[str]:
    needed = set(needed_after)
    for step in reversed(steps):
        needed.difference_update(step.node.outputs)
        needed.update(step.node.inputs)
    return needed


def _add_steps(builder: ModelBuilder, region: Region, run: Run, values: dict[str, Value]) -> None:
    for iterations in zip(*run, strict=True):
        node = iterations[0].node
        inputs = rows_of(*(values[name] for name in node.inputs if name not in GIVEN_VALUES))
        outputs = outputs_of(OpSite(builder, region, iterations, inputs))
        values.update(zip(node.outputs, outputs, strict=True))


def _add_scan(builder: ModelBuilder, run: Run, values: dict[str, Value], needed: set[str]) -> None:
    """Adds repeated steps as an inner recurrence. `needed` are the values that later steps read."""
    read_first = _needed_before(run[0], set())
    written = {
        name: form
        for step in run[0]
        for name, form in zip(step.node.outputs, step.output_widths, strict=True)
    }
    if not written:
        return
    scan = builder.scan(builder.new_index("l", len(run)))
    # A scan needs a state, even if only the slots outlive it.
    kept = [name for name in written if name in read_first or name in needed]
    carried = {
        name: [builder.name_of("carried", name) for _ in flattened([written[name]])]
        for name in kept or list(written)[:1]
    }
    for name, states in carried.items():
        if name in read_first:
            for state, row in zip(states, rows_of(values[name]), strict=True):
                scan.init(state, *_elements(builder, row))
            values[name] = _held_in(list(map(scan.state, states)), values[name])
    _add_steps(builder, scan, run, values)
    for name, states in carried.items():
        for state, row in zip(states, rows_of(values[name]), strict=True):
            scan.update(state, *_elements(builder, row), "block")
        values[name] = _held_in([Ref(state, (len(run) - 1,)) for state in states], values[name])


def _held_in(tensors: list[Ref], like: Value) -> Value:
    rows = [Row(tensor, row.width) for tensor, row in zip(tensors, rows_of(like), strict=True)]
    return rows if isinstance(like, list) else rows[0]


def _elements(builder: ModelBuilder, value: Row) -> tuple[list[Index], Expr]:
    c = builder.index("c", value.width)
    return [c], value(c)


def _finished(builder: ModelBuilder, outputs: Mapping[str, Value], dialect: str) -> Lowered:
    for name, value in outputs.items():
        for number, row in enumerate(rows_of(value)):
            label = f"{name}[{number}]" if isinstance(value, list) else name
            builder.output(builder.name_of("out", label), *_elements(builder, row), label)
    node = builder.node(dialect, prose={QUIET_KEY: True})
    return Lowered(node, builder.stored, builder.slots, builder.origins)
