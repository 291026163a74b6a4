"""The state of one stream or of a batch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Generic

import numpy as np

from recir.api import arguments, saving
from recir.api.core import RecurrenceT, core_of
from recir.api.guards import Journal, checked_call
from recir.errors import LimitError, UsageError
from recir.formats.arrays import as_whole, trimmed, untrimmed
from recir.formats.checkpoint_file import read_checkpoint
from recir.ir import SECOND_DIALECT
from recir.runtime.base import Arrays, Runner, Stepper, Workspace
from recir.runtime.state_lock import Undo

MAX_BATCH_ELEMENTS = 2**32
# A call keeps a copy of the state, to undo itself if it is interrupted, where that costs little.
_ALWAYS_KEPT, _NEVER_KEPT = 2**14, 2**26  # elements
_WORK_FOR_A_COPY = 128  # elements of state and weights that the call reads, for each one copied


class State(Generic[RecurrenceT]):
    """What a recurrence remembers. Make one with `Layer.init`.

    While one call changes it, any other use of it is refused.
    """

    __slots__ = (
        "__weakref__",
        "_batch",
        "_block",
        "_core",
        "_inner",
        "_journal",
        "_leading",
        "_rec",
        "_row_shape",
        "_runners",
        "_steppers",
        "_workspace",
    )

    def __init__(
        self, recurrence: RecurrenceT, batch: int | None, block: np.ndarray | None = None
    ) -> None:
        self._core = core_of(recurrence)
        engine = self._core.engine
        if (batch or 1) * engine.state_size > MAX_BATCH_ELEMENTS:
            raise LimitError(
                f"a batch of {batch} needs a state of {(batch or 1) * engine.state_size} elements; "
                f"the limit is {MAX_BATCH_ELEMENTS}"
            )
        self._rec, self._batch = recurrence, batch
        # Never replaced, since steppers hold its address.
        self._block = engine.new_block(1 if batch is None else batch) if block is None else block
        self._leading = () if batch is None else (batch,)
        self._row_shape = (*self._leading, engine.node.readout.target.numel)
        self._workspace = Workspace()
        self._inner: State[RecurrenceT] | None = None
        self._journal: Journal | None = None
        self._steppers: dict[object, Stepper] = {}
        self._runners: dict[object, Runner] = {}

    @property
    def recurrence(self) -> RecurrenceT:
        return self._rec

    @property
    def batch(self) -> int | None:
        """The number of streams, or None for a single stream without a batch axis."""
        return self._batch

    def to_dict(self, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Row-major copies of the state tensors, or of those in `names`, by name."""
        read, tensors = self._core.engine.read_state, {t.name: t for t in self._core.node.states}
        version = self._workspace.lock.version()
        values = {
            name: read(self._block, tensors[name]).reshape(self._leading + tensors[name].shape)
            for name in arguments.names_among(names, "names", tensors, "a state tensor")
        }
        self._workspace.lock.require_unchanged(version)
        return values

    def copy(self) -> State[RecurrenceT]:
        """An independent snapshot."""
        twin = State(self._rec, self._batch)
        version = self._workspace.lock.version()
        self._core.engine.copy_block(twin._block, self._block)
        self._workspace.lock.require_unchanged(version)
        return twin

    def take(self, rows: Any) -> State[RecurrenceT]:
        """A new batch made of the streams `rows`, in that order. A stream may be taken twice."""
        chosen = self._rows(rows)
        taken = State(self._rec, len(chosen))
        version = self._workspace.lock.version()
        self._core.engine.copy_block(taken._block, self._block, chosen)
        self._workspace.lock.require_unchanged(version)
        return taken

    def put(self, rows: Any, other: State[RecurrenceT]) -> None:
        """Gives the streams `rows` the state of those of `other`, in that order."""
        chosen, engine = self._rows(rows), self._core.engine
        is_alike = isinstance(other, State) and other._core.fingerprint == self._core.fingerprint
        if not is_alike or other._core.engine.state_format != engine.state_format:
            raise UsageError("put takes a state of the same recurrence, backend and schedule")
        if len(chosen) != len(other._block):
            raise UsageError(f"{len(other._block)} streams cannot be put in {len(chosen)} rows")
        source = other.copy()._block  # another thread may go on with it, and it may be this one
        with self._workspace.lock.changing():
            for stream, row in enumerate(chosen.tolist()):
                engine.copy_block(self._block[row, None], source[stream, None])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, atomically."""
        saving.save(path, self._core, self._batch, self.to_dict())

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> saving.LoadReport:
        """Replaces this state by a checkpoint's, or with `strict=False` by what matches in it."""
        strict = arguments.flag(strict, "strict")
        values, report = saving.fitted(read_checkpoint(path), path, self._core, self._batch, strict)
        self._assign(values)
        return report

    def _changing(self, tokens: int, checks_guards: bool = False) -> AbstractContextManager[None]:
        """Holds the state for a call in which a stream takes about so many tokens."""
        lock, size = self._workspace.lock, self._block.size
        if checks_guards:
            return checked_call(lock.changing(self._keep), self._core, self._block)
        is_cheap = tokens * (size + self._core.weight_count) >= _WORK_FOR_A_COPY * size
        is_kept = size <= _ALWAYS_KEPT or (is_cheap and size <= _NEVER_KEPT)
        return lock.changing(self._keep if is_kept else None)

    def _keep(self) -> Undo:
        engine, block = self._core.engine, self._block
        if block.size <= _ALWAYS_KEPT:
            return partial(np.copyto, block, block.copy())
        before = engine.new_block(len(block))
        engine.copy_block(before, block)  # which skips the unused rows of a cache
        return partial(engine.copy_block, block, before)

    def _checking_guards(self, launch: Stepper, is_step: bool) -> Stepper:
        """Wraps a launch on this state so that it raises, and is undone, if a guard fails."""
        if self._journal is None:
            self._journal = Journal(self._core, self._block, self._workspace.lock, self._row_shape)
        return partial(self._journal.launch, launch, is_step)

    @contextmanager
    def _lent(self, tokens: int) -> Iterator[State[RecurrenceT]]:
        """Holds the state for several calls, which take the one that this yields in its place."""
        with self._changing(tokens):
            inner = self._inner or State(self._rec, self._batch, self._block)
            self._inner = None  # an interrupted call may leave it unusable
            yield inner
            self._inner = inner

    def _rows(self, rows: Any) -> np.ndarray:
        """Stream numbers, from a list of them, one of them or a mask."""
        streams = len(self._block)
        if isinstance(rows, int | np.integer) and not isinstance(rows, bool):
            rows = [rows]
        given = as_whole(rows, "rows")
        is_mask = given.dtype == bool and given.shape == (streams,)
        chosen = np.flatnonzero(given) if is_mask else arguments.whole_numbers(given, "rows")
        outside = chosen[(chosen < -streams) | (chosen >= streams)]
        if outside.size:
            raise UsageError(f"row {outside[0]} is out of range for {streams} streams")
        return chosen

    def _assign(self, values: Any) -> None:
        engine = self._core.engine
        arrays = arguments.state_values(engine.node, values, self._batch, engine.dtype)
        with self._workspace.lock.changing(whole=len(arrays) == len(engine.node.states)):
            for name, array in arrays.items():
                engine.write_state(self._block, engine.node.tensors[name], array)

    def __copy__(self) -> State[RecurrenceT]:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # By value, because the layout belongs to this CPU.
        values = self.to_dict()
        if self._core.node.dialect == SECOND_DIALECT:  # only that has caches
            values = {name: trimmed(array) for name, array in values.items()}
        return _restored, (self._rec, self._batch, values)

    def __repr__(self) -> str:
        tensors = ", ".join(f"{t.name}{list(t.shape)}" for t in self._core.node.states)
        return f"<State {tensors}{'' if self._batch is None else f', batch={self._batch}'}>"


def _restored(recurrence: RecurrenceT, batch: int | None, values: Arrays) -> State[RecurrenceT]:
    state = State(recurrence, batch)
    leading, tensors = () if batch is None else (batch,), state._core.node.tensors
    state._assign({n: untrimmed(x, (*leading, *tensors[n].shape)) for n, x in values.items()})
    return state
