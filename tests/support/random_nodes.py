"""Small nodes from the fuzzer's two general families, with data, for other property tests."""

import math
import random

import numpy as np
from fuzz.data import SPECIALS
from fuzz.families import Cell, Wild


def random_case(seed, rounding=False, special=True, smooth=False):
    """A node, its weights by tensor name, and its inputs as a list of `[T, w]` arrays.

    `rounding` allows exp and its kin. `special` puts NaN, infinities, zeros and subnormals into a
    third of the cases. `smooth` gives small, well-conditioned nodes for gradient checks.
    """
    rng = random.Random(seed)
    special = special and not smooth and rng.random() < 1 / 3
    builder = (Cell if rng.random() < 0.5 else Wild)(rng, rounding, special, smooth)
    node = builder.build()
    data = np.random.default_rng(rng.getrandbits(64))

    def draw(*shape):
        values = data.uniform(-1, 1, shape).astype(np.float32)
        if special and data.random() < 0.5:
            chosen = data.random(shape) < data.choice([0.02, 0.3])
            values[chosen] = data.choice(SPECIALS, chosen.sum())
        return values

    tokens = rng.choice((2, 3, 5) if smooth else (1, 2, 3, 4, 5, 9, 19))
    weights = {tensor: draw(*builder.shape(name)) for name, tensor in builder.weights.items()}
    values = {v: draw(tokens, math.prod(builder.shape(n))) for n, v in builder.inputs.items()}
    return node, weights, [values[value] for value in node["in"]]
