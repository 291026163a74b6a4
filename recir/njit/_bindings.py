"""The Python side of a compiled call: what it needs prepared, and what it cannot do itself."""

from __future__ import annotations

import itertools
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from recir.api.internal import bound_of, check_state, core_of, memory_of, node_of
from recir.api.layer import Layer
from recir.api.state import State
from recir.njit._direct import record_of
from recir.runtime.native.launch import without_python

METHODS = ("step", "run")
# A state's directory has a row for each of the last few layers and methods that it met.
ROWS = 8
KEY, LAUNCHER, TABLE, RECORD, ROW_WORDS = range(5)


class _Directory:
    def __init__(self) -> None:
        self.words = np.zeros((ROWS, ROW_WORDS), np.int64)
        self._owners: list[object] = [None] * ROWS
        self._added = itertools.count()  # which gives two threads different rows

    def add(self, layer: Layer, method: str, state: State) -> None:
        key = id(layer) + METHODS.index(method)
        if key in self.words[:, KEY] or node_of(layer).guards:  # only Python can raise for those
            return
        bound, (block, workspace) = bound_of(layer), memory_of(state)
        memory = (block, state.batch, workspace, core_of(layer).input_ranges)
        if method == "step":
            launch = bound.stepper(*memory)
        else:
            launch = bound.runner(*memory, always=True).launch
        if native := without_python(launch):
            row, (launcher, table) = next(self._added) % ROWS, native
            record = record_of(table)
            self.words[row] = key, launcher, id(table), record.ctypes.data
            # While the layer lives, no other can take its `id`.
            self._owners[row] = layer, table, record


_directories: WeakKeyDictionary[State, _Directory] = WeakKeyDictionary()


def layer_facts(layer: Layer) -> tuple[int]:
    """The width of a row."""
    return (node_of(layer).readout.target.numel,)


def state_facts(state: State) -> tuple[int, int]:
    """The number of streams, and the address of the directory."""
    directory = _directories.get(state) or _directories.setdefault(state, _Directory())
    return len(memory_of(state).block), directory.words.ctypes.data


def call(number: int, layer: Layer, state: State, out: np.ndarray, *inputs: Any) -> None:
    """The first call, and any whose arguments have to be converted or refused."""
    method = METHODS[number]
    check_state(layer, state)
    _directories[state].add(layer, method, state)
    getattr(layer, method)(state, *inputs, out=out)
