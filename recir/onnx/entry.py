"""The front door: a model and its options in, a layer out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recir.api.entry import compile
from recir.api.layer import Layer
from recir.onnx.importer import imported
from recir.onnx.interface import interface_of
from recir.onnx.model import read_model

Lowered = tuple[dict[str, Any], dict[str, np.ndarray]]


def load(
    path: Any,
    *,
    state: Mapping[str, str] | None = None,
    time: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    constants: Mapping[str, Any] | None = None,
    **options: Any,
) -> Layer:
    """A layer that runs an ONNX model token by token. `options` are those of `recir.compile`.

    Each keyword goes by the names of inputs: `state` gives the output that feeds back into one,
    `time` its time axis, `shapes` its shape, and `constants` a value that it always has.
    """
    node, weights = lower(
        path,
        state=state,
        time=time,
        shapes=shapes,
        constants=constants,
        cache=options.get("cache", True),
    )
    return compile(node, **options).bind(weights)


def lower(
    path: Any,
    *,
    state: Mapping[str, str] | None = None,
    time: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    constants: Mapping[str, Any] | None = None,
    cache: bool = True,
) -> Lowered:
    """The node and its weights."""
    model = read_model(path)
    interface = interface_of(model.graph, state, time, shapes, constants)
    return imported(model, interface, lambda: None)
