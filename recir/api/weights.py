"""A layer's weights by tensor name. The engine is their only holder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from recir.api.core import Core
from recir.formats.arrays import as_floats
from recir.formats.source import MappingSource, TensorSource
from recir.formats.stored import as_stored
from recir.formats.tensors import fill, open_tensors
from recir.runtime.base import Given


def source_for(core: Core, weights: Any) -> TensorSource:
    """Opens what `bind` is given. In the float64 mode, the arrays of a mapping are not rounded."""
    is_unrounded = core.dtype == np.float64 and isinstance(weights, Mapping)
    return _Float64Source(weights) if is_unrounded else open_tensors(weights)


class _Float64Source(MappingSource):
    def read(self, name: str) -> np.ndarray:
        return as_floats(self._tensors[name], f"tensor {name!r}", np.dtype(np.float64))

    def stored(self, name: str) -> Any:
        """No stored type holds a float64, so it is the array itself."""
        return self.read(name)


class Weights(Mapping[str, np.ndarray]):
    """Each look-up makes a read-only array, in the shape that the tensor was bound in."""

    def __init__(self, core: Core, given: Mapping[str, Given], application: int) -> None:
        self.shapes = {name: tensor.shape for name, tensor in given.items()}
        self._declarations: dict[str, str] = {}
        declared: dict[str, Given] = {}
        for weight in core.node.weights:
            name = fill(weight.tensor, application)
            self._declarations.setdefault(name, weight.name)
            # No stored type holds a float64.
            tensor = given[name] if core.dtype == np.float64 else as_stored(given[name], name)
            declared[weight.name] = tensor.reshape(weight.shape)
        self.bound = core.engine.bind(declared)

    def stored(self) -> dict[str, Given]:
        """The tensors in the types that the engine holds them in."""
        return {
            name: self.bound.stored(self._declarations[name]).reshape(shape)
            for name, shape in self.shapes.items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.bound.weight(self._declarations[name]).reshape(self.shapes[name])
        array.flags.writeable = False
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __repr__(self) -> str:
        tensors = ", ".join(f"{name}{list(shape)}" for name, shape in self.shapes.items())
        return f"<Weights {tensors}>"
