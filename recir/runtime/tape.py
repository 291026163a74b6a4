"""Runs the backward kernel over a sequence, from states that were saved on the way forward.

The kernel takes one block of tokens from the state before it. A short sequence saves the state
before every block. A long one saves it before every stretch of blocks, and runs each stretch again
for its blocks' states, so that memory grows with the square root of the length.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from recir.compiler.autodiff import gradient_name
from recir.formats.arrays import aligned_empty, aligned_zeros
from recir.ir import reads_of
from recir.runtime import packing
from recir.runtime.base import Adjoints, Arrays, Tokens, Workspace
from recir.runtime.calls import SequenceCall, call_once
from recir.runtime.kernels import Kernel, Kernels
from recir.runtime.sequences import Advance
from recir.runtime.weights import Weights
from recir.runtime.workers import in_parallel

_SHORT = 32  # blocks
_WAVE = 2**16  # elements of the gradients of streams that are packed and unpacked together


class _Forward(Protocol):
    kernels: Kernels
    weights: Weights

    @property
    def passed(self) -> Callable[[Kernel], Kernel]: ...

    def call_of(self, kernel: Kernel, starts: dict[str, int]) -> SequenceCall: ...

    def advance(
        self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace
    ) -> Advance: ...


class Tape:
    """Runs forward when it is made, and backward as often as asked."""

    def __init__(
        self,
        bound: _Forward,
        block: np.ndarray,
        tokens: Tokens,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> None:
        self._bound, self._node, self._tokens = bound, bound.kernels.node, tokens
        # States whose `init` reads a wanted weight.
        self._initialised = {
            assignment.target.name
            for assignment in (self._node.init if through_init else ())
            if any(read.tensor in wanted for read in reads_of(assignment.body))
        }
        self._wanted = wanted | self._initialised
        self._kernel = bound.passed(bound.kernels.backward(self._wanted))
        self._carried, self._size = self._kernel.interface.carried, self._kernel.interface.tokens
        blocks = -(-max(tokens.lengths, default=0) // self._size)
        self._stretch = self._size * (1 if blocks <= _SHORT else math.isqrt(blocks))
        self._start = _states(1, block.shape)[0]
        self._start[...] = block
        # The kernel advances the saved states, so a second pullback has to make its own.
        self._unused = [self._saving(block, tokens, out, self._stretch)]

    def pullback(self, dy: np.ndarray, dstate: Arrays) -> Adjoints:
        node, streams = self._node, len(dy)
        try:
            saved = self._unused.pop()
        except IndexError:
            saved = self._saving(self._start.copy(), self._tokens, np.empty_like(dy), self._stretch)
        found = Adjoints(inputs=self._input_gradients())
        for tensor in (tensor for tensor in node.states if tensor.name in self._wanted):
            found.state[tensor.name] = np.empty((streams, *tensor.shape), np.float32)
        arrays = {t.name: rows for t, rows in zip(node.inputs, self._tokens.rows, strict=True)}
        outer = {**found.inputs, node.readout.target.name: dy}
        arrays |= {gradient_name(name): rows for name, rows in outer.items()}

        call = self._bound.call_of(self._kernel, self._carried.starts)
        if self._stretch > self._size:  # workers run stretches again, and must not compile
            self._bound.call_of(self._bound.kernels.run, {})
        threads, size = self._tokens.threads, self._carried.size
        count = max(1, min(threads * max(1, _WAVE // max(1, size)), streams))
        carried, workspace, total = _states(count, (size,)), Workspace(), aligned_zeros(size)
        for first in range(0, streams, count):
            wave, chosen = carried[: streams - first], slice(first, first + count)
            wave[...] = 0
            for name, value in dstate.items():
                if gradient_name(name) in self._carried.starts:
                    packing.write_state(self._carried, wave, gradient_name(name), value[chosen])
            share = partial(self._share, call, arrays, saved, wave, workspace, first)
            in_parallel(share, min(threads, len(wave)))
            for name, gradient in found.state.items():
                values = packing.read_state(self._carried, wave, gradient_name(name))
                gradient[chosen] = values.reshape(gradient[chosen].shape)
            for row in wave:  # in the order of the streams, so that threads change no bit
                total += row
        found.weights = self._weight_gradients(total)
        self._through_init(found)
        return found

    def _saving(self, block: np.ndarray, tokens: Tokens, out: np.ndarray, every: int) -> np.ndarray:
        """Advances `block`, and returns what it was before every so many tokens."""
        saved = _states(-(-max(tokens.lengths, default=0) // every), block.shape)
        if len(saved):
            advance = self._bound.advance(block, tokens, out, Workspace())
            for number, state in enumerate(saved):
                state[...] = block
                advance.over(number * every, (number + 1) * every)
        return saved

    def _input_gradients(self) -> Arrays:
        tokens, gradients = self._tokens, {}
        written = {parameter.name for parameter in self._kernel.signature.parameters}
        padded = any(length < tokens.count for length in tokens.lengths)
        for tensor, rows in zip(self._node.inputs, tokens.rows, strict=True):
            if tensor.name in self._wanted:
                unread = gradient_name(tensor.name) not in written
                allocate = aligned_zeros if padded or unread else aligned_empty
                gradients[tensor.name] = allocate(rows.size).reshape(rows.shape)
        return gradients

    def _weight_gradients(self, total: np.ndarray) -> Arrays:
        gradients = {}
        for weight in (weight for weight in self._node.weights if weight.name in self._wanted):
            name = gradient_name(weight.name)
            gradients[weight.name] = (
                packing.read_state(self._carried, total[None], name).reshape(weight.shape)
                if name in self._carried.starts
                else np.zeros(weight.shape, np.float32)
            )
        return gradients

    def _share(
        self,
        call: SequenceCall,
        arrays: Arrays,
        saved: np.ndarray,
        wave: np.ndarray,
        workspace: Workspace,
        first: int,
        thread: int,
    ) -> None:
        rows = [arrays[buffer.name] for buffer in call.rows]
        scratch = workspace.piece(thread, self._kernel.signature.scratch_size)
        for number in range(thread, len(wave), self._tokens.threads):
            stream, carried = slice(first + number, first + number + 1), wave[number : number + 1]
            length = self._tokens.lengths[stream.start]
            for start in reversed(range(0, length, self._stretch)):
                blocks = range(start, min(start + self._stretch, length), self._size)
                states = self._within(saved[start // self._stretch, stream], stream, blocks)
                for at, state in zip(reversed(blocks), reversed(states), strict=True):
                    held = [carried if n in self._carried.starts else state for n in call.states]
                    call(rows, held, scratch, stream, slice(at, min(at + self._size, length)))

    def _within(self, state: np.ndarray, stream: slice, blocks: range) -> list[np.ndarray]:
        """The state before each block of a stretch, given the one before the first."""
        count = blocks[-1] - blocks[0]
        if not count:
            return [state]
        tokens = Tokens(
            [rows[stream, blocks[0] : blocks[-1]] for rows in self._tokens.rows], [count]
        )
        out = np.empty((1, count, self._node.readout.target.numel), np.float32)
        return [*self._saving(state, tokens, out, self._size), state]

    def _through_init(self, found: Adjoints) -> None:
        if not self._initialised:
            return
        kernel = self._bound.passed(self._bound.kernels.init_backward(frozenset(found.weights)))
        arrays = self._bound.weights.values_for(kernel)
        for name in self._initialised:
            arrays[gradient_name(name)] = found.state[name].sum(axis=0, keepdims=True)
        gradients = call_once(kernel, arrays)
        for name, gradient in found.weights.items():
            gradient += gradients.get(gradient_name(name), 0)


def _states(count: int, shape: tuple[int, ...]) -> np.ndarray:
    return aligned_empty(count * math.prod(shape)).reshape(count, *shape)
