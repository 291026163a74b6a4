"""What a recurrence, its layers and their states share."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

import numpy as np

from recir.api.options import Options
from recir.api.preconditions import input_ranges
from recir.frontends import language
from recir.ir import Node, with_fault_state
from recir.ir.text import as_json
from recir.lazy import lazy


class Core:
    """A checked node on the backend that its options select. It never changes."""

    def __init__(self, source: dict[str, Any] | Node, options: Options) -> None:
        if isinstance(source, Node):
            language.check_built(source)
        self._source, self.options = source, options
        self.written = source if isinstance(source, Node) else language.build(source)
        self.node = with_fault_state(self.written)
        self.fingerprint = language.fingerprint(self.node)
        self.input_ranges = input_ranges(self.node.prose, self.node)
        self.engine = options.engine_for(self.node, self.fingerprint)

    @lazy
    def json(self) -> dict[str, Any]:
        """The node as it was written. One that was built is printed."""
        return as_json(self._source) if isinstance(self._source, Node) else self._source

    @property
    def dtype(self) -> np.dtype:
        return self.engine.dtype

    @lazy
    def weight_count(self) -> int:
        return sum(weight.numel for weight in self.node.weights)


class HasCore(Protocol):
    _core: Core


# The recurrence that a layer or a state came from. They hand it back and use only its core.
RecurrenceT = TypeVar("RecurrenceT", bound=HasCore)


def core_of(holder: HasCore) -> Core:
    """The core of a `Recurrence`, a `Layer` or a `State`."""
    return holder._core
