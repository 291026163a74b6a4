"""Makes a call in which a guard of the node fails raise, and leave the state as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from recir.api.core import Core
from recir.errors import UsageError
from recir.ir import FAULT, Node
from recir.runtime.base import Stepper
from recir.runtime.interrupts import uninterrupted
from recir.runtime.state_lock import StateLock

_MOST_STEPS = 64  # between two copies of a state
_COST_OF_LOGGING = 4096  # a step's inputs, in elements of state that could be copied instead


def require_guards(node: Node, after: np.ndarray, before: np.ndarray) -> None:
    """The arrays hold each stream's state `fault`, after a call and before it."""
    if after.any():
        stream = int(np.flatnonzero(after)[0])
        let = dict(enumerate(node.guards, 1)).get(after[stream])
        what = f"{let.guard} (the guard {let.target.name!r})" if let else "a guard has failed"
        where = f" in stream {stream}" * (len(after) > 1)
        when = f"; the state's {FAULT!r} said so before this call, so reset it or load another"
        raise UsageError(what + where + when * bool(before[stream]))


@contextmanager
def checked_call(
    held: AbstractContextManager[Any], core: Core, block: np.ndarray
) -> Iterator[None]:
    """Enters `held`, and raises inside it if a guard has failed by the end of the `with` block."""
    faults = _faults_in(core, block)
    with held:
        before = faults.copy()
        yield
        require_guards(core.node, faults, before)


class Journal:
    """Undoes a launch in which a guard fails.

    To copy a large state for each step would take longer than the step. It is copied now and then,
    and the steps since are logged, so that they can be repeated, which gives the same bits.
    """

    def __init__(
        self, core: Core, block: np.ndarray, lock: StateLock, row_shape: tuple[int, ...]
    ) -> None:
        self._core, self._block, self._lock, self._row_shape = core, block, lock, row_shape
        self._faults, self._copy = _faults_in(core, block), core.engine.new_block(len(block))
        self._steps: list[tuple[Stepper, tuple[np.ndarray, ...]]] = []
        self._version = -1  # of the state that the copy and the steps lead to
        logged = _COST_OF_LOGGING + len(block) * sum(tensor.numel for tensor in core.node.inputs)
        self._most_steps = min(_MOST_STEPS, block.size // logged)

    def launch(self, launch: Stepper, is_step: bool, items: tuple[Any, ...], out: Any) -> bool:
        """Calls a stepper or a runner. If a guard fails, it undoes the call and raises."""
        engine, version = self._core.engine, self._lock.version()
        if version != self._version:
            self._steps.clear()
            engine.copy_block(self._copy, self._block)
            self._version = version
        if not launch(items, out):
            return False
        if np.count_nonzero(self._faults):
            after = self._faults.copy()
            with uninterrupted():
                with self._lock.changing():
                    engine.copy_block(self._block, self._copy)
                for stepper, inputs in self._steps:
                    stepper(inputs, np.empty(self._row_shape, engine.dtype))
            require_guards(self._core.node, after, self._faults)
        if is_step and len(self._steps) < self._most_steps:
            self._steps.append((launch, tuple(map(np.ndarray.copy, items))))
            self._version = self._lock.version()
        return True


def _faults_in(core: Core, block: np.ndarray) -> np.ndarray:
    """A view of each stream's state `fault`."""
    return block[:, core.engine.column_of(FAULT)]
