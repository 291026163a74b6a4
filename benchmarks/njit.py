"""What a call of `layer.step` costs inside an `@njit` loop, beside the same loop in Python.

    python -m benchmarks.njit

The node adds one number, so nearly all of the time is the call's.
"""

import time
from collections.abc import Callable

import numba
import numpy as np

import recir
import recir.njit

TOKENS, ROUNDS = 20_000, 15
NODE = {
    "in": ["x"],
    "index": {"c": 1},
    "inputs": ["x[c]"],
    "update": ["m[c] = m[c] + x[c]"],
    "readout": "y[c] = m[c]",
}


def buffered(layer: recir.Layer, state: recir.State, xs: np.ndarray, out: np.ndarray) -> None:
    x, y = xs[0].copy(), out[0].copy()
    for t in range(len(xs)):
        x[0] = xs[t, 0]
        layer.step(state, x, out=y)
        out[t, 0] = y[0]


def into(layer: recir.Layer, state: recir.State, xs: np.ndarray, out: np.ndarray) -> None:
    for t in range(len(xs)):
        layer.step(state, xs[t], out=out[t])


def allocating(layer: recir.Layer, state: recir.State, xs: np.ndarray, out: np.ndarray) -> None:
    for t in range(len(xs)):
        out[t] = layer.step(state, xs[t])


def without(layer: recir.Layer, state: recir.State, xs: np.ndarray, out: np.ndarray) -> None:
    for t in range(len(xs)):
        out[t] = np.empty(out.shape[1], np.float32)


def whole(layer: recir.Layer, state: recir.State, xs: np.ndarray, out: np.ndarray) -> None:
    layer.run(state, xs, out=out)


def main() -> None:
    recir.njit.register()
    layer, xs = recir.compile(NODE).bind(), np.ones((TOKENS, 1), "f4")
    arguments = layer, layer.init(), xs, np.empty_like(xs)
    ways: dict[str, Callable[..., None]] = {
        "one run, for the arithmetic alone": whole,
        "@njit, step(state, xs[t], out=out[t])": numba.njit(into),
        "@njit, out[t] = step(state, xs[t])": numba.njit(allocating),
        "@njit, out[t] = np.empty(1)": numba.njit(without),
        "Python, step(state, x, out=y)": buffered,
    }
    best = dict.fromkeys(ways, np.inf)
    for _ in range(ROUNDS):
        for label, way in ways.items():
            start = time.thread_time()
            way(*arguments)
            best[label] = min(best[label], time.thread_time() - start)
    for label, seconds in best.items():
        print(f"{label:40}{seconds / TOKENS * 1e9:8.1f} ns a token")


if __name__ == "__main__":
    main()
