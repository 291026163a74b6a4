"""Refuses a state that another thread is changing, or that an interrupted call has spoilt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from recir.errors import UsageError

# Each count is odd during a change. Machine code claims the first atomically and then reads the
# second; Python does the reverse, so that one of two callers always sees the other.
NATIVE, PYTHON = range(2)

Undo = Callable[[], object]


class StateLock:
    """Guards one state. Any number of threads may read the state while none changes it."""

    __slots__ = ("_counts", "_holder", "counts")

    def __init__(self) -> None:
        self.counts = np.zeros(2, np.int64)
        self._counts = memoryview(self.counts)  # type: ignore[arg-type]
        # A dict, since after Ctrl-C a caller cannot tell whether it has acquired a lock.
        self._holder: dict[None, object] = {}

    def version(self) -> int:
        """A number that grows with each change. It raises if the state cannot be used now."""
        native, python = self._counts[NATIVE], self._counts[PYTHON]
        if python & 1 and not self._holder and self._counts[PYTHON] == python:
            raise _interrupted()
        if (native | python) & 1:
            raise _busy()
        return native + python

    def require_unchanged(self, version: int) -> None:
        """Raises unless all that was read since `version` was taken is of one moment."""
        if self.version() != version:
            raise _busy()

    @contextmanager
    def changing(
        self, keep: Callable[[], Undo] | None = None, whole: bool = False
    ) -> Iterator[None]:
        """Holds the state for a change. If that raises, the state cannot be used any more.

        With `keep`, which takes a copy and returns what puts it back, such a change is undone
        instead. A change that replaces the `whole` state makes it usable again.
        """
        counts, token = self._counts, object()
        try:
            if self._holder.setdefault(None, token) is not token:
                raise _busy()
            was_sound = is_sound = not counts[PYTHON] & 1
            if not (was_sound or whole):
                raise _interrupted()
            undo = None
            try:
                counts[PYTHON] |= 1
                if counts[NATIVE] & 1:
                    raise _busy()
                undo = None if keep is None else keep()
                is_sound = False
                yield
                is_sound = True
            finally:
                if not is_sound and undo is not None:
                    undo()
                    is_sound = was_sound
                counts[PYTHON] = (counts[PYTHON] | 1) + is_sound
        finally:
            if self._holder.get(None) is token:
                del self._holder[None]


def _busy() -> UsageError:
    return UsageError(
        "another call is changing this state; give each thread a state of its own, or take "
        "turns with a lock"
    )


def _interrupted() -> UsageError:
    return UsageError(
        "a call on this state was interrupted, so its streams may be at any token; "
        "`layer.reset(state)` or `state.load(path)` makes it usable again"
    )
