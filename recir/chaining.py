"""One layer of several."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from recir.api import preconditions
from recir.api.internal import core_of, stored_weights
from recir.api.layer import Layer
from recir.api.options import Options
from recir.api.recurrence import Recurrence
from recir.errors import UsageError
from recir.formats.tensors import fill
from recir.frontends.language.report import shown
from recir.frontends.language.warnings import QUIET_KEY
from recir.ir import Node
from recir.ir.composition import Member, Span, compose
from recir.runtime.base import Given
from recir.schedule import Schedule


def chain(layers: Iterable[Layer[Recurrence]]) -> Layer[Recurrence]:
    """One layer, and so one kernel, in which each layer's row is the next one's input.

    It gives the bits of the layers run one after another. The state `h` of layer 2 is `l2_h`, and
    its weight `w` is `2.w`.
    """
    members = _checked(layers)
    options = _common_options(members)
    weights: dict[str, Given] = {}
    first_places: dict[int, int] = {}  # a layer that comes twice has its weights once
    links: list[Member] = []
    for number, layer in enumerate(members):
        first = first_places.setdefault(id(layer), number)
        if first == number:
            weights |= {f"{number}.{name}": held for name, held in stored_weights(layer).items()}
        node = core_of(layer).written
        names = {w.tensor: f"{first}.{fill(w.tensor, layer.application)}" for w in node.weights}
        sources = _spans(links[-1].node, node, number) if links else range(len(node.inputs))
        links.append(Member(node, sources, names))
    whole = compose(links, [len(links) - 1], out=links[-1].node.out)
    whole = dataclasses.replace(whole, prose=_prose(whole, members[0]))
    return Layer(Recurrence(whole, options), weights, 0)


def _spans(previous: Node, node: Node, number: int) -> list[Span]:
    """The values of a layer lie side by side in the row of the one before."""
    widths, given = {t.value: t.numel for t in node.inputs}, previous.readout.target.numel
    if sum(widths.values()) != given:
        wanted = " + ".join(f"{width} for {shown(value)}" for value, width in widths.items())
        raise UsageError(
            f"chain: layer {number - 1} gives rows of width {given}, "
            f"but layer {number} takes {wanted}"
        )
    starts = dict(zip(widths, itertools.accumulate(widths.values(), initial=0), strict=False))
    return [Span(number - 1, starts[tensor.value]) for tensor in node.inputs]


def _prose(whole: Node, first: Layer) -> dict[str, Any]:
    """The first layer's preconditions on inputs hold on. All else was judged in the layers."""
    entries = [{**r.entry, "of": f"l0_{r.entry['of']}"} for r in core_of(first).input_ranges]
    if not entries:
        return {QUIET_KEY: True}
    judged = {entry["of"] for entry in entries}
    names = (*(index.name for index in whole.indices), *whole.tensors)
    return {preconditions.KEY: entries, QUIET_KEY: [name for name in names if name not in judged]}


def _checked(layers: object) -> list[Layer[Recurrence]]:
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise UsageError(f"chain takes a list of layers, not {type(layers).__name__}")
    members = list(layers)
    if not members:
        raise UsageError("chain needs at least one layer")
    for number, layer in enumerate(members):
        if not isinstance(layer, Layer):
            hint = "; `bind` makes one of it" if isinstance(layer, Recurrence) else ""
            raise UsageError(f"chain: item {number} is a {type(layer).__name__}, not a Layer{hint}")
    return members


def _common_options(layers: list[Layer[Recurrence]]) -> Options:
    """A schedule names the indices of one node and changes no bit, so it is dropped."""
    every = [core_of(layer).options for layer in layers]
    for number, options in enumerate(every):
        for name in ("backend", "dtype", "flush_subnormals"):
            first, own = getattr(every[0], name), getattr(options, name)
            if own != first:
                raise UsageError(
                    f"chain: layer 0 has {name}={first!r}, but layer {number} has {own!r}; "
                    "compile them alike"
                )
    cache = all(options.cache for options in every)
    return dataclasses.replace(every[0], schedule=Schedule(), cache=cache)
