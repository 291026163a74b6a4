"""Where a lowered node keeps the document's slots. Users' pickles name this module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from recir.formats.stored import Shape

POSITION = "position"  # the state that counts the tokens


class SlotTensor(NamedTuple):
    """A slot's tensor for some applications, which lie one after another in the node's `state`."""

    slot: str
    name: str
    shape: Shape
    state: str
    applications: tuple[int, ...]


def slot_values(
    slots: Iterable[SlotTensor],
    states: Mapping[str, np.ndarray],
    leading: tuple[int, ...] = (),
    applications: int = 1,
) -> dict[str, list[dict[str, np.ndarray]]]:
    """A lowered node's states by slot, application and tensor, in the document's shapes.

    In a hybrid model, an application that does not use a slot has no tensors in it.
    """
    found: dict[str, list[dict[str, np.ndarray]]] = {}
    for each in slots:
        held = found.setdefault(each.slot, [{} for _ in range(applications)])
        stacked = states[each.state].reshape(*leading, len(each.applications), *each.shape)
        arrays = np.moveaxis(stacked, len(leading), 0)
        for application, array in zip(each.applications, arrays, strict=True):
            held[application][each.name] = array
    return found
