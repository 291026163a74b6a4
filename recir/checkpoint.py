"""Saving and restoring states and layers."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np

from recir import frontend
from recir.api.entry import compile
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.api.state import State
from recir.errors import CheckpointError, SpecError, UsageError
from recir.formats.checkpoint_file import Checkpoint, read_checkpoint, write_checkpoint
from recir.formats.tensors import fill


class LoadReport(NamedTuple):
    """Names of state tensors. One whose shape does not fit is both missing and unused."""

    applied: list[str]
    missing: list[str]
    unused: list[str]


def save_state(state: State, path: str | os.PathLike[str]) -> None:
    write_checkpoint(path, _checkpoint_of(state.recurrence, state))


def save_layer(layer: Layer, path: str | os.PathLike[str], state: State | None = None) -> None:
    recurrence = layer.recurrence
    if not isinstance(state, State | None):
        raise UsageError(f"expected a State from `layer.init()`, not {type(state).__name__}")
    if state is not None and state.recurrence._fingerprint != recurrence._fingerprint:
        raise UsageError("this state belongs to another recurrence")
    declared = {fill(w.tensor, layer.application): w.shape for w in recurrence.weights}
    checkpoint = dataclasses.replace(
        _checkpoint_of(recurrence, state),
        application=layer.application,
        weights={name: array.reshape(declared[name]) for name, array in layer.weights.items()},
        bound_shapes={name: list(array.shape) for name, array in layer.weights.items()},
    )
    write_checkpoint(path, checkpoint)


def load_state(state: State, path: str | os.PathLike[str], strict: bool = True) -> LoadReport:
    """Writes to `state` only once the whole file has been checked."""
    return _restore(state, read_checkpoint(path), path, strict)


def load_checkpoint(
    path: str | os.PathLike[str], **compile_options: Any
) -> tuple[Layer, State | None]:
    """The layer that `Layer.save` wrote, and its state if one was saved with it.

    `compile_options` are those of `recir.compile`; `flush_subnormals` defaults to the saved one.
    """
    saved = read_checkpoint(path)
    if saved.application is None:
        raise CheckpointError(
            f"{path} holds a state and no layer; read it with `state.load`, "
            "or write it with `layer.save(path, state)`"
        )
    remembered: dict[str, Any] = {"flush_subnormals": saved.flush_subnormals}
    if saved.dtype == "float64":
        remembered |= {"backend": "reference", "dtype": saved.dtype}
    recurrence = compile(saved.node, **(remembered | compile_options))
    weights = {name: a.reshape(saved.bound_shapes[name]) for name, a in saved.weights.items()}
    layer = recurrence.bind(weights, saved.application)
    if not saved.state:
        return layer, None
    state = State(recurrence, saved.batch)
    _restore(state, saved, path, strict=True)
    return layer, state


def _checkpoint_of(recurrence: Recurrence, state: State | None) -> Checkpoint:
    return Checkpoint(
        node=recurrence.node,
        fingerprint=recurrence._fingerprint,
        flush_subnormals=recurrence.flush_subnormals,
        dtype=recurrence._options.dtype,
        batch=None if state is None else state.batch,
        state={} if state is None else state.to_dict(),
    )


def _restore(
    state: State, saved: Checkpoint, path: str | os.PathLike[str], strict: bool
) -> LoadReport:
    shapes = {tensor.name: tensor.shape for tensor in state.recurrence.state}
    misfits = {name: _misfit(saved, name, shape, state.batch) for name, shape in shapes.items()}
    applied = [name for name, misfit in misfits.items() if misfit is None]
    report = LoadReport(
        applied,
        missing=[name for name in shapes if name not in applied],
        unused=[name for name in saved.state if name not in applied],
    )
    if strict:
        problems = [misfit for misfit in misfits.values() if misfit is not None]
        problems += [
            f"its state {name!r} is not in this node" for name in saved.state if name not in shapes
        ]
        if not problems and not _same_node(saved, state.recurrence):
            names = ", ".join(map(repr, applied))
            problems = [f"its state {names} has the right shape but belongs to another node"]
        if problems:
            raise CheckpointError(
                f"{path} does not fit: {'; '.join(problems)}. strict=False applies what matches"
            )
    values: dict[str, np.ndarray] = {name: saved.state[name] for name in applied}
    if saved.batch == 1:
        values = {name: array[0] for name, array in values.items()}
    state._assign(values)
    return report


def _misfit(saved: Checkpoint, name: str, shape: tuple[int, ...], batch: int | None) -> str | None:
    if name not in saved.state:
        return f"it lacks the state {name!r}"
    stored = saved.state[name].shape[saved.batch is not None :]
    if stored != shape:
        return f"its state {name!r} is {list(stored)}, and this node's is {list(shape)}"
    if saved.batch not in (None, 1, batch):
        streams = 1 if batch is None else batch
        return f"its state {name!r} has {saved.batch} streams, and this one has {streams}"
    return None


def _same_node(saved: Checkpoint, recurrence: Recurrence) -> bool:
    if saved.fingerprint == recurrence._fingerprint:
        return True
    try:
        # The recir that wrote the file may have computed fingerprints in another way.
        return frontend.fingerprint(frontend.build(saved.node)) == recurrence._fingerprint
    except SpecError:
        return False
