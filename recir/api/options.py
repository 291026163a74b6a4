"""The options of `recir.compile`, and the engine that they select."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from recir.api import arguments
from recir.errors import UsageError, warn, worded
from recir.ir import Node
from recir.runtime.base import Engine
from recir.runtime.interpreted import InterpretedEngine
from recir.schedule import Schedule

if TYPE_CHECKING:
    from recir.runtime.kernels import Kernels

BACKENDS = ("numba", "reference")


@dataclass(frozen=True)
class Options:
    backend: str
    schedule: Schedule
    cache: bool
    flush_subnormals: bool
    dtype: str

    @classmethod
    def checked(
        cls, backend: Any, schedule: Any, cache: Any, flush_subnormals: Any, dtype: Any
    ) -> Options:
        if not isinstance(backend, str) or backend not in BACKENDS:
            raise arguments.unknown_name(backend, "a backend", BACKENDS)
        if isinstance(schedule, str | os.PathLike):
            schedule = Schedule.load(schedule)
        if not isinstance(schedule, Schedule | None):
            raise UsageError(
                f"schedule must be a Schedule or a path, not {type(schedule).__name__}"
            )
        precision, cache = _precision(dtype), arguments.flag(cache, "cache")
        flush_subnormals = arguments.flag(flush_subnormals, "flush_subnormals")
        if backend == "numba" and precision != "float32":
            raise UsageError('float64 needs backend="reference"')
        flush = worded("flush_subnormals", "--flush-subnormals")
        if backend == "reference" and flush_subnormals:
            compiled = worded('backend="numba"', "--backend numba")
            raise UsageError(f"{flush} needs {compiled}")
        if backend == "numba" and os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
            if flush_subnormals:
                raise UsageError(f"{flush} needs the JIT, and NUMBA_DISABLE_JIT is set")
            warn("NUMBA_DISABLE_JIT is set, so recir uses its slow reference backend")
            backend = "reference"
        return cls(backend, schedule or Schedule(), cache, flush_subnormals, precision)

    def engine_for(self, node: Node, fingerprint: str) -> Engine:
        self._check_schedule(node, fingerprint)
        if self.backend == "reference":
            return InterpretedEngine(node, np.dtype(self.dtype))
        from recir.runtime.compiled import CompiledEngine

        return CompiledEngine(self.kernels_for(node))

    def kernels_for(self, node: Node) -> Kernels:
        from recir.runtime.kernels import Kernels

        return Kernels(node, self.schedule, self.cache, self.flush_subnormals)

    def _check_schedule(self, node: Node, fingerprint: str) -> None:
        schedule = self.schedule
        if schedule.node not in (None, fingerprint):
            raise UsageError(
                "the schedule was tuned for another node, or for other sizes; tune again, or drop "
                'its "node" field to use it anyway'
            )
        per_token = (*node.lets, *node.updates, *(node.parts or [node.readout]))
        free = sorted({index.name for a in per_token for index in a.target.indices})
        if schedule.lane is not None and schedule.lane not in free:
            raise UsageError(
                f"the schedule's lane '{schedule.lane}' is not a free index of any let, update or "
                f"readout, and a sum may not be reordered; this node has: {', '.join(free)}"
            )


def _precision(dtype: Any) -> str:
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name not in ("float32", "float64"):
        raise UsageError(f"dtype must be float32 or float64, not {dtype!r}")
    return name
