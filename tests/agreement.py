"""Checks that every way of running a random node gives the same bits.

`python tests/agreement.py FIRST LAST` tries a range of seeds; the tests try a few.
"""

import random
import sys
from itertools import pairwise

import numpy as np
from random_nodes import random_case

import recir
from recir.engine import sequences


def same_bits(actual, expected):
    """Any NaN matches any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    differ = (actual.view("u4") != expected.view("u4")) & ~(np.isnan(actual) & np.isnan(expected))
    assert not differ.any(), (
        f"at {np.argwhere(differ)[0]}: {actual[differ][0]}, {expected[differ][0]}"
    )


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


def by_chunks(layer, inputs, rng):
    state, tokens = layer.init(), len(inputs[0])
    cuts = [0, *sorted(rng.choices(range(tokens + 1), k=2)), tokens]
    pieces = [layer.run(state, *(x[a:b] for x in inputs)) for a, b in pairwise(cuts)]
    return np.concatenate(pieces), state.to_dict()


def random_schedule(rng, node):
    targets = [*node.get("let", []), *node["update"], node["readout"]]
    lanes = [
        name.strip() for text in targets for name in text.split("]")[0].split("[")[1].split(",")
    ]
    options = {
        "lane": lanes,
        "vector_width": [1, 2, 4, 8, 16],
        "registers": [1, 2, 3, 8],
        "unroll": [1, 3, 9],
        "jam": [1, 3, 5],
        "time_block": [1, 2, 3, 7],
        **dict.fromkeys(
            ["fuse", "inline", "in_place", "alternate", "tile_time"], (False, True, True)
        ),
        "batch_lanes": [False, True],
    }
    return recir.Schedule(**{k: rng.choice(v) for k, v in options.items() if rng.random() < 0.5})


def check_against_reference(seed):
    """Step, run and the buffer-owning step agree, and EXACT nodes equal the reference."""
    node, weights, inputs = random_case(seed, rounding=seed % 4 == 3)
    rec = recir.compile(node, cache=False)
    layer = rec.bind(weights)
    result = by_step(layer, inputs)
    same_results(by_run(layer, inputs), result)
    same_results(by_buffers(rec, weights, inputs), result)
    if rec.exact:
        same_results(result, by_run(recir.compile(node, "reference").bind(weights), inputs))


def check_rounding_against_reference(seed):
    node, weights, inputs = random_case(seed, rounding=True, smooth=True)
    rows, expected = (
        by_run(recir.compile(node, b).bind(weights), inputs)[0] for b in ("numba", "reference")
    )
    np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-5 * max(1, np.abs(expected).max()))


def check_across_schedules(seed):
    """Another schedule, chunks, batch positions, lengths, threads and traces change no bit."""
    rng = random.Random(seed)
    node, weights, inputs = random_case(seed, rounding=seed % 2 == 1)
    default = recir.compile(node, cache=False).bind(weights)
    expected = by_step(default, inputs)
    layer = recir.compile(node, schedule=random_schedule(rng, node), cache=False).bind(weights)
    same_results(by_chunks(layer, inputs, rng), expected)
    same_results(by_run(layer, inputs, threads=rng.choice([2, 3, 5])), expected)

    streams, tokens = rng.choice([2, 3, 5, 16, 19]), len(inputs[0])
    place = rng.randrange(streams)
    batch = [np.stack([np.roll(x, s - place, 1) for s in range(streams)]) for x in inputs]
    lengths = [tokens if s == place else rng.randint(0, tokens) for s in range(streams)]
    lengths = lengths if rng.random() < 0.5 else [tokens] * streams
    rows, state = by_run(layer, batch, streams, lengths=lengths, threads=rng.choice([1, 2, 3]))
    for stream in {place, 0, streams - 1}:
        length = lengths[stream]
        alone = by_step(default, [x[stream, :length] for x in batch]) if length else None
        if alone:
            same_results((rows[stream, :length], {k: v[stream] for k, v in state.items()}), alone)
        assert not rows[stream, length:].any()

    state = layer.init(batch=streams)
    same_bits(layer.step(state, *(x[:, 0] for x in batch))[place], expected[0][0])
    if seed % 3 == 0:
        traced = layer.trace(layer.init(), *inputs)
        same_bits(list(traced.values())[-1].reshape(tokens, -1), expected[0])
        for name, final in expected[1].items():
            same_bits(traced[name][-1], final)


if __name__ == "__main__":
    import warnings

    warnings.simplefilter("ignore", recir.RecirWarning)
    sequences._WORTH_A_THREAD = 1
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        check = check_across_schedules if seed % 5 < 2 else check_against_reference
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"{check.__name__}({seed}): {error!r:.300}", flush=True)
    print(f"{failures} failures")
    sys.exit(bool(failures))
