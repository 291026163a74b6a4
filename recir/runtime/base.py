"""What the API asks of a backend.

A `block` holds a state, one row a stream, in the backend's own layout. Token rows are always
`[streams, tokens, width]`, weights are keyed by local name, and all arrays are row-major.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from recir.formats.arrays import aligned_zeros
from recir.formats.stored import StoredTensor
from recir.ir import Node, Tensor
from recir.lazy import lazy
from recir.runtime.state_lock import StateLock

_DISCARDED = 2**22  # elements of rows that nobody wants, at a time

Arrays = dict[str, np.ndarray]
# A weight on its way in or out. One for a float32 engine always comes in as a `StoredTensor`.
Given = StoredTensor | np.ndarray

# Each starts with an input's position, and the least and the most that its elements may be.
Ranges = Sequence[tuple[Any, ...]]

# Runs one token if the arguments can be used exactly as they are, and says whether it did.
Stepper = Callable[[tuple[object, ...], object], bool]


class Runner(NamedTuple):
    """A `Stepper` for up to `most` tokens, whose number it takes after the inputs."""

    launch: Stepper
    most: int


def _refuse(inputs: tuple[object, ...], out: object) -> bool:
    return False


class Workspace:
    """What a state's calls need beside it: its lock, and scratch memory for each thread."""

    def __init__(self) -> None:
        self.lock = StateLock()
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

    @property
    def are_even(self) -> bool:
        """Whether all streams are as long."""
        return min(self.lengths) == max(self.lengths)


@dataclass
class Adjoints:
    """Gradients by local name: per token for inputs, per stream for the state."""

    inputs: Arrays = field(default_factory=dict)
    weights: Arrays = field(default_factory=dict)
    state: Arrays = field(default_factory=dict)

    def add_weights(self, other: Adjoints) -> None:
        for name, more in other.weights.items():
            self.weights[name] = self.weights[name] + more if name in self.weights else more


# From the gradients of the rows and of the final state.
Pullback = Callable[[np.ndarray, Arrays], Adjoints]


class Bound(ABC):
    """A node with its weights, of which it is the only holder."""

    engine: Any  # each backend's own kind of `Engine`

    @abstractmethod
    def stored(self, name: str) -> Given:
        """A weight in its declared shape, and in the type that it is held in."""

    def weight(self, name: str) -> np.ndarray:
        """A weight's values in the engine's dtype, which the caller must not change."""
        return np.asarray(self.stored(name), self.engine.dtype)

    @abstractmethod
    def initial(self) -> np.ndarray:
        """A block of one stream, holding what the `init` bodies give."""

    @lazy
    def start(self) -> np.ndarray | None:
        """What a stream starts from and a reset copies; None if that is zeros."""
        return self.initial() if self.engine.node.init else None

    def restart(self, block: np.ndarray, streams: Any = slice(None)) -> None:
        self.engine.restart(block, streams, self.start)

    def rebound(self, engine: Engine) -> Bound:
        """Binds these weights on another engine."""
        return engine.bind({w.name: self.stored(w.name) for w in engine.node.weights})

    def warm(self, streams: int, threads: int) -> None:
        """Compiles all that plain calls can need for up to so many streams and threads."""
        self.restart(self.engine.new_block(1))

    def stepper(
        self, block: np.ndarray, batch: int | None, workspace: Workspace, ranges: Ranges = ()
    ) -> Stepper:
        """The fast call for one token. It declines a locked state or an input outside `ranges`."""
        return _refuse

    def threaded_stepper(
        self,
        block: np.ndarray,
        batch: int | None,
        workspace: Workspace,
        ranges: Ranges,
        threads: int,
    ) -> Stepper:
        """The fast call for one token on several threads. It may leave a batch to `run`."""
        return self.stepper(block, batch, workspace, ranges) if batch is None else _refuse

    def runner(
        self,
        block: np.ndarray,
        batch: int | None,
        workspace: Workspace,
        ranges: Ranges = (),
        always: bool = False,
    ) -> Runner:
        """The fast call for many tokens. With `always`, it takes one kernel for any number."""
        return Runner(_refuse, 0)

    @abstractmethod
    def run(self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace) -> None:
        """Advances `block`. Rows of `out` past a stream's length are left alone."""

    def consume(self, block: np.ndarray, tokens: Tokens, workspace: Workspace) -> None:
        """Advances `block` without keeping any rows."""
        width = self.engine.node.readout.target.numel
        size = max(1, _DISCARDED // max(1, len(block) * width))
        out = np.empty((len(block), min(size, tokens.count), width), self.engine.dtype)
        for start in range(0, tokens.count, size):
            # A group's kernel wants its rows in and out to be the same number of tokens apart.
            rows = [np.ascontiguousarray(rows[:, start : start + size]) for rows in tokens.rows]
            lengths = [min(max(length - start, 0), size) for length in tokens.lengths]
            some = np.ascontiguousarray(out[:, : tokens.count - start])
            self.run(block, Tokens(rows, lengths, tokens.threads), some, workspace)

    @abstractmethod
    def trace(self, block: np.ndarray, tokens: Tokens, outs: Arrays, workspace: Workspace) -> None:
        """Advances `block`, and writes rows for each let, state or readout that `outs` names."""

    def is_trace(self, outs: Arrays) -> bool:
        """Whether `outs` names anything but the readout."""
        return bool(outs.keys() - {self.engine.node.readout.target.name})

    def compute(
        self, block: np.ndarray, tokens: Tokens, outs: Arrays, workspace: Workspace
    ) -> None:
        """The cheapest of `consume`, `run` and `trace` that fills `outs`."""
        if self.is_trace(outs):
            self.trace(block, tokens, outs, workspace)
        elif outs:
            self.run(block, tokens, outs[self.engine.node.readout.target.name], workspace)
        else:
            self.consume(block, tokens, workspace)

    @abstractmethod
    def vjp(
        self,
        block: np.ndarray,
        tokens: Tokens,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> Pullback:
        """Advances `block`, and returns a pullback for at least the `wanted` tensors.

        It reads the rows of `tokens` again.
        """


class Engine(ABC):
    """A node on one backend."""

    node: Node
    dtype: np.dtype
    state_size: int  # elements in a row of a block
    state_format: Hashable  # equal for two engines of one node that can share blocks

    def new_block(self, streams: int) -> np.ndarray:
        flat = aligned_zeros(streams * self.state_size, self.dtype)
        return flat.reshape(streams, self.state_size)

    def restart(self, block: np.ndarray, streams: Any, start: np.ndarray | None) -> None:
        """Gives some streams the state of the one in `start`, or else zeros."""
        block[streams] = 0 if start is None else start

    def copy_block(self, target: np.ndarray, source: np.ndarray, rows: Any = None) -> None:
        """Gives the streams of `target` the state of those of `source`, or of those in `rows`."""
        if rows is None:
            target[...] = source
        else:
            np.take(source, rows, axis=0, out=target, mode="wrap")

    @abstractmethod
    def read_state(self, block: np.ndarray, tensor: Tensor) -> np.ndarray:
        """A copy of a state tensor, of shape `[streams, *shape]`."""

    @abstractmethod
    def column_of(self, scalar: str) -> int:
        """Where a block's rows hold a state of one element that is updated where it lies."""

    @abstractmethod
    def write_state(self, block: np.ndarray, tensor: Tensor, value: np.ndarray) -> None:
        """Sets a state tensor from a value of shape `[streams, *shape]` or `[1, *shape]`."""

    @abstractmethod
    def initial(self, weights: Arrays) -> np.ndarray:
        """A block of one stream, holding what the `init` bodies give."""

    @contextmanager
    def holding(self, other: Engine, block: np.ndarray) -> Iterator[np.ndarray]:
        """Another engine's `block` as this one wants it. What is done to it is copied back."""
        if self.state_format == other.state_format:
            yield block
            return
        held = self.new_block(len(block))
        for tensor in self.node.states:
            self.write_state(held, tensor, other.read_state(block, tensor))
        try:
            yield held
        finally:
            for tensor in self.node.states:
                other.write_state(block, tensor, self.read_state(held, tensor))

    @abstractmethod
    def bind(self, weights: Mapping[str, Given]) -> Bound:
        """Joins the node to its own copy of each of the weights."""

    @abstractmethod
    def try_step_buffers(self, arrays: tuple[object, ...], out: object, ranges: Ranges) -> bool:
        """A `Stepper` for the caller's inputs, weights and state, in that order.

        `ranges` is the same in every call.
        """

    @abstractmethod
    def step_buffers(self, arrays: Sequence[np.ndarray], out: np.ndarray, ranges: Ranges) -> None:
        """Takes the same step on flat arrays that are known to be clean, apart and in range.

        Only this form takes an integer state, which is an int64 array.
        """
