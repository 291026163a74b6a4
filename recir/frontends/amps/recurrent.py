"""The LSTM and the GRU of amp models.

These are so small that each sample waits for the one before, with the processor half idle. So the
formulas are arranged to keep that chain of operations short.
"""

from __future__ import annotations

import numpy as np

from recir.frontends.amps.network import Network, Reader, Signal
from recir.frontends.amps.rational import tanh
from recir.ir import Expr, Index, Ref, Subscript, Sum
from recir.ir.functions import sigmoid

_LONGEST_TREE = 12  # terms; a longer sum has enough gates beside it to hide its additions


def lstm(network: Network, name: str, x: Signal, tensors: dict[str, np.ndarray]) -> Signal:
    """Adds an LSTM.

    `weight` is `[4 * size, in + size]`, for the gates i, f, g and o. `h` and `c` start it.
    """
    read = {key: network.weight(f"{name}.{key}", values) for key, values in tensors.items()}
    c = network.index("c", len(tensors["bias"]) // 4)
    hidden, cell = network.state(f"{name}.h"), network.state(f"{name}.c")
    gates = _gates(network, name, x, hidden, c, read["weight"], read["bias"].__call__)
    i, f, g, o = (fed + back for fed, back in gates)
    kept = sigmoid(f) * cell(c) + sigmoid(i) * tanh(g)
    new_cell = network.vector(f"{name}.cell", c.size, lambda _: kept)
    new_hidden = network.vector(name, c.size, lambda _: sigmoid(o) * tanh(new_cell(c)))
    for key, state, new in ("h", hidden, new_hidden), ("c", cell, new_cell):
        network.builder.update(state.name, [c], new(c))
        if key in read:
            read[key] = network.start(state.name, c, f"{name}.{key}")
    return Signal(c.size, new_hidden, read["h"].__call__ if network.warms_up else None)


def gru(network: Network, name: str, x: Signal, weight: np.ndarray, bias: np.ndarray) -> Signal:
    """Keras's. `weight` is `[3 * size, in + size]`, for z, r and n, and `bias` has two rows."""
    assert not network.warms_up
    matrix, added = network.weight(f"{name}.weight", weight), network.weight(f"{name}.bias", bias)
    c, hidden = network.index("c", len(weight) // 3), network.state(f"{name}.h")
    gates = _gates(network, name, x, hidden, c, matrix, lambda at: added(0, at))
    (xz, hz), (xr, hr), (xn, hn) = gates
    bz, br, bn = (added(1, Subscript(c, n * c.size)) for n in range(3))
    keep, fresh = sigmoid(xz + bz + hz), xn + sigmoid(xr + br + hr) * (hn + bn)
    new = network.vector(name, c.size, lambda _: (1 - keep) * tanh(fresh) + keep * hidden(c))
    network.builder.update(hidden.name, [c], new(c))
    return Signal(c.size, new, None)


def _gates(
    network: Network, name: str, x: Signal, hidden: Ref, c: Index, weight: Ref, bias: Reader
) -> list[tuple[Expr, Expr]]:
    """What the input and what the state add to each gate."""
    count, j = len(network.weights[f"{name}.weight"]), network.index("j", x.size)

    def of_state(row: Index, first: int = 0, size: int = c.size) -> Expr:
        if size == 1:
            return weight(row, x.size + first) * hidden(first)
        if c.size > _LONGEST_TREE and size < c.size:
            at = Subscript(m := network.index("j", size), first)
            return Sum(m, weight(row, at.plus(x.size)) * hidden(at))
        return of_state(row, first, size // 2) + of_state(row, first + size // 2, size - size // 2)

    def of_input(row: Index) -> Expr:
        if max(x.size, c.size) > _LONGEST_TREE:
            return Sum(j, weight(row, j) * x.now(j)) + bias(row)
        # Written out, it shares the loop over samples, and runs while the state is waited for.
        return sum((weight(row, k) * x.now(k) for k in range(x.size)), bias(row))

    fed = network.vector(f"{name}.fed", count, of_input)
    back = network.vector(f"{name}.back", count, of_state)
    rows = (Subscript(c, first) for first in range(0, count, c.size))
    return [(fed(row), back(row)) for row in rows]
