"""Restoring a layer and its state from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from recir.api import saving
from recir.api.entry import compile
from recir.api.internal import core_of
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.api.state import State
from recir.api.weights import source_for
from recir.errors import CheckpointError
from recir.formats.checkpoint_file import Checkpoint, read_checkpoint
from recir.formats.tensors import select_stored


def load_checkpoint(
    path: str | os.PathLike[str], **compile_options: Any
) -> tuple[Layer, State | None]:
    """The layer that `Layer.save` wrote, and its state if one was saved with it.

    A node without updates always gets its initial state.

    `compile_options` are those of `recir.compile`; `flush_subnormals` defaults to the saved one.
    """
    saved = read_checkpoint(path)
    if saved.application is None:
        raise CheckpointError(
            f"{path} holds a state and no layer; read it with `state.load`, "
            "or write it with `layer.save(path, state)`"
        )
    layer = restored(saved, compile_options)
    if not saved.state:  # the state that guards add does not count
        return layer, None if core_of(layer).written.states else layer.init(batch=saved.batch)
    values, _ = saving.fitted(saved, path, core_of(layer), saved.batch, strict=True)
    return layer, layer.init(values, saved.batch)


def restored(saved: Checkpoint, compile_options: dict[str, Any]) -> Layer:
    remembered: dict[str, Any] = {"flush_subnormals": bool(saved.flush_subnormals)}
    if saved.dtype == "float64":
        remembered |= {"backend": "reference", "dtype": saved.dtype}
    recurrence = compile(saved.node, **(remembered | compile_options))
    weights = {name: a.reshape(saved.bound_shapes[name]) for name, a in saved.weights.items()}
    return restored_layer(recurrence, weights, saved.application or 0)


def restored_layer(recurrence: Recurrence, weights: Mapping[str, Any], application: int) -> Layer:
    """Binds weights without testing their preconditions, so that a saved layer always opens."""
    core = core_of(recurrence)
    found = select_stored(core.node, source_for(core, weights), application)
    return Layer(recurrence, found, application)
