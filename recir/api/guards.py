"""Raises for a guard of the node that has failed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from recir.api.core import Core
from recir.errors import UsageError
from recir.ir import FAULT, Node
from recir.runtime.base import Stepper

_STUCK = "; the state has taken that token, so reset it or load another before going on"


def require_guards(node: Node, faults: np.ndarray, is_undone: bool) -> None:
    """`faults` has each stream's state `fault`."""
    if faults.any():
        stream = int(np.flatnonzero(faults)[0])
        guards = dict(enumerate(node.guards, 1))
        let = guards.get(faults[stream])
        what = f"{let.guard} (the guard {let.target.name!r})" if let else "a guard has failed"
        where = f" in stream {stream}" * (len(faults) > 1)
        raise UsageError(f"{what}{where}{'' if is_undone else _STUCK}")


def faults_in(core: Core, block: np.ndarray) -> np.ndarray:
    """A view of each stream's state `fault`, which is empty for a node without guards."""
    return block[:, core.engine.column_of(FAULT)] if core.node.guards else block[:0, :0]


@contextmanager
def guarded_call(
    held: AbstractContextManager[None], core: Core, block: np.ndarray, undoes: bool
) -> Iterator[None]:
    """`held`, raising if a guard fails. If it `undoes` the call, the error is raised inside it."""
    faults = faults_in(core, block)
    with held:
        was_sound = not faults.any()
        yield
        if undoes:
            require_guards(core.node, faults, was_sound)
    require_guards(core.node, faults, False)


def guarded(stepper: Stepper, core: Core, block: np.ndarray, undoes: bool) -> Stepper:
    """The stepper, raising if a guard fails. If it `undoes` that token, it copies each state."""
    faults = faults_in(core, block)

    def step(inputs: tuple[object, ...], out: object) -> bool:
        before = block.copy() if undoes else None
        has_run = stepper(inputs, out)
        if has_run and faults.any():
            found = faults.copy()
            if before is not None:
                block[...] = before
            require_guards(core.node, found, not faults.any())
        return has_run

    return step
