"""The cells by name."""

from __future__ import annotations

import inspect
import math
from typing import Any

import numpy as np

from recir.api.arguments import whole_number
from recir.cells._cell import REGISTRY, as_node, definition, is_size, sized
from recir.errors import LimitError, UsageError
from recir.frontends import language

_MOST_INPUT_ELEMENTS = 2**30


def names() -> list[str]:
    """The names of the bundled cells, sorted."""
    return sorted(REGISTRY)


def get(name: str, /, **sizes: Any) -> dict[str, Any]:
    """The node of the cell called `name`."""
    return as_node(name, sized(name, sizes))


def default_sizes(name: str) -> dict[str, int]:
    """The sizes that a cell takes, with their defaults."""
    parameters = inspect.signature(definition(name)).parameters
    return {key: parameter.default for key, parameter in parameters.items() if is_size(parameter)}


def default_options(name: str) -> dict[str, Any]:
    """The options that a cell takes beside its sizes, with their defaults."""
    parameters = inspect.signature(definition(name)).parameters
    return {key: each.default for key, each in parameters.items() if not is_size(each)}


def example_data(
    name: str, /, tokens: int = 16, seed: int = 0, batch: int | None = None, **sizes: Any
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Random weights by tensor name and inputs in order, under which the cell's state stays finite.

    An input is `[tokens, w]`, or `[batch, tokens, w]`. The weights depend on the sizes and the seed
    alone.
    """
    parts = sized(name, sizes)
    if any(size is None for size in sizes.values()):
        raise UsageError(f"example data for {name} needs every size; none may be None")
    leading: tuple[int, ...] = (whole_number(tokens, "tokens", least=0),)
    if batch is not None:
        leading = (whole_number(batch, "batch", least=1), *leading)
    node = language.build(as_node(name, parts))
    if math.prod(leading) * sum(value.numel for value in node.inputs) > _MOST_INPUT_ELEMENTS:
        raise LimitError(f"example inputs are limited to {_MOST_INPUT_ELEMENTS} elements in all")

    # One stream of random numbers a tensor, so that the size of one does not change the next.
    root = np.random.default_rng(whole_number(seed, "seed", least=0))
    weights = {
        tensor: draw(root.spawn(1)[0], weight.shape).astype(np.float32, order="C")
        for weight, (tensor, draw) in zip(node.weights, parts.weights.values(), strict=True)
    }
    inputs = [
        draw(root.spawn(1)[0], (*leading, *value.shape))
        .astype(np.float32, copy=False)
        .reshape(*leading, value.numel)
        for value, draw in zip(node.inputs, parts.inputs.values(), strict=True)
    ]
    return weights, inputs
