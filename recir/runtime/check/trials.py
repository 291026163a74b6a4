"""The trials that a kernel has to pass. Each is an equality of bits, in which all NaNs are one.

Calls for one token of one stream are held to the interpreter. Every other way to call the kernel
is then held to those: blocks and remainders, rings that wrap, and groups of streams. The sizes of
the trials follow from the node alone, so that a verdict does not depend on the machine's load.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recir import ir, reference
from recir.compiler.limbs import with_limbs
from recir.errors import CompilerError
from recir.reference.forward import quiet_ieee
from recir.runtime.base import Arrays
from recir.runtime.check import caches, data, expected
from recir.runtime.check.data import Data
from recir.runtime.check.harness import Harness
from recir.runtime.kernels import Kernel, Kernels
from recir.runtime.masks.gating import RESET
from recir.runtime.weights import Weights

_LARGE = 2**20  # weights, beyond which generating and packing a second set would take too long
_HUGE = 2**24
_SMALL = 2**12
_GAINS = (1.0, 0.25, 0.02, 1.1, 0.9)
# In about a microsecond each. Compiling takes some 500 for an expression.
_BUDGET, _PER_EXPRESSION = 5000, 40
_MOST_TOKENS = 32
_MANY_CALLS = 500
_REMAINDER = 7
_SEQUENCES = 3  # that the streams of a group repeat

Cuts = list[int]  # from 0 to the number of tokens


class _Draw(NamedTuple):
    """One set of weights. `gain` is None for a layer's own."""

    gain: float | None
    packed: Arrays
    values: Mapping[str, Any]


class Trials:
    """Tests the kernels of one node, and remembers the interpreter's results between them."""

    def __init__(self, kernels: Kernels, own: Weights | None, short: Set[ir.Index]) -> None:
        """`short` has the indices of the caches that are cut short."""
        node = self._node = caches.shortened(kernels.node, short, caches.ROWS)
        self._own, self._types, self._is_short = own, kernels.types, bool(short)
        # A position starts in the first half, which leaves room for a sequence.
        self._data = Data(caches.shortened(kernels.node, short, caches.ROWS // 2))
        self._checksums: dict[tuple[float | None, int], dict[str, int]] = {}
        self._size = sum(weight.numel for weight in node.weights)
        self._budget = _BUDGET + _PER_EXPRESSION * len(node.expressions)
        self._interpreting = 250 + sum(
            5 * sum(1 for _ in ir.postorder(a.body)) * np.prod([s.over.size for s in a.scans])
            for a in node.assignments
        )

    def run(self, kernel: Kernel) -> None:
        """Raises `CompilerError` if the kernel fails one."""
        with quiet_ieee():
            if kernel.plan.spec.work.init:
                return self._init(kernel)
            is_telling = False  # NaNs and infinities may hide a fault
            for draw in self._draws(kernel):
                harness = Harness(kernel, draw.packed, self._is_short)
                if is_telling:
                    self._tokens(harness, draw, most=1)
                else:
                    is_telling = all([self._tokens(harness, draw), self._sequences(harness, 0)])
                    for style in self._further_styles(harness):
                        self._sequences(harness, style)
                # What is derived from weights alone sees only one set of data in each draw.
                if is_telling and not (kernel.prepare and self._size < _SMALL):
                    return None

    def _further_styles(self, harness: Harness) -> tuple[int, ...]:
        """Large values reach the math functions' slow paths.

        States show few of the tokens, so without rows other terms get to dominate a sum too.
        """
        if self._calls(harness.kernel) <= _MANY_CALLS:
            return ()
        return (data.LARGE,) if harness.outputs else (data.LARGE, data.SMALL, data.POSITIVE)

    def _draws(self, kernel: Kernel) -> Iterator[_Draw]:
        size, own = self._size, self._own
        has_own = own is not None and size > 0 and _is_varied(own.packed_for(kernel))
        gains: list[float | None] = [*_GAINS] if size else [1.0]
        if has_own:
            gains.insert(size <= _LARGE, None)
            gains = gains[:1] if size > _HUGE else gains
        for gain in gains:
            if gain is None:
                assert own is not None
                yield _Draw(None, own.packed_for(kernel), own.sliceable())
            else:
                stored = self._weights(self._node.weights, gain)
                values = {name: tensor.values() for name, tensor in stored.items()}
                yield _Draw(gain, Weights(stored, kernel).packed_for(kernel), values)

    def _weights(self, weights: Sequence[ir.Weight], gain: float) -> dict[str, Any]:
        rng, draw = np.random.default_rng(_GAINS.index(gain)), self._data.weight
        return {w.name: draw(rng, w, self._types.get(w.name, "F32"), gain) for w in weights}

    def _init(self, kernel: Kernel) -> None:
        node, rng = self._node, np.random.default_rng(0)
        read = {read.tensor for start in node.init for read in ir.reads_of(start.body)}
        node = replace(node, weights=tuple(w for w in node.weights if w.name in read))
        for gain in _GAINS:
            given = {name: w.values() for name, w in self._weights(node.weights, gain).items()}
            harness = Harness(kernel, given)
            for name, width in harness.inputs.items():
                given[name] = self._data.values(rng, name, width, 0).reshape(1, 1, width)
            if kernel.plan.derivative is None:
                wanted = with_limbs(reference.init(node, given, functions=expected.FUNCTIONS))
            else:
                wanted = expected.backward(kernel.plan.derivative, given)
            block = np.zeros((1, harness.states.size), np.float32)
            found = harness.call(block, given, [range(1)]) | harness.read_carried(block)
            wanted = {name: wanted[name] for name in found}
            _compare(_checksums(found), _checksums(wanted), "the interpreter")
            if _is_finite(found):
                return

    def _given(self, harness: Harness, seed: int, tokens: int, style: int) -> Arrays:
        """States, and inputs as `[1, tokens, width]`. The node's own are alike for every kernel."""
        rng, draw = np.random.default_rng([seed, tokens]), self._data.values
        sizes = {tensor.name: tensor.numel * tokens for tensor in self._node.inputs}
        sizes |= {tensor.name: tensor.numel for tensor in self._node.states}
        sizes |= {name: width * tokens for name, width in harness.inputs.items()}
        tame = self._node.integers if self._is_short else ()  # so that positions stay in range
        given = {
            name: draw(rng, name, size, 0 if name in tame else style)
            for name, size in (sizes | harness.states.tensors).items()
        }
        if RESET.name in given:  # every other single token, and one in five of a sequence
            flags = rng.random(tokens) < 0.2 if tokens > 1 else [seed % 2]
            given[RESET.name] = np.array(flags, np.float32)
        return with_limbs(given) | {n: given[n].reshape(1, tokens, -1) for n in harness.inputs}

    def _tokens(self, harness: Harness, draw: _Draw, most: int = _MOST_TOKENS) -> bool:
        """Tries single tokens from unrelated states. Returns whether most results are finite."""
        size = sum(harness.states.tensors.values()) if self._is_short else harness.states.size
        cost = self._interpreting + harness.kernel.interface.work / 1000 + size / 50
        fewest = 4 if cost < self._budget else 2 if cost < 50 * _BUDGET else 1
        count = int(min(most, max(fewest, self._budget / cost)))
        is_telling = False
        for number in range(count):
            given = self._given(harness, number, 1, number)
            is_telling |= self._token(harness, draw, number, given)
        return is_telling

    def _token(self, harness: Harness, draw: _Draw, number: int, given: Arrays) -> bool:
        block = harness.block([given], [number])
        rows = harness.call(block, given, [range(1)])
        wanted = self._wanted(harness, draw, number, given)
        # A backward kernel leaves out the states that no gradient needs.
        states = {name: x for name, x in harness.read(block).items() if name in wanted}
        try:
            for found in rows, states:  # a traced state is in both
                _compare(_checksums(found), wanted, "the interpreter")
        except CompilerError:
            if not self._is_short:
                raise
            kernel = harness.kernel
            whole, given = (
                Trials(kernel.owner, self._own, set()),
                caches.padded(given, harness.forward),
            )
            return whole._token(Harness(kernel, draw.packed), draw, number, given)
        return _is_finite(rows | states)

    def _wanted(self, harness: Harness, draw: _Draw, number: int, given: Arrays) -> dict[str, int]:
        node, derivative = self._node, harness.kernel.plan.derivative
        names = {*harness.forward.tensors, *(() if derivative else harness.outputs)}
        known = self._checksums.setdefault((draw.gain, number), {})
        if not names <= known.keys():
            values = with_limbs(
                expected.token(node, draw.values, _without_reset(node, draw, given))
            )
            known |= _checksums({n: values[n] for n in {*names, node.readout.target.name}})
        if derivative is None:
            return known
        weights = {name: value[...] for name, value in draw.values.items()}
        values = expected.backward(derivative, weights | given)
        names = {*harness.outputs, *derivative.updates}
        return {n: known[n] if n in known else expected.checksum(values[n]) for n in names}

    def _sequences(self, harness: Harness, style: int) -> bool:
        """Compares ways to cut a sequence into calls. Returns whether most results are finite."""
        kernel = harness.kernel
        if not kernel.plan.tokens and not any(part.ring for part in harness.states.parts):
            return True
        singles, *ways = self._cuts(kernel)
        tokens, is_grouped = singles[-1], kernel.signature.group > 1
        trials = self._groups(harness, ways) if is_grouped else [([0], cuts) for cuts in ways]
        # Without rows, only the states can show what the early tokens did.
        watched = {n for _, cuts in trials for n in (cuts[-1:] if harness.outputs else cuts)}
        given = [
            self._given(harness, n, tokens, style) for n in range(_SEQUENCES if is_grouped else 1)
        ]
        wanted = [_follow(harness, [each], [0], singles, watched) for each in given]
        for number, (streams, cuts) in enumerate(trials):
            phases = [3 + number + stream for stream in streams]
            found = _follow(harness, [given[n] for n in streams], phases, cuts, watched)
            for name, after in found.keys() & wanted[0].keys():
                each = np.concatenate([wanted[stream][name, after] for stream in streams])
                _compare(
                    _checksums({name: found[name, after]}),
                    _checksums({name: each if after else each[:, : cuts[-1]]}),
                    f"single tokens, in a call for {cuts[1]} tokens of {len(streams)} streams",
                )
        return _is_finite(wanted[0])

    def _calls(self, kernel: Kernel) -> int:
        """How many calls for a single token the budget allows."""
        return max(1, int(2 * self._budget / (10 + kernel.interface.work / 10_000)))

    def _cuts(self, kernel: Kernel) -> list[Cuts]:
        """Ways to cut a sequence into calls. The first has as many single tokens as time allows.

        The rest of it is one call, whose tokens then lie at other places in their blocks.
        """
        calls, tokens = self._calls(kernel), kernel.interface.tokens
        if not kernel.plan.tokens:
            return [[*range(min(_REMAINDER, calls + 1) + 1)]] * 3
        if kernel.plan.derivative is None:  # which takes one block at most
            tokens += min(_REMAINDER, calls + (kernel.signature.group > 1))
        singles = range(min(calls + 1 + (kernel.signature.group > 1), tokens))
        growing = [cut for cut in itertools.accumulate(range(2, tokens)) if cut in singles]
        ways = [[*singles, tokens], [0, tokens], *[[0, *growing, tokens]] * bool(growing[1:])]
        if calls > _MANY_CALLS:
            # One call ends with a whole block, before a remainder can overwrite what that left in
            # the states. The other takes every narrower vector of tokens.
            ends = (kernel.interface.tokens, kernel.interface.tokens - 1)
            ways += [[0, end, tokens] for end in ends if end in singles[2:]]
        return ways

    def _groups(self, harness: Harness, ways: list[Cuts]) -> list[tuple[list[int], Cuts]]:
        """The sequence that each stream takes, and the cuts, for groups of several sizes."""
        most = min(harness.kernel.signature.group, max(7, _HUGE // max(1, harness.states.size)))
        steps = np.random.default_rng(0).integers(1, _SEQUENCES, most)  # so neighbours differ
        streams = (steps.cumsum() % _SEQUENCES).tolist()
        if len(ways) == 1:
            return [(streams[:3], ways[0]), (streams, [0, 1]), (streams[:7], [0, 2])]
        short = [(streams[:count], [0, 2]) for count in (*range(3, 9), most - 1, most)]
        return [(streams[:11], ways[0]), (streams[:2], ways[1]), *short]


def _without_reset(node: ir.Node, draw: _Draw, given: Arrays) -> Arrays:
    """What a token's reset has to equal: no reset, from the state that the `init` bodies give."""
    if RESET.name not in given or not given[RESET.name].any():
        return given
    start = reference.init(node, draw.values, functions=expected.FUNCTIONS)
    start = {name: value for name, value in start.items() if name != ir.FAULT or not node.guards}
    return given | start | {RESET.name: np.zeros_like(given[RESET.name])}


def _follow(
    harness: Harness, streams: list[Arrays], phases: list[int], cuts: Cuts, watched: set[int]
) -> dict[tuple[str, int], np.ndarray]:
    """Each output's rows under `(name, 0)`, and each state after the `watched` tokens."""
    block = harness.block(streams, phases)
    inputs = {name: np.concatenate([given[name] for given in streams]) for name in harness.inputs}
    spans = [range(start, stop) for start, stop in itertools.pairwise(cuts)]
    found: dict[tuple[str, int], np.ndarray] = {}
    parts: list[Arrays] = []
    if harness.kernel.plan.derivative is None:
        while spans:
            last = next((n for n, span in enumerate(spans) if span.stop in watched), len(spans) - 1)
            parts.append(harness.call(block, inputs, spans[: last + 1]))
            found |= {(name, spans[last].stop): x for name, x in harness.read(block).items()}
            del spans[: last + 1]
    else:
        # The kernel advances the node's own states too, which gives each span its start.
        ahead, starts, size = block.copy(), [], harness.forward.size
        for span in spans:
            starts.append(ahead[:, :size].copy())
            harness.call(ahead, inputs, [span])
        for span in reversed(spans):
            block[:, :size] = starts.pop()
            parts.insert(0, harness.call(block, inputs, [span]))
        found |= {(name, cuts[-1]): x for name, x in harness.read_carried(block).items()}
    return found | {(n, 0): np.concatenate([part[n] for part in parts], 1) for n in harness.outputs}


def _checksums(arrays: Arrays) -> dict[str, int]:
    return {name: expected.checksum(values) for name, values in arrays.items()}


def _compare(found: Mapping[str, int], wanted: Mapping[str, int], source: str) -> None:
    for name, checksum in found.items():
        if checksum != wanted[name]:
            raise CompilerError(f"its {name} differs from that of {source}")


def _is_finite(arrays: Mapping[Any, np.ndarray]) -> bool:
    """Whether most of the values of each are."""
    return all(2 * np.isfinite(values).sum() >= values.size for values in arrays.values())


def _is_varied(packed: Arrays) -> bool:
    """Whether most weights are like trained or random ones, and not all zeros or ones."""
    flat = (x for x in packed.values() if len({*x[:: x.size // 251 | 1].tolist()}) <= 4)
    return 10 * sum(x.size for x in flat) < sum(x.size for x in packed.values())
