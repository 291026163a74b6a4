"""What recir's own features may reach behind the public classes. It is not for users.

No module outside `api/` reads a private field of a `Recurrence`, a `Layer` or a `State`.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from recir.api import arguments
from recir.api.core import Core, HasCore, core_of
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.api.state import State
from recir.formats.tensors import Rename
from recir.ir import Node
from recir.runtime.base import Bound, Given, Tokens, Workspace

__all__ = [
    "Core",
    "Memory",
    "bind_beside",
    "bound_of",
    "check_node",
    "check_state",
    "core_of",
    "lent",
    "memory_of",
    "node_of",
    "save_with",
    "step_unvalidated",
    "stored_weights",
    "tokens_for",
    "without_guard_checks",
]


class Memory(NamedTuple):
    """A state's own memory. The block is never replaced, so its address may be kept."""

    block: np.ndarray  # a row for each stream, in the engine's layout
    workspace: Workspace


def node_of(holder: HasCore) -> Node:
    """The IR of a `Recurrence`, a `Layer` or a `State`."""
    return core_of(holder).node


def bind_beside(
    rec: Recurrence, weights: Any, number: int, prefix: str, rename: Rename, elsewhere: Set[str]
) -> Layer:
    """`rec.bind` for one node of a document, whose other nodes read the tensors `elsewhere`."""
    return rec._bind(weights, number, prefix, rename, elsewhere)


def bound_of(layer: Layer) -> Bound:
    """The engine's side of a layer, which holds its weights."""
    return layer._bound


def stored_weights(layer: Layer) -> dict[str, Given]:
    """The weights by tensor name, such that `bind` keeps them in the type they are held in."""
    return layer._weights.stored()


def save_with(layer: Layer, path: Any, state: State | None, prose: dict[str, Any]) -> None:
    """`layer.save`, with further prose in the file's node."""
    layer._save(path, state, prose)


def memory_of(state: State) -> Memory:
    return Memory(state._block, state._workspace)


def lent(state: State, tokens: int) -> AbstractContextManager[State]:
    """Makes several calls, of so many tokens in all, one change of `state`.

    They take the state that this yields, which has the same memory.
    """
    return state._lent(tokens)


def without_guard_checks(layer: Layer) -> Layer:
    """A twin of the layer that does not check its guards, for a caller that has done so."""
    return layer._without_guard_checks()


def step_unvalidated(rec: Recurrence, inputs: Any, weights: Any, state: Any, out: Any) -> None:
    """`rec.step` for weights that are being trained, and so are not held to the preconditions."""
    rec._buffers.step(inputs, weights, state, out, validate=False)


def check_node(layer: Layer, state: Any) -> None:
    """Raises unless the state is of the layer's node, in whatever layout."""
    layer._check_node(state)


def check_state(layer: Layer, state: Any) -> None:
    """Raises unless the layer's kernels can advance the state's block."""
    layer._check(state)


def tokens_for(state: State, inputs: Sequence[Any], timed: bool = True) -> Tokens:
    """The checked and converted inputs of `run`, or of `step` if not `timed`."""
    core = core_of(state)
    rows = arguments.input_rows(core.node, inputs, core.dtype, state.batch, timed)
    return arguments.tokens_of(rows, None, 1)
