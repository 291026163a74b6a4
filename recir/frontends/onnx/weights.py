"""The file's initializers, which stay weights of the node so that others can be bound to it.

The importer can follow what is made of a weight, or it can use the numbers, as it has to for a
shape. Using them fixes the initializer, and `bind` then refuses other values for it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(eq=False)
class Initializer:
    name: str
    values: np.ndarray
    is_fixed: bool = False


class Weight(np.ndarray):
    """A constant that follows from initializers, with the ids that the node computes it as.

    Whatever NumPy makes of it has lost the ids, and so fixes those initializers.
    """

    ids: np.ndarray | None = None
    origins: frozenset[Initializer] = frozenset()

    @classmethod
    def of(cls, values: np.ndarray, ids: np.ndarray, origins: frozenset[Initializer]) -> Weight:
        made = np.asarray(values).view(cls)
        made.ids, made.origins = ids, origins
        return made

    def __array_finalize__(self, source: Any) -> None:
        fixed(source)

    def __array_function__(self, *call: Any) -> Any:
        fixed(self)
        return super().__array_function__(*call)


def ids_of(operand: Any) -> np.ndarray | None:
    return operand.ids if isinstance(operand, Weight) else None


def fixed(operand: Any) -> Any:
    """The operand, for a caller that relies on its numbers."""
    if not isinstance(operand, Weight):
        return operand
    for origin in operand.origins:
        origin.is_fixed = True
    return np.asarray(operand)
