"""A case with its data, its compiled layer and what the reference interpreter makes of it."""

import contextlib
import functools
import random
import tempfile
import zlib
from pathlib import Path

import numpy as np

import recir

from . import hashing, internals
from .data import draw, same_bits, same_tensors, stored
from .guards import Guards

# The reference is slow, so the streams of a batch repeat this many sequences.
SEQUENCES = 3
_MOST_WORK = 2_000_000  # in one sequence


@contextlib.contextmanager
def trial_of(case):
    rng = random.Random(case.seed)
    guards = Guards(rng)
    lowered = {name: rng.choice(values) for name, values in internals.THRESHOLDS.items()}
    caches = rng.choice(internals.CACHES) if case.lowered else None
    with (
        tempfile.TemporaryDirectory() as folder,
        np.errstate(all="ignore"),
        internals.with_recirs_functions(),
        internals.patched(lowered if case.lowered else {}),
        internals.with_random_heuristics(rng) if case.lowered else contextlib.nullcontext(),
        internals.on_machine(case.machine, case.optimised, caches),
        hashing.hashing() if case.hashed else contextlib.nullcontext(),
    ):
        trial = Trial(case, rng, guards, Path(folder))
        with internals.patched({internals.ALLOCATOR: guards.on_cache_line}):
            yield trial
    guards.check()


class Trial:
    def __init__(self, case, rng, guards, folder):
        self.case, self.rng, self.guarded, self.folder = case, rng, guards, folder
        rec = recir.compile(case.node, "reference")
        self.tokens = min(case.tokens, max(3, _MOST_WORK // internals.work(case.node)))
        self.width = rec.out_width
        weights = {w.tensor: self.draw(w.tensor, w.shape) for w in rec.weights}
        self.stored, self.weights = stored(weights, case.stored, folder)
        self.inputs = [self.draw(x.value, (SEQUENCES, self.tokens, x.numel)) for x in rec.inputs]
        whole = (*case.node.get("integers", ()), "fault")  # these start from their init, or from 0
        drawn = (s for s in rec.state if not s.init_body and s.name not in whole)
        self.given = {s.name: self.draw(s.name, (SEQUENCES, *s.shape)) for s in drawn}
        self.reference = rec.bind(self.weights)
        self._expected = {}

    def draw(self, name, shape):
        """By name, so that a tensor keeps its values while the rest of a node shrinks."""
        rng = np.random.default_rng([self.case.seed, zlib.crc32(name.encode())])
        return hashing.draw(rng, shape) if self.case.hashed else draw(rng, shape, self.case.special)

    @functools.cached_property
    def rec(self):
        schedule = recir.Schedule(**self.case.schedule)
        return recir.compile(self.case.node, schedule=schedule, cache=False)

    @functools.cached_property
    def layer(self):
        return self.rec.bind(self.stored)

    def start(self, sequences, layer=None):
        """The first state of one sequence, or of a batch with a list of them."""
        batch = None if np.ndim(sequences) == 0 else len(sequences)
        values = {name: array[sequences] for name, array in self.given.items()}
        return (layer or self.layer).init(values, batch=batch)

    def sequences(self, streams=None):
        """The sequence that each stream of a batch takes."""
        return [self.rng.randrange(SEQUENCES) for _ in range(streams or self.case.streams)]

    def lengths(self, streams):
        whole, rng = self.tokens, self.rng
        ragged = [
            rng.choice((whole, whole, whole - 1, rng.randint(0, whole))) for _ in range(streams)
        ]
        return np.array(ragged if rng.random() < 0.7 else [whole] * streams)

    def threads(self):
        return self.rng.choice((1, 2, 2, 3, 4, 7))

    def rows(self, *at):
        """Those rows of each input, between guards."""
        return [self.guarded(x[at]) for x in self.inputs]

    def padded(self, sequences, live):
        """A batch's inputs, with NaN wherever a token is not to be read."""
        return [self.guarded(np.where(live[..., None], x[sequences], np.nan)) for x in self.inputs]

    def out(self, *leading):
        return self.guarded(np.full((*leading, self.width), 9, np.float32))

    def expected(self, sequence):
        """The rows, and the state after each number of tokens from 0."""
        if sequence not in self._expected:
            state = self.start(sequence, self.reference)
            rows, states = [], [state.to_dict()]
            for token in zip(*(x[sequence] for x in self.inputs), strict=True):
                rows.append(self.reference.step(state, *token))
                states.append(state.to_dict())
            self._expected[sequence] = np.array(rows), states
        return self._expected[sequence]

    def check_rows(self, what, rows, sequences, starts, counts):
        """Each stream has so many rows from its start on, and then zeros."""
        wanted = np.zeros_like(rows)
        for stream, (sequence, start, count) in enumerate(
            zip(sequences, starts, counts, strict=True)
        ):
            wanted[stream, :count] = self.expected(sequence)[0][start : start + count]
        same_bits(rows, wanted, what)

    def check_states(self, what, state, sequences, tokens):
        """Each stream stands after its number of tokens."""
        each = [self.expected(s)[1][count] for s, count in zip(sequences, tokens, strict=True)]
        wanted = {name: np.stack([one[name] for one in each]) for name in each[0]}
        same_tensors(state.to_dict(), wanted, what)
