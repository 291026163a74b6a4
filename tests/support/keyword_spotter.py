"""A keyword spotter for a microcontroller: 10 ms of samples in, and a score for 12 words out."""

from digests import noise
from nodes import node_of

import recir
from recir import cells

HOP = 160
_SCORES = node_of(
    {"w": 12, "j": 64},
    ["h[j]"],
    ["mean[w] = 0.75 * mean[w] + 0.25 * sigmoid(sum(j, W[w,j] * h[j]) + b[w])"],
    "y[w] = mean[w]",
    weights={"W[w,j]": "W", "b[w]": "b"},
)


def spotter(**options):
    def bound(node):
        rec = recir.compile(node, **options)
        return rec.bind({w.tensor: noise(w.tensor, w.shape, -0.2, 0.2) for w in rec.weights})

    nodes = (
        cells.frames(size=512, hop=HOP, window="hann"),
        cells.rfft(size=512),
        cells.mel(size=512, bands=40, log=True),
        cells.gru(input_size=40, hidden_size=64),
        _SCORES,
    )
    return recir.chain([bound(node) for node in nodes])
