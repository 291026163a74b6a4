"""Every way to run a node forwards. Each check takes a `Trial`."""

import pickle
from itertools import pairwise

import exported
import numpy as np

import recir

from .data import same_bits, same_tensors


def run(trial):
    """One stream: at once, token by token and in chunks."""
    rng, tokens = trial.rng, trial.tokens
    same_tensors(dict(trial.layer.weights), dict(trial.reference.weights), "weights")
    rows, states = trial.expected(0)
    chunks = sorted([0, tokens, *(rng.randint(0, tokens) for _ in range(4))])
    for cuts in [0, tokens], range(tokens + 1), chunks:
        for threads in {1, trial.threads()}:
            state = trial.start(0)
            for start, stop in pairwise(cuts):
                call, at = ("step", start) if stop == start + 1 else ("run", slice(start, stop))
                out = trial.out(*rows[at].shape[:-1])
                getattr(trial.layer, call)(state, *trial.rows(0, at), out=out, threads=threads)
                what = f"{call}: tokens {start} to {stop}, threads={threads}"
                same_bits(out, rows[at], what)
                if stop == tokens or cuts is chunks:
                    same_tensors(state.to_dict(), states[stop], what)


def advance(trial):
    """One stream in chunks, and a batch of streams of different lengths, without rows."""
    rng, layer, tokens = trial.rng, trial.layer, trial.tokens
    state = trial.start(0)
    for start, stop in pairwise(sorted({0, rng.randint(0, tokens), tokens})):
        layer.advance(state, *trial.rows(0, slice(start, stop)), threads=trial.threads())
        same_tensors(state.to_dict(), trial.expected(0)[1][stop], f"advance: to token {stop}")
    sequences = trial.sequences()
    state, lengths = trial.start(sequences), trial.lengths(len(sequences))
    inputs = trial.padded(sequences, np.arange(tokens) < lengths[:, None])
    layer.advance(state, *inputs, lengths=lengths, threads=trial.threads())
    trial.check_states("advance: a batch", state, sequences, lengths)


def batch(trial):
    """Streams of different lengths at once, and then steps before a run."""
    layer, tokens, sequences = trial.layer, trial.tokens, trial.sequences()
    streams, lengths = len(sequences), trial.lengths(len(sequences))
    for threads in {1, trial.threads()}:
        what = f"batch: threads={threads}"
        state, out = trial.start(sequences), trial.out(streams, tokens)
        inputs = trial.padded(sequences, np.arange(tokens) < lengths[:, None])
        layer.run(state, *inputs, lengths=lengths, threads=threads, out=out)
        trial.check_rows(what, out, sequences, [0] * streams, lengths)
        trial.check_states(what, state, sequences, lengths)

        what = f"batch steps: threads={threads}"
        state, cut = trial.start(sequences), min(tokens, 3)
        steps = [
            layer.step(state, *trial.rows(sequences, t), out=trial.out(streams), threads=threads)
            for t in range(cut)
        ]
        rest = layer.run(state, *trial.rows(sequences, slice(cut, None)), threads=threads)
        rows = np.concatenate([np.stack(steps, 1), rest], 1)
        trial.check_rows(what, rows, sequences, [0] * streams, [tokens] * streams)


def states(trial):
    """A batch whose streams stand at different tokens is copied, reordered, stored and reset."""
    rng, layer, sequences = trial.rng, trial.layer, np.array(trial.sequences())
    state, done = trial.start(sequences), np.zeros(len(sequences), int)
    for _ in range(5):
        left = trial.tokens - done
        stepping = left.all() and rng.random() < 0.3
        counts = np.array([1 if stepping else rng.randint(0, (n + 1) // 2) for n in left])
        at = np.minimum(done[:, None] + np.arange(counts.max()), trial.tokens - 1)
        if stepping:
            rows = layer.step(state, *trial.rows(sequences, done))[:, None]
        else:
            inputs = trial.rows(sequences[:, None], at)
            rows = layer.run(state, *inputs, lengths=counts, threads=trial.threads())
        trial.check_rows("states: rows", rows, sequences, done, counts)
        done += counts
        change = rng.choice(("copy", "take", "take", "to_dict", "pickle", "checkpoint", "reset"))
        if change == "take":
            taken = rng.choices(range(len(done)), k=rng.choice((1, 3, len(done), len(done) + 1)))
            state, sequences, done = state.take(taken), sequences[taken], done[taken]
        elif change == "reset":
            _check_reset(trial, state.copy())
        else:
            state = _reopened(trial, state, change)
        trial.check_states(f"states: after {change}", state, sequences, done)


def _reopened(trial, state, how):
    layer = trial.layer
    if how == "copy":
        return state.copy()
    if how == "to_dict":
        return layer.init(state.to_dict(), batch=state.batch)
    if how == "pickle":
        return pickle.loads(pickle.dumps(state))
    state.save(path := trial.folder / "state.safetensors")
    other = layer.init(batch=state.batch)
    other.load(path)
    return other


def _check_reset(trial, state):
    rows = [stream for stream in range(state.batch) if trial.rng.random() < 0.5]
    wanted = state.to_dict()
    for name, first in trial.reference.init().to_dict().items():
        wanted[name][rows] = first
    trial.layer.reset(state, rows=rows)
    same_tensors(state.to_dict(), wanted, "states: after reset")


def trace(trial):
    sequences = trial.sequences(min(trial.case.streams, 3))
    lengths = trial.lengths(len(sequences))
    inputs = trial.padded(sequences, np.arange(trial.tokens) < lengths[:, None])
    reference, state = trial.reference, trial.start(sequences)
    wanted = reference.trace(trial.start(sequences, reference), *inputs, lengths=lengths)
    names = trial.rng.sample(list(wanted), trial.rng.randint(1, len(wanted)))
    found = trial.layer.trace(state, *inputs, names=names, lengths=lengths)
    same_tensors(found, {name: wanted[name] for name in names}, "trace")
    trial.check_states("trace: state", state, sequences, lengths)


def buffers(trial):
    """The step on arrays that are all the caller's."""
    rec, (rows, states) = trial.rec, trial.expected(0)
    weights = [trial.guarded(trial.weights[w.tensor].reshape(w.shape)) for w in rec.weights]
    own = {name: trial.guarded(np.full_like(first, 9)) for name, first in states[0].items()}
    assert rec.explain()
    rec.init(weights, own)
    same_tensors(own, trial.reference.init().to_dict(), "buffers: init")
    for name, given in trial.given.items():
        own[name][...] = given[0]
    for token in range(min(trial.tokens, 5)):
        rec.step(trial.rows(0, token), weights, own, out := trial.out())
        same_bits(out, rows[token], f"buffers: token {token}")
        same_tensors(own, states[token + 1], f"buffers: token {token}")


def chain(trial):
    """The node between two others, as one layer."""
    widths = {each.value: each.numel for each in trial.rec.inputs}  # inputs may share a value
    width = sum(widths.values())
    ends = [recir.compile(_leaky(n), "reference").bind() for n in (width, trial.width)]
    x = trial.draw("chain", (trial.tokens, width))
    joined = ends[0].run(ends[0].init(), x)
    values = dict(zip(widths, np.split(joined, np.cumsum([*widths.values()])[:-1], 1), strict=True))
    parts = [values[each.value] for each in trial.rec.inputs]
    wanted = ends[1].run(ends[1].init(), trial.reference.run(trial.reference.init(), *parts))
    first, last = (recir.compile(_leaky(n), cache=False).bind() for n in (width, trial.width))
    both = recir.chain([first, trial.layer, last])
    same_bits(both.run(both.init(), trial.guarded(x), threads=trial.threads()), wanted, "chain")


def _leaky(width):
    return {
        "in": ["x"],
        "index": {"i": width},
        "inputs": ["x[i]"],
        "update": ["h[i] = 0.25 * h[i] + x[i]"],
        "readout": "y[i] = h[i]",
    }


def c(trial):
    """The exported C, under one of the toolchains that the machine has."""
    rng, inputs = trial.rng, [x[0] for x in trial.inputs]
    toolchains = [each for each in exported.TOOLCHAINS.values() if not each.lacks]
    if not toolchains:
        return
    toolchain = rng.choice(toolchains)
    if rng.random() < 0.7:
        where = rng.choice(["embedded", "external"])
        found = exported.run_layer(trial.layer, inputs, toolchain, where)
    else:
        weights = [trial.weights[w.tensor] for w in trial.rec.weights]
        found = exported.run_recurrence(trial.rec, weights, inputs, toolchain)
    what, state = f"c: {toolchain.compiler[0]} {toolchain.flags}", trial.reference.init()
    wanted = trial.reference.run(state, *inputs)
    for rows, final in found.passes:
        same_bits(rows, wanted, what)
        same_tensors(final, state.to_dict(), what)
    assert not found.selftest, f"{what}: the self-test fails"
