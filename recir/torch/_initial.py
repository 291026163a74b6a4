"""Random weights to start training from."""

from __future__ import annotations

import math

import numpy as np

from recir import ir
from recir.cells._cell import REGISTRY
from recir.cells._draws import Draw, uniform


def initial_weights(node: ir.Node, seed: int) -> list[np.ndarray]:
    """An array for each declaration.

    A bundled cell brings ranges in which it is stable. Any other weight is uniform within
    `fan_in ** -0.5` of zero, as in `torch.nn.Linear`.
    """
    cell = REGISTRY[node.slot]() if node.slot in REGISTRY else None
    bundled = cell.weights if cell and set(cell.weights) == set(map(str, node.weights)) else {}
    draws = [bundled[str(w)][1] if bundled else _by_fan_in(node, w) for w in node.weights]
    random = np.random.default_rng(seed)
    return [draw(random, weight.shape) for draw, weight in zip(draws, node.weights, strict=True)]


def _by_fan_in(node: ir.Node, weight: ir.Weight) -> Draw:
    fan_in = 1
    for assignment in node.assignments:
        for read in ir.reads_of(assignment.body):
            if read.tensor == weight.name:
                summed = read.free - set(assignment.target.indices)
                fan_in = max(fan_in, math.prod(index.size for index in summed))
    return uniform(-(fan_in**-0.5), fan_in**-0.5)
