"""Ways to run a layer, and to compare what they give."""

import numpy as np
from fuzz.data import same_bits


def same_results(actual, expected):
    same_bits(actual[0], expected[0])
    assert actual[1].keys() == expected[1].keys()
    for name in expected[1]:
        same_bits(actual[1][name], expected[1][name])


def by_run(layer, inputs, batch=None, **options):
    state = layer.init(batch=batch)
    return layer.run(state, *inputs, **options), state.to_dict()


def by_step(layer, inputs):
    state = layer.init()
    return np.array([layer.step(state, *row) for row in zip(*inputs, strict=True)]), state.to_dict()


def by_buffers(rec, weights, inputs):
    state = {record.name: np.empty(record.shape, "f4") for record in rec.state}
    out = np.empty((len(inputs[0]), rec.out_width), "f4")
    rec.init(weights, state)
    for token, row in enumerate(out):
        rec.step([rows[token] for rows in inputs], weights, state, row)
    return out, state
