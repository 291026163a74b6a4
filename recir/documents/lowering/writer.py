"""The text of one node in the dialect, and the weights that go with it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from recir.formats.stored import Shape, StoredTensor

Json = dict[str, Any]


class Tensor(NamedTuple):
    """Calling it spells a read. The `leading` subscripts pick an application."""

    name: str
    leading: tuple[str, ...] = ()

    def __call__(self, *subscripts: object) -> str:
        return f"{self.name}[{','.join(map(str, (*self.leading, *subscripts)))}]"


class Value(NamedTuple):
    """A row of the document's table of values: a span of a tensor of one axis."""

    tensor: Tensor
    width: int
    offset: int = 0

    def __call__(self, position: object) -> str:
        return self.tensor(f"{position} + {self.offset}" if self.offset else position)


class SlotTensor(NamedTuple):
    """Where the node keeps a slot's tensor for some applications: one after another in `state`."""

    slot: str
    name: str
    shape: Shape
    state: str
    applications: tuple[int, ...]


@dataclass
class Writer:
    inputs: dict[str, str] = field(default_factory=dict)  # declarations by value name
    init: list[str] = field(default_factory=list)
    let: list[str | Json] = field(default_factory=list)
    update: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    weights: dict[str, StoredTensor] = field(default_factory=dict)  # by tensor name
    slots: list[SlotTensor] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    _declarations: dict[str, str] = field(default_factory=dict)
    _indices: dict[tuple[str, int], str] = field(default_factory=dict)
    _held: dict[tuple[tuple[str, ...], Shape], str] = field(default_factory=dict)
    # Of the reserved names, only this one could be a stem: all others here are fixed or hold a "_".
    _uses: Counter[str] = field(default_factory=lambda: Counter(["per_layer"]))

    def name(self, *words: object) -> str:
        """A new identifier, made of what is usable in `words`."""
        stem = "_".join(re.sub(r"[^A-Za-z0-9]+", "_", str(word))[:40] for word in words)
        name = stem = stem if stem[0].isalpha() else f"v{stem}"
        while self._uses[name]:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] += 1
        return name

    def new_index(self, letter: str, size: int) -> str:
        name = self.name(letter, size)
        self.sizes[name] = size
        return name

    def index(self, letter: str, size: int) -> str:
        """Assignments share their indices, one for each letter and size."""
        if (letter, size) not in self._indices:
            self._indices[letter, size] = self.new_index(letter, size)
        return self._indices[letter, size]

    def input(self, value: str, width: int) -> Value:
        tensor = Tensor(self.name("in", value))
        self.inputs[value] = tensor(self.index("c", width))
        return Value(tensor, width)

    def weight(self, names: Sequence[str], stored: StoredTensor, indices: Sequence[str]) -> str:
        """The local name of the file's tensors `names`, which are held once for each shape."""
        key = tuple(names), stored.shape
        if key not in self._held:
            self._held[key] = self.constant(names[0], stored, indices)
        return self._held[key]

    def constant(self, about: str, stored: StoredTensor, indices: Sequence[str]) -> str:
        name = self.name("w", about)
        self._declarations[Tensor(name)(*indices)] = name
        self.weights[name] = stored
        return name

    def node(self, readout: list[str]) -> Json:
        return {
            "dialect": "recir-1",
            "_quiet": True,
            "in": list(self.inputs),
            "index": self.sizes,
            "inputs": list(self.inputs.values()),
            "weights": self._declarations,
            "init": self.init,
            "let": self.let,
            "update": self.update,
            "readout": readout,
            "names": self.labels,
        }


def literal(number: float) -> str:
    """The text of the float32 nearest to a double."""
    text = f"{float(np.float32(number)):.9g}"
    return f"({text})" if text.startswith("-") else text
