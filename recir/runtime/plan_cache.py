"""What the planner has decided about a node, kept on disk so that the next process plans nothing.

The file is a pickle. It lies beside machine code, under the same checksum, and is as trusted.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from recir.codegen.numba.target import Target
from recir.compiler.machine import Machine
from recir.errors import RecirError
from recir.frontends import language
from recir.ir import Node
from recir.runtime import cache, jit
from recir.schedule import Schedule

_T = TypeVar("_T")


class PlanCache:
    """One file holds them all and is only ever replaced, so that they always fit each other."""

    def __init__(
        self,
        node: Node,
        schedule: Schedule,
        target: Target,
        use_disk: bool,
        machine: Machine | None = None,
    ) -> None:
        planned = f"{schedule} {machine}"
        self._key = jit.cache_key(f"{_identity(node)} {planned}", target) if use_disk else None
        content = cache.read(self._key, "plan") if self._key else None
        self._known: dict[Hashable, Any] = pickle.loads(content) if content else {}

    def get(self, name: Hashable, find: Callable[[], _T]) -> _T:
        if name not in self._known:
            self.put(name, find())
        return self._known[name]

    def put(self, name: Hashable, value: object) -> None:
        """What is found anew must be what was found before, since memory is laid out by that."""
        if name not in self._known:
            self._known[name] = value
            self._write(self._known.copy())
        elif self._known[name] != value:
            self._write({})
            raise RecirError(
                "a plan in the disk cache differs from the one just made, which is a fault in "
                "recir; it has been dropped, so compile the node again"
            )

    def _write(self, known: dict[Hashable, Any]) -> None:
        if self._key:
            cache.write(self._key, pickle.dumps(known), "plan")


def _identity(node: Node) -> str:
    """The fingerprint leaves out the order of the weights, and what the front end adds."""
    places = [assignment.where for assignment in node.assignments]
    tensors = [(tensor.name, tensor.shape) for tensor in node.tensors.values()]
    return f"{language.fingerprint(node)} {tensors} {places}"
