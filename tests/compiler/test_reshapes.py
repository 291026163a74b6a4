"""Reads that take several dimensions as one, and lets that stack tensors."""

import math
import random
import re

import numpy as np
import pytest
from dialect_forms import data_for, dialect_node

import recir


def reshaping_node(seed):
    rng = random.Random(seed)
    rows, columns, parts = rng.choice([1, 3, 5]), rng.choice([2, 8, 13, 20, 40]), rng.randint(2, 7)
    size = math.prod([rows, columns, parts])
    index = {"i": rows, "j": parts, "k": columns, "f": size + rng.randint(-3, 3), "b": 2}
    stack = "x[i,0,k]"
    for part in range(1, parts):
        stack = f"where(j - {part - 0.5}, x[i,{part},k] * {part + 1} + s[i,0,k], {stack})"

    def flat(name):
        at = rng.choice(["f", "f + 3", "f - 5", f"{size} - f", "2*f - 1", "f + 7*b"])
        inner = f"({at}) / {columns} % {parts}, ({at}) % {columns}"
        if rng.random() < 0.3:
            return f"{name}[b, ({at}) / {columns}, ({at}) % {columns}]"
        return f"{name}[({at}) / {parts * columns}, {inner}]"

    terms = [flat("t"), *map(flat, rng.sample(["t", "x", "W", "s"], 2))]
    return dialect_node(
        index,
        "x[i,j,k]",
        f"y[b,f] = {' + '.join(terms)}",
        ["W[i,j,k]"],
        let=[f"t[i,j,k] = {stack}"],
        update=["s[i,j,k] = 0.5 * t[i,j,k]"],
    )


@pytest.mark.filterwarnings("ignore::recir.RecirWarning")
@pytest.mark.parametrize("seed", range(4))
def test_reshapes_and_stacks_give_the_bits_of_the_reference(seed):
    found = []
    for backend in ("reference", "numba"):
        rec = recir.compile(reshaping_node(seed), backend)
        weights, xs = data_for(rec, 3, (17,))
        layer = rec.bind(weights)
        found.append([layer.run(layer.init(batch=17), xs), layer.step(layer.init(), xs[0, 0])])
    assert all(map(np.array_equal, *found))


def test_a_reshape_of_rows_that_fill_no_whole_vectors_is_plain_loads():
    node = dialect_node(
        {"i": 10, "k": 20, "f": 200},
        "x[i,k]",
        "y[f] = t[f / 20, f % 20] * 2",
        ["W[k]"],
        let=["t[i,k] = tanh(x[i,k] + W[k])"],
    )
    rec = recir.compile(node)
    assert re.search(r"for f in .*, in vectors", rec.source(after="scratch"))
    assert "gather" not in rec.source("step")
