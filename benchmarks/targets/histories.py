"""Nodes that keep a history."""

import time
from functools import partial

import numpy as np

import recir

from ..measuring import Call, WrongResult, aligned, timed
from ..yardstick.report import Rows, figure
from . import wavenet as model

_LENGTHS = (512, 51_200)
_BLOCK = 64


def _echo(length: int) -> recir.Layer:
    node = {
        "in": ["x"],
        "index": {"k": length, "o": 1},
        "inputs": ["x[o]"],
        "update": [f"line[k] = where(k, line[k - 1], x[0] + 0.5 * line[{length - 1}])"],
        "readout": f"y[o] = line[{length - 1}]",
    }
    return recir.compile(node).bind()


def _step(layer: recir.Layer) -> Call:
    return partial(layer.step, layer.init(), aligned([1]), out=aligned([0]))


def _worst_step(layer: recir.Layer, steps: int) -> float:
    """Each step's best of several passes: noise moves between passes, but a slow step does not."""
    clock, passes = time.perf_counter_ns, []
    for _ in range(4):
        step, stamps = _step(layer), [0] * (steps + 1)
        for number in range(steps + 1):
            step()
            stamps[number] = clock()
        passes.append(np.diff(stamps))
    return np.min(passes, axis=0).max() / 1e3


def delay() -> Rows:
    """A delay line with feedback at two lengths, in microseconds a token."""
    layers, steps = [_echo(length) for length in _LENGTHS], 3 * max(_LENGTHS)
    xs = aligned(np.random.default_rng(0).uniform(-1, 1, (8192, 1)))
    runs = [partial(layer.run, layer.init(), xs, out=aligned(xs)) for layer in layers]
    times = {
        "step": timed(*map(_step, layers)),
        "worst step": [_worst_step(layer, steps) for layer in layers],
        "run": [spent / len(xs) for spent in timed(*runs)],
    }
    return [["call", *(f"{length:,} samples" for length in _LENGTHS), "speed"]] + [
        [call, f"{short:.3g}", f"{long:.3g}", f"{short / long:.2f}x"]
        for call, (short, long) in times.items()
    ]


def wavenet() -> Rows:
    """A WaveNet with a sample as the token, and with a block of 64; microseconds a sample."""
    rng = np.random.default_rng(0)
    recs = [recir.compile(model.node(block)) for block in (None, _BLOCK)]
    weights = {w.tensor: rng.uniform(-0.2, 0.2, w.shape) for w in recs[0].weights}
    layers, signal = [rec.bind(weights) for rec in recs], aligned(rng.uniform(-1, 1, 4096))
    rows = [["samples a call", "by sample", "by block", "speed by sample"]]
    for samples in (_BLOCK, len(signal)):
        inputs = signal[:samples].reshape(-1, 1), signal[:samples].reshape(-1, _BLOCK)
        calls = [
            partial(layer.run, layer.init(), xs, out=aligned(xs))
            for layer, xs in zip(layers, inputs, strict=True)
        ]
        if not np.array_equal(*(call().ravel() for call in calls)):
            raise WrongResult("the two spellings of the WaveNet differ")
        by_sample, by_block = (spent / samples for spent in timed(*calls))
        rows.append(
            [str(samples), *map(figure, (by_sample, by_block)), f"{by_block / by_sample:.2f}x"]
        )
    return rows
