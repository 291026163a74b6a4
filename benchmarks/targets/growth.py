"""Costs that should grow no faster than the job: batches, and compiling."""

import time
from functools import partial

import numpy as np

import recir

from ..measuring import aligned, in_turn, timed
from ..unbundled.sides import drawn
from ..yardstick.report import Rows

_STREAMS = (2, 3, 5, 16, 17)
_BATCHED = {
    "fir": {},
    "fir, 65,536 taps": {"k": 65_536},
    **{name: {} for name in ("comb", "rolling_mean", "equaliser", "lstm_tiny", "kalman_12")},
    **{name: {} for name in ("lif", "titans", "wave_2d")},
}


def _batch_over_streams(layer: recir.Layer, inputs: list[np.ndarray], streams: int) -> float:
    """`inputs` are those of one stream's step, or of its run."""
    advance = layer.step if inputs[0].ndim == 1 else layer.run
    stacked = [aligned([x] * streams) for x in inputs]
    out = aligned(np.zeros((*stacked[0].shape[:-1], layer.recurrence.out_width)))
    together = partial(advance, layer.init(batch=streams), *stacked, out=out)
    apart = [
        partial(advance, layer.init(), *(x[b] for x in stacked), out=out[b]) for b in range(streams)
    ]
    batch, one_by_one = timed(together, in_turn(apart), rounds=2)
    return one_by_one / batch


def batches() -> Rows:
    """A batch's speed over that of its streams one by one, by the number of streams."""
    rows = [["node", *map(str, _STREAMS)]]
    for title, sizes in _BATCHED.items():
        layer, inputs = drawn(title.partition(",")[0], **sizes)
        for form, tokens in (("step", 0), ("run of 64", slice(64))):
            part = [x[tokens] for x in inputs]
            ratios = (_batch_over_streams(layer, part, streams) for streams in _STREAMS)
            rows.append([f"{title}: {form}", *(f"{ratio:.2f}x" for ratio in ratios)])
    return rows


def _node(index: dict[str, int], term: str, **more: object) -> dict:
    fixed = {"in": ["x"], "index": index, "inputs": ["x[i]"], "readout": "y[i] = h[i]"}
    return fixed | {"update": [f"h[i] = 0.5 * h[i] + {term}"], **more}


def _shifted_terms(count: int) -> dict:
    return _node({"i": 4096}, " + ".join(f"x[i - {k}]" for k in range(count)))


def _layers(count: int) -> dict:
    lets = ["u0[i] = x[i] + h[i]"]
    lets += [f"u{n + 1}[i] = tanh(sum(j, W[{n},i,j] * u{n}[j]))" for n in range(count)]
    index = {"n": count, "i": 32, "j": 32}
    return _node(index, f"u{count}[i]", let=lets, weights={"W[n,i,j]": "W"})


def _compile_seconds(node: dict, gradient: bool) -> float:
    """From the node to the end of its first call, without the disk cache."""
    start = time.process_time()
    rec = recir.compile(node, cache=False)
    layer = rec.bind({w.tensor: np.zeros(w.shape) for w in rec.weights})
    xs = np.ones((2, rec.out_width), np.float32)
    if gradient:
        rows, _, pullback = layer.vjp(layer.init(), xs)
        pullback(rows)
    else:
        layer.run(layer.init(), xs)
    return time.process_time() - start


def compiles() -> Rows:
    """Seconds to compile a node, and one of five times its size."""
    _compile_seconds(_layers(1), gradient=True)  # loads numba
    rows = [["node", "sizes", "small, s", "large, s", "ratio"]]
    for title, make, size, gradient in (
        ("shifted terms", _shifted_terms, 800, False),
        ("sums", _layers, 50, False),
        ("sums, with the gradient", _layers, 49, True),  # not 50, whose run is now compiled
    ):
        small, large = (_compile_seconds(make(n), gradient) for n in (size, 5 * size))
        times = f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}x"
        rows.append([title, f"{size}, {5 * size}", *times])
    return rows
