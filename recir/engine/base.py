"""What the API asks of a backend.

A `block` holds a state, one row a stream, in the backend's own layout. Token rows are always
`[streams, tokens, width]`, weights are keyed by local name, and all arrays are row-major.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from recir.formats.arrays import aligned_zeros
from recir.ir import Node, Tensor

Arrays = dict[str, np.ndarray]

# Runs one token if the arguments can be used exactly as they are, and says whether it did.
Stepper = Callable[[tuple[object, ...], object], bool]


class Runner(NamedTuple):
    """The same for up to `most` tokens. Their number follows the inputs."""

    launch: Stepper
    most: int


def _refuse(inputs: tuple[object, ...], out: object) -> bool:
    return False


class Workspace:
    """Scratch memory, one piece for each thread of a call."""

    def __init__(self) -> None:
        self._pieces: dict[int, np.ndarray] = {}

    def piece(self, thread: int, size: int) -> np.ndarray:
        # A piece is replaced, never resized: a kernel may still be using the old one.
        piece = self._pieces.get(thread)
        if piece is None or piece.size < size:
            piece = self._pieces[thread] = aligned_zeros(size)
        return piece


@dataclass(frozen=True)
class Tokens:
    """The inputs of one call."""

    rows: Sequence[np.ndarray]
    lengths: Sequence[int]
    threads: int = 1

    @property
    def count(self) -> int:
        return self.rows[0].shape[1]


@dataclass
class Adjoints:
    """Gradients by local name: per token for inputs, per stream for the state."""

    inputs: Arrays = field(default_factory=dict)
    weights: Arrays = field(default_factory=dict)
    state: Arrays = field(default_factory=dict)


# From the gradients of the rows and of the final state.
Pullback = Callable[[np.ndarray, Arrays], Adjoints]


class Bound(ABC):
    """A node with its weights."""

    def stepper(self, block: np.ndarray, batch: int | None, workspace: Workspace) -> Stepper:
        return _refuse

    def runner(self, block: np.ndarray, batch: int | None, workspace: Workspace) -> Runner:
        return Runner(_refuse, 0)

    @abstractmethod
    def run(self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace) -> None:
        """Advances `block`. Rows of `out` past a stream's length are left alone."""

    @abstractmethod
    def trace(self, block: np.ndarray, tokens: Tokens, outs: Arrays, workspace: Workspace) -> None:
        """Like `run`, with rows for each let, state or readout that `outs` names."""

    @abstractmethod
    def vjp(
        self,
        block: np.ndarray,
        tokens: Tokens,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> Pullback:
        """Like `run`. The pullback gives at least the gradients of the `wanted` tensors."""


class Engine(ABC):
    """A node on one backend."""

    node: Node
    dtype: np.dtype
    state_size: int  # elements in a row of a block
    state_format: Hashable  # equal for two engines of one node that can share blocks

    def new_block(self, streams: int) -> np.ndarray:
        flat = aligned_zeros(streams * self.state_size, self.dtype)
        return flat.reshape(streams, self.state_size)

    @abstractmethod
    def read_state(self, block: np.ndarray, tensor: Tensor) -> np.ndarray:
        """A copy, `[streams, *shape]`."""

    @abstractmethod
    def write_state(self, block: np.ndarray, tensor: Tensor, value: np.ndarray) -> None:
        """`value` is `[streams, *shape]` or `[1, *shape]`."""

    @abstractmethod
    def initial(self, weights: Arrays) -> np.ndarray:
        """A block of one stream, holding what the `init` bodies give."""

    @abstractmethod
    def bind(self, weights: Arrays) -> Bound:
        """`weights` never change afterwards."""

    @abstractmethod
    def try_step_buffers(self, arrays: tuple[object, ...], out: object) -> bool:
        """A `Stepper` for the caller's inputs, weights and state, in that order."""

    @abstractmethod
    def step_buffers(self, arrays: Sequence[np.ndarray], out: np.ndarray) -> None:
        """The same for flat arrays that are known to be clean and apart."""
