"""From the steps of a document to one node in the dialect, and its weights.

Equal applications become an inner recurrence over the layer. Its state is the values that cross
from one application to the next, and its weights and slots are stacked along the layer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from recir.documents.lowering.ops import outputs_of
from recir.documents.lowering.runs import Run, runs_of
from recir.documents.lowering.site import Scope, Site
from recir.documents.lowering.writer import Json, SlotTensor, Tensor, Value, Writer
from recir.documents.signatures import GIVEN_VALUES
from recir.documents.steps import Step, Unrolled
from recir.formats.source import TensorSource
from recir.formats.stored import StoredTensor

# A float32 stops counting at 2^24, so the position is two digits in this base.
POSITION_BASE = 1 << 23
POSITION_STATES = ("position", "position_high")


class Lowered(NamedTuple):
    node: Json
    weights: dict[str, StoredTensor]
    slots: list[SlotTensor]


def lower_model(unrolled: Unrolled, tensors: TensorSource, vocab: int, ctx: int) -> Lowered:
    """The node's one input is the token's id, and its row is the logits.

    From an id out of range on, and past `ctx`, the logits and the position are NaN.
    """
    writer = Writer()
    token = writer.input("tokens", 1)(0)
    low, high = (Tensor(writer.name(name))() for name in POSITION_STATES)
    given = {"tokens": token, "pos": f"{low} + {POSITION_BASE} * {high}"}
    scope = Scope(writer, tensors, given, writer.let)
    runs = [[unrolled.embed], *runs_of(unrolled.applications), [unrolled.head]]
    needed_after = [{"logits"}]
    for run in reversed(runs[1:]):
        needed_after.append(_needed_before(run[0], needed_after[-1]))
    values: dict[str, Value] = {}
    for run, needed in zip(runs, reversed(needed_after), strict=True):
        if len(run) == 1:
            _write(scope, run, values)
        else:
            _write_loop(scope, run, values, needed)
    is_valid = _validity(writer, token, vocab, (low, high), ctx)
    is_last = f"{low} - {POSITION_BASE - 2}"
    writer.update[:0] = [
        f"{low} = {_or_nan(is_valid, f'where({is_last}, 0, {low} + 1)')}",
        f"{high} = where({is_last}, {high} + 1, {high})",
    ]
    return _finished(writer, {"logits": values["logits"]}, is_valid)


def lower_step(step: Step, widths: Mapping[str, int], tensors: TensorSource) -> Lowered:
    """One op alone. The inputs are the values in `widths`, and the row joins the outputs."""
    writer = Writer()
    values = {name: writer.input(name, width) for name, width in widths.items()}
    given = {name: values.pop(name)(0) for name in GIVEN_VALUES if name in values}
    _write(Scope(writer, tensors, given, writer.let), [[step]], values)
    return _finished(writer, {name: values[name] for name in step.node.outputs})


def slot_values(
    slots: Iterable[SlotTensor], states: Mapping[str, np.ndarray], leading: tuple[int, ...] = ()
) -> dict[str, list[dict[str, np.ndarray]]]:
    """A lowered node's states by slot, application and tensor, in the document's shapes."""
    found: dict[str, dict[int, dict[str, np.ndarray]]] = {}
    for each in slots:
        stacked = states[each.state].reshape(*leading, len(each.applications), *each.shape)
        arrays = np.moveaxis(stacked, len(leading), 0)
        for application, array in zip(each.applications, arrays, strict=True):
            found.setdefault(each.slot, {}).setdefault(application, {})[each.name] = array
    return {slot: [held[number] for number in sorted(held)] for slot, held in found.items()}


def _validity(writer: Writer, token: str, vocab: int, position: tuple[str, str], ctx: int) -> str:
    """A read of a new let, which is 1 if the model can take the id at this position, or else 0."""
    high, low = divmod(ctx, POSITION_BASE)
    room = f"({high} - {position[1]}) * {POSITION_BASE} + ({low} - {position[0]})"
    body = f"where({token} - floor({token}), 0, 1)"
    for positive in (room, f"{vocab} - {token}", f"{token} + 1"):  # NaN fails each of these
        body = f"where({positive}, {body}, 0)"
    is_valid = Tensor(writer.name("is_valid"))
    writer.let.append(f"{is_valid()} = {body}")
    return is_valid()


def _or_nan(condition: str, value: str) -> str:
    return f"where({condition}, {value}, 0 / 0)"


def _needed_before(steps: list[Step], needed_after: set[str]) -> set[str]:
    needed = set(needed_after)
    for step in reversed(steps):
        needed.difference_update(step.node.outputs)
        needed.update(step.node.inputs)
    return needed


def _write(scope: Scope, run: Run, values: dict[str, Value]) -> None:
    for turns in zip(*run, strict=True):
        node = turns[0].node
        site = Site(
            scope, turns, [values[name] for name in node.inputs if name not in GIVEN_VALUES]
        )
        values.update(zip(node.outputs, outputs_of(site), strict=True))


def _write_loop(outer: Scope, run: Run, values: dict[str, Value], needed_after: set[str]) -> None:
    writer, read_first = outer.writer, _needed_before(run[0], set())
    written = dict.fromkeys(name for step in run[0] for name in step.node.outputs)
    if not written:
        return
    layer = writer.new_index("l", len(run))
    loop: Json = {"over": layer, "init": [], "let": [], "update": []}
    # An inner recurrence needs a state, even if only the slots outlive it.
    kept = [name for name in written if name in read_first or name in needed_after]
    carried = {name: Tensor(writer.name("carried", name)) for name in kept or list(written)[:1]}
    for name, tensor in carried.items():
        writer.labels[tensor.name] = "block"
        if name in read_first:
            loop["init"].append(_copy(writer, tensor, values[name]))
            values[name] = Value(tensor, values[name].width)
    _write(dataclasses.replace(outer, lets=loop["let"], loop=(layer,)), run, values)
    for name, tensor in carried.items():
        loop["update"].append(_copy(writer, tensor, values[name]))
        values[name] = Value(Tensor(tensor.name, (str(len(run) - 1),)), values[name].width)
    outer.lets.append(loop)


def _copy(writer: Writer, target: Tensor, value: Value) -> str:
    c = writer.index("c", value.width)
    return f"{target(c)} = {value(c)}"


def _finished(writer: Writer, outputs: Mapping[str, Value], is_valid: str | None = None) -> Lowered:
    readout = []
    for name, value in outputs.items():
        target = Tensor(writer.name("out", name))
        writer.labels[target.name] = name
        c = writer.index("c", value.width)
        readout.append(f"{target(c)} = {_or_nan(is_valid, value(c)) if is_valid else value(c)}")
    return Lowered(writer.node(readout), writer.weights, writer.slots)
