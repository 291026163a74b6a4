"""The caller's side of `Layer.vjp`: what is asked for, and the shapes that it comes back in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from recir.api import arguments, sequences
from recir.api.core import Core
from recir.api.state import State
from recir.errors import UsageError
from recir.formats.arrays import as_floats
from recir.formats.tensors import fill
from recir.fpmode import ieee_mode
from recir.runtime.base import Adjoints, Arrays, Pullback


class Gradients(NamedTuple):
    """What a pullback returns. An input that `wrt` left out is None; other tensors are absent."""

    inputs: list[np.ndarray | None]  # in order, as flat rows
    weights: dict[str, np.ndarray]  # by tensor name, in the shape that was bound
    state: dict[str, np.ndarray]  # of the state before the first token


def batch_of(core: Core, inputs: Sequence[Any], offsets: Any) -> int | None:
    """The number of streams in inputs that come without a state to say it."""
    if offsets is not None:
        return len(sequences.checked_offsets(offsets)) - 1
    batch, all_fit = None, True
    for tensor, value in zip(core.node.inputs, inputs, strict=False):
        shape = np.shape(
            value if hasattr(value, "shape") else as_floats(value, "input", core.dtype)
        )
        rows = arguments.row_shapes(tensor)
        if len(shape) < 2 or shape[2:] not in rows:
            all_fit = False
        elif shape not in rows and shape[1:] not in rows:  # it has no other reading
            return shape[0]
        elif shape[1:] != (1,):  # `[T, 1]` is one stream, unless another input says otherwise
            batch = shape[0]
    return batch if all_fit else None


def _checksum(rows: np.ndarray) -> int:
    """A copy would be slower, and would make memory grow with the length of the sequence."""
    return xxhash.xxh3_64_intdigest(rows.data)


class Request:
    def __init__(
        self,
        core: Core,
        application: int,
        bound_shapes: Mapping[str, tuple[int, ...]],
        wrt: Iterable[str] | None,
    ) -> None:
        self._node, self._dtype, self._bound_shapes = core.node, core.dtype, bound_shapes
        self._tensors = {w.name: fill(w.tensor, application) for w in core.node.weights}
        meanings = self._meanings()
        words = arguments.names_among(wrt, "wrt", meanings, "something that has a gradient")
        self.wanted = frozenset(name for word in words for name in meanings[word])

    def _meanings(self) -> dict[str, set[str]]:
        """The local names that each word of `wrt` stands for."""
        node = self._node
        meanings: dict[str, set[str]] = {"inputs": set(), "weights": set(), "state": set()}
        floats = [tensor for tensor in node.states if not tensor.is_integer]
        pairs = [(word, t.name) for t in node.inputs for word in ("inputs", t.name, t.value)]
        pairs += [(word, t.name) for t in floats for word in ("state", t.name)]
        declarations: dict[str, list[str]] = {}
        for name, tensor in self._tensors.items():
            declarations.setdefault(tensor, []).append(name)
        # A tensor's gradient is the sum over all of the declarations that name it.
        for name, tensor in self._tensors.items():
            pairs += [(word, name) for word in ("weights", tensor, *declarations[tensor])]
        for word, name in pairs:
            meanings.setdefault(word, set()).add(name)
        return meanings

    def checked(
        self,
        work: Pullback,
        inputs: Sequence[np.ndarray],
        batch: int | None,
        leading: tuple[int, ...],
        shape: tuple[int, ...],
    ) -> Callable[..., Gradients]:
        """The caller's rows have the axes `leading`, and those of `work` the shape `shape`.

        `inputs` are the arrays that `work` reads, which may be the caller's own memory.
        """
        checksums = list(map(_checksum, inputs))
        node, dtype = self._node, self._dtype
        streams, readout = 1 if batch is None else batch, node.readout.target

        def pullback(dy: Any, dstate: Any = None) -> Gradients:
            """The gradients, given those of the rows and, by name, of the final state."""
            rows = as_floats(dy, "dy", dtype)
            flat = (*leading, readout.numel)
            if not any(rows.shape == leading + row for row in arguments.row_shapes(readout)):
                raise UsageError(f"dy must have the shape {list(flat)}, not {list(rows.shape)}")
            named = dstate.to_dict() if isinstance(dstate, State) else dstate
            given = arguments.state_values(node, {} if named is None else named, batch, dtype)
            given = {name: given[name] for name in given if name not in node.integers}
            final = {n: np.broadcast_to(a, (streams, *a.shape[1:])) for n, a in given.items()}
            for tensor, array, checksum in zip(node.inputs, inputs, checksums, strict=True):
                if _checksum(array) != checksum:
                    raise UsageError(
                        f"the input {tensor.value!r} has changed since the forward pass, and the "
                        "gradients depend on it; pass a copy of an array that is refilled"
                    )
            with ieee_mode(), np.errstate(all="ignore"):
                found = work(rows.reshape(shape), final)
                return self._shaped(found, leading, () if batch is None else (batch,))

        return pullback

    def _shaped(
        self, found: Adjoints, leading: tuple[int, ...], streams: tuple[int, ...]
    ) -> Gradients:
        node, wanted = self._node, self.wanted
        inputs = [
            found.inputs[t.name].reshape(*leading, t.numel) if t.name in wanted else None
            for t in node.inputs
        ]
        weights: Arrays = {}
        for weight in sorted(node.weights, key=lambda tensor: tensor.name):
            if weight.name in wanted:
                name = self._tensors[weight.name]
                gradient = found.weights[weight.name].reshape(self._bound_shapes[name])
                weights[name] = weights[name] + gradient if name in weights else gradient
        state = {
            t.name: found.state[t.name].reshape(streams + t.shape)
            for t in node.states
            if t.name in wanted
        }
        return Gradients(inputs, weights, state)
