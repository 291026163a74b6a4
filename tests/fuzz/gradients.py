"""The check of `vjp`."""

import json

import numpy as np

import recir
from recir.ir import FAULT

from .data import same_bits, same_tensors


def vjp(trial):
    rng, node = trial.rng, trial.case.node
    sequences = trial.sequences(min(trial.case.streams, 2))
    lengths = trial.lengths(len(sequences))
    live = np.arange(trial.tokens) < lengths[:, None]
    inputs, through_init = trial.padded(sequences, live), rng.random() < 0.3
    dy = trial.draw("dy", (*live.shape, trial.width))
    dy = trial.guarded(np.where(live[..., None], dy, np.nan))
    first = trial.start(sequences, trial.reference).to_dict()
    dstate = {
        name: trial.draw(f"d.{name}", tensor.shape)
        for name, tensor in first.items()
        if tensor.dtype.kind == "f"
    }

    def gradients(layer, **options):
        state = None if through_init else layer.init(first, batch=len(sequences))
        rows, after, pullback = layer.vjp(state, *inputs, lengths=lengths, **options)
        return rows, after.to_dict(), flat(pullback(dy, dstate))

    rows, final, found = gradients(trial.layer)
    wanted_rows, wanted_final, narrow = gradients(trial.reference)
    same_bits(rows, wanted_rows, "vjp rows")
    same_tensors(final, wanted_final, "vjp state")
    same_tensors(gradients(trial.layer, threads=3)[2], found, "vjp threads")
    if trial.case.schedule and rng.random() < 0.3:
        default = recir.compile(node, cache=False).bind(trial.weights)
        same_tensors(found, gradients(default)[2], "vjp schedule")

    if trial.case.special or not all(np.isfinite(a).all() for a in (rows, *final.values())):
        return
    if all(np.abs(array).max(initial=0) < 1e6 for array in narrow.values()):
        bad = [key for key, array in found.items() if not np.isfinite(array).all()]
        assert not bad, f"vjp finite: the reference's gradients are, but not {bad}"

    exact = recir.compile(node, "reference", dtype="float64")
    wide = gradients(exact.bind(trial.weights))[2]
    # Where float32 itself cannot follow float64, there is nothing to compare with.
    if furthest(narrow, wide)[0] > 2e-5:
        return
    error, name = furthest(found, wide)
    assert error < 1e-3, f"vjp values: {name} is off by {error:.3g} of its largest element"
    if "detach" not in json.dumps(node):
        given = {} if through_init else first
        # A state `fault` that has moved from 0 says that a guard has failed.
        floats = {name: given[name] for name in dstate if name in given and name != FAULT}
        point = flat(recir.Gradients(inputs, trial.weights, floats))
        _check_slope(exact, point, given, found, lengths, np.nan_to_num(dy), dstate)


def flat(gradients):
    """Every gradient, by its group and its name."""
    groups = gradients._asdict() | {"inputs": dict(enumerate(gradients.inputs))}
    return {(g, k): a for g, group in groups.items() for k, a in group.items() if a is not None}


def furthest(found, wanted):
    errors = []
    for key, array in wanted.items():
        scale = 1 + np.abs(array).max(initial=0)
        error = np.abs(found[key] - array).max(initial=0) / scale
        errors.append((error if np.isfinite(error) and scale < 1e6 else np.inf, str(key)))
    return max(errors)


def _check_slope(exact, point, given, found, lengths, dy, dstate):
    """Central differences along one direction, which owe nothing to the reference's gradients."""
    rng = np.random.default_rng(0)
    direction = {key: rng.standard_normal(array.shape) for key, array in point.items()}

    def loss(distance):
        moved = {"inputs": {}, "weights": {}, "state": dict(given)}
        for key, array in point.items():
            moved[key[0]][key[1]] = array + distance * direction[key]
        layer = exact.bind(moved["weights"])
        state = layer.init(moved["state"], batch=len(lengths))
        total = np.vdot(layer.run(state, *moved["inputs"].values(), lengths=lengths), dy)
        return total + sum(np.vdot(a, dstate[name]) for name, a in state.to_dict(dstate).items())

    step = 1e-7
    below, here, above = loss(-step), loss(0), loss(step)
    slope = sum(np.vdot(found[key], direction[key]) for key in point)
    scale = 1 + np.sqrt(sum(np.square(found[key], dtype=float).sum() for key in point))
    # There is no kink in between, and the loss is not so large that it swallows the step.
    if max(abs(above - 2 * here + below), np.spacing(abs(here))) / step < 1e-4 * scale:
        difference = (above - below) / (2 * step)
        assert abs(difference - slope) < 2e-3 * scale, f"vjp slope: {slope}, not {difference}"
