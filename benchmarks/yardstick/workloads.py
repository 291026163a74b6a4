"""The nine workloads: sizes, seeded data that keeps the state stable, and each one's node."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from ..measuring import aligned

TOKENS = 512

Arrays = dict[str, np.ndarray]

_PER_HEAD = {"mamba2": "x", "gla": "qkvg", "gated_delta": "qkv", "rwkv7": "rwkvab"}


@dataclass(frozen=True)
class Workload:
    name: str
    inputs: Arrays  # each [TOKENS, its width]
    weights: Arrays
    state: Arrays  # the initial one; not zero, so that a wrong layout fails the check
    width: int  # of an output row
    heads: int

    @property
    def node(self) -> dict:
        return json.loads(Path(__file__).with_name("nodes.json").read_text())[self.name]

    @property
    def flat_state(self) -> np.ndarray:
        return np.concatenate([array.ravel() for array in self.state.values()])

    def copy(self) -> "Workload":
        """The same, with its weights elsewhere in memory."""
        return replace(self, weights={name: aligned(w) for name, w in self.weights.items()})

    def input_buffers(self, tokens: int) -> Arrays:
        return {name: aligned(rows[:tokens]) for name, rows in self.inputs.items()}

    def state_buffers(self) -> list[np.ndarray]:
        return [aligned(array) for array in self.state.values()]

    def output_buffer(self, tokens: int) -> np.ndarray:
        return aligned(np.zeros((tokens, self.width)))

    def by_head(self, inputs: Arrays) -> list[np.ndarray]:
        """The inputs in order, as [tokens, heads, width / heads] views where they are per head."""
        per_head = set(_PER_HEAD.get(self.name, ""))
        return [
            rows.reshape(len(rows), self.heads, -1) if name in per_head else rows
            for name, rows in inputs.items()
        ]


@cache
def workloads() -> dict[str, Workload]:
    rng = np.random.default_rng(0)
    table = {}

    def normal(*shape: int, deviation: float = 1.0) -> np.ndarray:
        return rng.normal(0, deviation, shape)

    def rows(width: int) -> np.ndarray:
        return normal(TOKENS, width)

    def between(low: float, high: float, width: int) -> np.ndarray:
        return rng.uniform(low, high, (TOKENS, width))

    def unit(heads: int, size: int) -> np.ndarray:
        vectors = normal(TOKENS, heads, size)
        return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).reshape(TOKENS, -1)

    def mamba_inputs(width: int, steps: int, size: int) -> Arrays:
        """softplus(dt) is log-uniform in [0.001, 0.1], as Mamba starts it."""
        x, dt = rows(width), np.log(np.expm1(10 ** between(-3, -1, steps)))
        return {"x": x, "dt": dt, "B": rows(size), "C": rows(size)}

    def attention_inputs(heads: int, size: int) -> Arrays:
        return {"q": unit(heads, size), "k": unit(heads, size), "v": rows(heads * size)}

    def matrices(size: int, gates: int, deviation: float) -> Arrays:
        return {name: normal(size, gates * size, deviation=deviation) for name in ("Wx", "Wh")}

    def add(
        name: str, width: int, inputs: Arrays, weights: Arrays, shapes: dict, heads: int = 1
    ) -> None:
        state = {key: normal(*shape, deviation=0.1) for key, shape in shapes.items()}
        groups = [{k: aligned(a) for k, a in group.items()} for group in (inputs, weights, state)]
        table[name] = Workload(name, *groups, width, heads)

    add("ema", 64, {"x": rows(64)}, {"a": rng.uniform(0.5, 0.99, 64)}, {"m": (64,)})

    inputs = {"x": rows(1536)}
    weights = {"w": normal(4, 1536, deviation=0.5), "b": normal(1536)}  # the oldest tap first
    add("conv1d", 1536, inputs, weights, {"s": (3, 1536)})

    inputs = mamba_inputs(1536, 1536, 16)
    weights = {"A": -rng.uniform(1, 16, (1536, 16)), "Dk": normal(1536, deviation=0.3)}
    add("mamba1", 1536, inputs, weights, {"s": (1536, 16)}, heads=1536)

    inputs = mamba_inputs(24 * 64, 24, 128)
    weights = {"A": -rng.uniform(1, 16, 24), "Dk": normal(24)}
    add("mamba2", 24 * 64, inputs, weights, {"s": (24, 64, 128)}, heads=24)

    inputs = attention_inputs(16, 64) | {"g": between(0.8, 0.99, 16 * 64)}
    add("gla", 16 * 64, inputs, {}, {"S": (16, 64, 64)}, heads=16)  # S[head, key, value]

    inputs = attention_inputs(16, 128)
    inputs |= {"g": -between(0.01, 0.2, 16), "beta": between(0.1, 0.9, 16)}
    add("gated_delta", 16 * 128, inputs, {}, {"S": (16, 128, 128)}, heads=16)  # as in gla

    erased = unit(12, 64)
    inputs = {"r": unit(12, 64), "w": between(0.6, 0.99, 768), "k": unit(12, 64), "v": rows(768)}
    inputs |= {"a": -erased, "b": erased * between(0.1, 0.9, 768)}
    add("rwkv7", 768, inputs, {}, {"S": (12, 64, 64)}, heads=12)  # S[head, value, key]

    # Gates i, f, g, o; matrices are [in, out].
    inputs = {"x": rows(128)}
    weights = matrices(128, 4, 0.05) | {"b": normal(4 * 128, deviation=0.1)}
    add("lstm", 128, inputs, weights, {"h": (128,), "c": (128,)})

    # Gates r, z, n; the reset gate applies after Wh, as in PyTorch.
    inputs = {"x": rows(256)}
    weights = matrices(256, 3, 0.04) | {k: normal(3 * 256, deviation=0.1) for k in ("bx", "bh")}
    add("gru", 256, inputs, weights, {"h": (256,)})
    return table
