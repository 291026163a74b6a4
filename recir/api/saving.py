"""What goes into a checkpoint, and what of one fits a node."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from recir.api.core import Core
from recir.api.migrations import migrated
from recir.errors import CheckpointError, worded
from recir.formats.checkpoint_file import Checkpoint, write_checkpoint
from recir.formats.stored import StoredTensor
from recir.formats.tensors import fill
from recir.runtime.base import Arrays, Given


class LoadReport(NamedTuple):
    """Names of state tensors. One whose shape does not fit is both missing and unused."""

    applied: list[str]
    missing: list[str]
    unused: list[str]


def save(
    path: str | os.PathLike[str],
    core: Core,
    batch: int | None,
    state: Arrays,
    application: int | None = None,
    weights: Mapping[str, Given] | None = None,
    prose: Mapping[str, Any] | None = None,
) -> None:
    """Writes a state, and with `application` and `weights` a layer. `prose` joins the node's."""
    options = core.options
    checkpoint = Checkpoint(
        {**core.json, **(prose or {})},
        core.fingerprint,
        options.flush_subnormals,
        options.dtype,
        batch=batch,
        state=state,
    )
    if application is not None and weights is not None:
        declared = {fill(w.tensor, application): w.shape for w in core.node.weights}
        tensors = {name: tensor.reshape(declared[name]) for name, tensor in weights.items()}
        checkpoint = dataclasses.replace(
            checkpoint,
            application=application,
            weights={name: _unless_narrow(tensor) for name, tensor in tensors.items()},
            bound_shapes={name: list(tensor.shape) for name, tensor in weights.items()},
        )
    write_checkpoint(path, checkpoint)


def _unless_narrow(tensor: Given) -> Given:
    return (
        np.asarray(tensor) if isinstance(tensor, StoredTensor) and tensor.type == "F32" else tensor
    )


def fitted(
    saved: Checkpoint, path: str | os.PathLike[str], core: Core, batch: int | None, strict: bool
) -> tuple[Arrays, LoadReport]:
    """The values of a checkpoint that a state of `batch` streams can take."""
    if saved.fingerprint != core.fingerprint:
        saved = migrated(saved, core.json, core.fingerprint)
    shapes = {tensor.name: tensor.shape for tensor in core.node.states}
    misfits = {name: _misfit(saved, name, shape, batch) for name, shape in shapes.items()}
    for name in (name for name, misfit in misfits.items() if misfit is None):
        if (saved.state[name].dtype.kind == "i") != (name in core.node.integers):
            misfits[name] = (
                f"its state {name!r} holds integers where this node's does not, or floats"
            )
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
        if not problems and saved.fingerprint != core.fingerprint:
            names = ", ".join(map(repr, applied))
            problems = [f"its state {names} has the right shape but belongs to another node"]
        if problems:
            advice = worded(". strict=False applies what matches", "")
            raise CheckpointError(f"{path} does not fit: {'; '.join(problems)}{advice}")
    values = {name: saved.state[name] for name in applied}
    if saved.batch == 1:
        values = {name: array[0] for name, array in values.items()}
    return values, report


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
