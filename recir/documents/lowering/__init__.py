"""From the steps of a document to one node in the dialect, and its weights.

Equal applications become a scan over the layer. Its state is the values that cross
from one application to the next, and its weights and slots are stacked along the layer.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from recir.documents.lowering.ops import outputs_of
from recir.documents.lowering.runs import Run, runs_of
from recir.documents.lowering.site import ModelBuilder, OpSite, Row
from recir.documents.lowering.writer import SlotTensor
from recir.documents.signatures import GIVEN_VALUES
from recir.documents.steps import Step, Unrolled
from recir.formats.source import TensorSource
from recir.formats.stored import StoredTensor
from recir.frontends.language.warnings import QUIET_KEY
from recir.ir import Expr, Index, Node, Ref, Region
from recir.ir.functions import floor, where

# A float32 stops counting at 2^24, so the position is two digits in this base.
POSITION_BASE = 1 << 23
POSITION_STATES = ("position", "position_high")


class Lowered(NamedTuple):
    node: Node
    weights: dict[str, StoredTensor]
    slots: list[SlotTensor]


def lower_model(unrolled: Unrolled, tensors: TensorSource, vocab: int, ctx: int) -> Lowered:
    """The node's one input is the token's id, and its row is the logits.

    From an id out of range on, and past `ctx`, the logits and the position are NaN.
    """
    builder = ModelBuilder(tensors)
    token = builder.input_row("tokens", 1)(0)
    low, high = (builder.state(builder.name(name))() for name in POSITION_STATES)
    builder.given = {"tokens": token, "pos": low + POSITION_BASE * high}
    runs = [[unrolled.embed], *runs_of(unrolled.applications), [unrolled.head]]
    needed_after = [{"logits"}]
    for run in reversed(runs[1:]):
        needed_after.append(_needed_before(run[0], needed_after[-1]))
    values: dict[str, Row] = {}
    for run, needed in zip(runs, reversed(needed_after), strict=True):
        if len(run) == 1:
            _add_steps(builder, builder, run, values)
        else:
            _add_scan(builder, run, values, needed)
    high_ctx, low_ctx = divmod(ctx, POSITION_BASE)
    room = (high_ctx - high) * POSITION_BASE + (low_ctx - low)
    can_take = where(token - floor(token), 0, 1)
    for positive in (room, vocab - token, token + 1):  # NaN fails each of these
        can_take = where(positive, can_take, 0)
    is_valid = builder.let(builder.name("is_valid"), [], can_take)()
    is_last = low - (POSITION_BASE - 2)
    slots, builder.updates = builder.updates, []  # the position comes first among the states
    builder.update(low.tensor, [], where(is_valid, where(is_last, 0, low + 1), math.nan))
    builder.update(high.tensor, [], where(is_last, high + 1, high))
    builder.updates += slots
    return _finished(builder, {"logits": values["logits"]}, is_valid)


def lower_step(step: Step, widths: Mapping[str, int], tensors: TensorSource) -> Lowered:
    """One op alone. The inputs are the values in `widths`, and the row joins the outputs."""
    builder = ModelBuilder(tensors)
    values = {name: builder.input_row(name, width) for name, width in widths.items()}
    builder.given = {name: values.pop(name)(0) for name in GIVEN_VALUES if name in values}
    _add_steps(builder, builder, [[step]], values)
    return _finished(builder, {name: values[name] for name in step.node.outputs})


def _needed_before(steps: list[Step], needed_after: set[str]) -> set[str]:
    needed = set(needed_after)
    for step in reversed(steps):
        needed.difference_update(step.node.outputs)
        needed.update(step.node.inputs)
    return needed


def _add_steps(builder: ModelBuilder, region: Region, run: Run, values: dict[str, Row]) -> None:
    for turns in zip(*run, strict=True):
        node = turns[0].node
        inputs = [values[name] for name in node.inputs if name not in GIVEN_VALUES]
        outputs = outputs_of(OpSite(builder, region, turns, inputs))
        values.update(zip(node.outputs, outputs, strict=True))


def _add_scan(builder: ModelBuilder, run: Run, values: dict[str, Row], needed: set[str]) -> None:
    """`needed` are the values that later steps read."""
    read_first = _needed_before(run[0], set())
    written = dict.fromkeys(name for step in run[0] for name in step.node.outputs)
    if not written:
        return
    scan = builder.scan(builder.new_index("l", len(run)))
    # A scan needs a state, even if only the slots outlive it.
    kept = [name for name in written if name in read_first or name in needed]
    carried = {name: builder.name_of("carried", name) for name in kept or list(written)[:1]}
    for name, state in carried.items():
        if name in read_first:
            scan.init(state, *_elements(builder, values[name]))
            values[name] = Row(scan.state(state), values[name].width)
    _add_steps(builder, scan, run, values)
    for name, state in carried.items():
        scan.update(state, *_elements(builder, values[name]), "block")
        values[name] = Row(Ref(state, (len(run) - 1,)), values[name].width)


def _elements(builder: ModelBuilder, value: Row) -> tuple[list[Index], Expr]:
    c = builder.index("c", value.width)
    return [c], value(c)


def _finished(
    builder: ModelBuilder, outputs: Mapping[str, Row], is_valid: Expr | None = None
) -> Lowered:
    for label, value in outputs.items():
        name, (indices, body) = builder.name_of("out", label), _elements(builder, value)
        builder.output(name, indices, where(is_valid, body, math.nan) if is_valid else body, label)
    return Lowered(builder.node(prose={QUIET_KEY: True}), builder.stored, builder.slots)
