"""One layer of several."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from recir.api import preconditions
from recir.api.internal import core_of, stored_weights
from recir.api.layer import Layer
from recir.api.options import Options
from recir.api.recurrence import Recurrence
from recir.errors import UsageError
from recir.formats.tensors import fill
from recir.frontends.language.joining import Link, joined
from recir.frontends.language.warnings import QUIET_KEY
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
    links = []
    for number, layer in enumerate(members):
        first = first_places.setdefault(id(layer), number)
        if first == number:
            weights |= {f"{number}.{name}": held for name, held in stored_weights(layer).items()}
        core = core_of(layer)
        names = {
            w.tensor: f"{first}.{fill(w.tensor, layer.application)}" for w in core.node.weights
        }
        links.append(Link(core.json, core.node, names))
    whole = joined(links)
    return Layer(
        Recurrence(whole | _input_conditions(whole, links, members[0]), options), weights, 0
    )


def _input_conditions(whole: dict[str, Any], links: list[Link], first: Layer) -> dict[str, Any]:
    """The prose that holds the chain's inputs to the first layer's preconditions, if it has any."""
    entries = [{**r.entry, "of": f"l0_{r.entry['of']}"} for r in core_of(first).input_ranges]
    if not entries:
        return {}
    tensors = [f"l{n}_{name}" for n, link in enumerate(links) for name in link.node.tensors]
    judged = {entry["of"] for entry in entries}
    quiet = [name for name in (*whole["index"], *tensors) if name not in judged]
    return {preconditions.KEY: entries, QUIET_KEY: quiet}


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
