"""The check of masks, resets, packed sequences and runs in reverse."""

import numpy as np

from .data import same_bits, same_tensors
from .gradients import flat, furthest


def sequences(trial):
    rng, tokens = trial.rng, min(trial.tokens, 70)
    streams = trial.sequences(rng.choice((1, 2, 3, 5, 17 if tokens < 10 else 2)))
    lengths = np.minimum(trial.lengths(len(streams)), tokens)
    live = np.arange(tokens) < lengths[:, None]
    mask, reset = (
        _flags(rng, live.shape, (1, 1, 0.9, 0.4)),
        _flags(rng, live.shape, (0, 0, 0.1, 0.5)),
    )
    reverse, packed = rng.random() < 0.3, rng.random() < 0.3
    inputs = [np.where((live & mask)[..., None], x[streams, :tokens], np.nan) for x in trial.inputs]

    wanted, finals = np.zeros((*live.shape, trial.width), np.float32), []
    for stream, (sequence, length) in enumerate(zip(streams, lengths, strict=True)):
        state = trial.start(sequence, trial.reference)
        for token in range(length)[:: -1 if reverse else 1]:
            if reset[stream, token]:
                state = trial.reference.init()
            if mask[stream, token]:
                row = (x[stream, token] for x in inputs)
                wanted[stream, token] = trial.reference.step(state, *row)
        finals.append(state.to_dict())
    final = {name: np.stack([one[name] for one in finals]) for name in finals[0]}

    def laid_out(array):
        return trial.guarded(array[live] if packed else array)

    options = {"offsets": np.cumsum([0, *lengths])} if packed else {"lengths": lengths}
    options |= {"mask": laid_out(mask)} if not mask.all() else {}
    options |= {"reset": laid_out(reset)} if reset.any() else {}
    options |= {"reverse": True} if reverse else {}
    what, inputs = f"sequences: {', '.join(options)}", list(map(laid_out, inputs))
    state = trial.start(streams)
    rows = trial.layer.run(state, *inputs, threads=trial.threads(), **options)
    same_bits(rows, laid_out(wanted), what)
    same_tensors(state.to_dict(), final, what)

    def gradients(layer):
        rows, state, pullback = layer.vjp(trial.start(streams, layer), *inputs, **options)
        same_bits(rows, laid_out(wanted), f"vjp of {what}")
        same_tensors(state.to_dict(), final, f"vjp of {what}")
        return flat(pullback(trial.draw("dy", rows.shape)))

    if not trial.case.special and np.isfinite(rows).all() and rng.random() < 0.3:
        error, name = furthest(gradients(trial.layer), expected := gradients(trial.reference))
        tame = all(np.abs(array).max(initial=0) < 1e4 for array in expected.values())
        assert error < 1e-3 or not tame, f"vjp of {what}: {name} is off by {error:.3g}"


def _flags(rng, shape, shares):
    """In runs of one length, so that both long stretches and single tokens occur."""
    share, run = rng.choice(shares), rng.choice((1, 1, 4, 20))
    drawn = np.random.default_rng(rng.getrandbits(32)).random(shape) < share
    return drawn[:, np.arange(shape[1]) // run]
