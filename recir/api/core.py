"""What a recurrence, its layers and their states share."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

import numpy as np

from recir import frontend
from recir.api.formerly import former_fingerprint
from recir.api.options import Options
from recir.lazy import lazy


class Core:
    """A checked node on the backend that its options select. It never changes."""

    def __init__(self, json: dict[str, Any], options: Options) -> None:
        self.json, self.options = json, options
        self.node = frontend.build(json)
        self.fingerprint = frontend.fingerprint(self.node)
        self.engine = options.engine_for(self.node, self.fingerprint)

    @property
    def dtype(self) -> np.dtype:
        return self.engine.dtype

    @lazy
    def fingerprints(self) -> frozenset[str]:
        """Its own, and that of the node which it corrects."""
        return frozenset(filter(None, (self.fingerprint, former_fingerprint(self.json))))

    def shares_states_with(self, other: Core) -> bool:
        return self.fingerprint == other.fingerprint or bool(self.fingerprints & other.fingerprints)


class HasCore(Protocol):
    _core: Core


# The recurrence that a layer or a state came from. They hand it back and use only its core.
Maker = TypeVar("Maker", bound=HasCore)


def core_of(holder: HasCore) -> Core:
    """The core of a `Recurrence`, a `Layer` or a `State`."""
    return holder._core
