"""The speed of `mask`, `reset`, `offsets` and `reverse`, over a plain run of as many tokens.

python -m benchmarks.sequences [--vjp] [WORD ...]

Each time is the least CPU time of several calls, taken in turns with the plain one. A WORD picks
the workloads whose name contains it.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import recir
from benchmarks.measuring import least_times

# A cell, its sizes, streams and tokens.
WORKLOADS: list[tuple[str, dict[str, int], int, int]] = [
    ("lstm", {}, 1, 2048),
    ("lstm", {}, 16, 256),
    ("lstm", {"input_size": 8, "hidden_size": 8}, 1, 80_000),
    ("lstm", {"input_size": 8, "hidden_size": 8}, 32, 8000),
    ("mamba1", {}, 2, 512),
    ("linear_attention", {}, 2, 2048),
    ("sliding_window_attention", {}, 2, 512),
    ("conv1d_causal", {}, 2, 2048),
    ("conv1d_causal", {"channels": 32, "kernel": 32}, 8, 16_000),
    ("conv1d_causal", {"channels": 1, "kernel": 256}, 1, 400_000),
    ("ema", {}, 2, 6000),
    ("ema", {"channels": 1}, 1, 2_000_000),
    ("biquad", {"channels": 1}, 16, 200_000),
]
_ROUNDS = 7


def variants(streams: int, tokens: int) -> dict[str, dict[str, Any]]:
    random, shape = np.random.default_rng(0), (streams, tokens)

    def offsets(count: int) -> np.ndarray:
        return np.array(
            [0, *np.sort(random.integers(0, streams * tokens, count - 1)), streams * tokens]
        )

    return {
        "left padding": {
            "mask": np.arange(tokens) >= random.integers(1, tokens // 8, (streams, 1))
        },
        "1 in 8 masked": {"mask": random.random(shape) >= 1 / 8},
        "4 resets": {
            "reset": random.permuted(np.tile(np.arange(tokens) < 4, (streams, 1)), axis=1)
        },
        "1 in 8 reset": {"reset": random.random(shape) < 1 / 8},
        "long packed": {"offsets": offsets(streams + 1)},
        "packed, 16 each": {"offsets": offsets(streams * tokens // 16)},
        "reverse": {"reverse": True},
    }


def call(
    layer: recir.Layer, inputs: list[np.ndarray], vjp: bool, options: dict[str, Any]
) -> Callable[[], object]:
    streams = len(inputs[0])
    if "offsets" in options:
        streams = len(options["offsets"]) - 1
        inputs = [x.reshape(-1, x.shape[-1]) for x in inputs]
    state = layer.init(batch=streams)
    rows = np.ones((*inputs[0].shape[:-1], layer.recurrence.out_width), np.float32)
    if vjp:
        return lambda: layer.vjp(state, *inputs, **options)[2](rows)
    return partial(layer.run, state, *inputs, out=rows, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--vjp", action="store_true", help="time vjp and its pullback, on fewer tokens"
    )
    parser.add_argument("words", nargs="*")
    args = parser.parse_args()
    columns = ["Cell", "Streams", "Plain, ns a token", *variants(1, 16)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for cell, sizes, streams, tokens in WORKLOADS:
        name = " ".join([cell, *map(str, sizes.values())])
        if args.words and not any(word in name for word in args.words):
            continue
        tokens = min(tokens, max(128, tokens // 16)) if args.vjp else tokens
        weights, inputs = recir.cells.example_data(cell, tokens=tokens, batch=streams, **sizes)
        layer = recir.compile(recir.cells.get(cell, **sizes)).bind(weights)
        timed = partial(call, layer, list(inputs), args.vjp)
        pairs = np.array(
            [
                least_times(timed({}), timed(o), rounds=_ROUNDS)
                for o in variants(streams, tokens).values()
            ]
        )
        ratios = " | ".join(f"{plain / other:.2f}x" for plain, other in pairs)
        print(
            f"| {name} | {streams} | {pairs[:, 0].min() / streams / tokens * 1e9:.3g} | {ratios} |"
        )


if __name__ == "__main__":
    main()
