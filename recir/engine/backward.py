"""Runs the backward kernel over a sequence, from states that were saved on the way forward.

The kernel takes one block of tokens from the state before it. A short sequence saves the state
before every block. A long one saves it before every stretch of blocks, and runs each stretch again
for its blocks' states, so that memory grows with the square root of the length.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from recir.engine import packing
from recir.engine.base import Adjoints, Arrays, Tokens, Workspace
from recir.engine.calls import call_once
from recir.engine.pool import in_parallel
from recir.formats.arrays import aligned_empty, aligned_zeros
from recir.ir import reads_of
from recir.passes.autodiff import gradient_name

if TYPE_CHECKING:
    from recir.engine.compiled import CompiledBound

_SHORT = 32  # blocks


class Tape:
    """Runs forward when it is made, and backward as often as asked."""

    def __init__(
        self,
        bound: CompiledBound,
        block: np.ndarray,
        tokens: Tokens,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> None:
        engine = bound.engine
        self._bound, self._node, self._tokens, self._wanted = bound, engine.node, tokens, wanted
        # States whose `init` reads a wanted weight.
        self._initialised = {
            assignment.target.name
            for assignment in (self._node.init if through_init else ())
            if any(read.tensor in wanted for read in reads_of(assignment.body))
        }
        self._kernel = engine.kernels.backward(wanted | self._initialised)
        plan = self._kernel.plan
        carried = (name for name in plan.program.updates if plan.program.buffers[name].reverse)
        self._carried = packing.Row({name: plan.layouts[name].inner() for name in carried})

        assert plan.time is not None
        self._block_tokens = plan.time.size
        longest = max(tokens.lengths, default=0)
        blocks = -(-longest // self._block_tokens)
        self._stretch = self._block_tokens * (1 if blocks <= _SHORT else math.isqrt(blocks))
        self._saved = _states(-(-longest // self._stretch), block.shape)
        if longest:
            advance = bound.advance(block, tokens, out, Workspace())
            for number, saved in enumerate(self._saved):
                saved[...] = block
                advance.over(number * self._stretch, (number + 1) * self._stretch)

    def pullback(self, dy: np.ndarray, dstate: Arrays) -> Adjoints:
        node, tokens, streams = self._node, self._tokens, len(dy)
        names = [gradient_name(tensor.name) for tensor in node.inputs]
        found = Adjoints(
            state={
                t.name: np.zeros((streams, *t.shape), np.float32)
                for t in node.states
                if t.name in self._wanted | self._initialised
            }
        )
        arrays = {gradient_name(node.readout.target.name): dy}
        for tensor, name, rows in zip(node.inputs, names, tokens.rows, strict=True):
            arrays[tensor.name] = rows
            if tensor.name in self._wanted:
                whole = (
                    name in self._kernel.plan.layouts
                    and min(tokens.lengths, default=0) == tokens.count
                )
                gradient = (aligned_empty if whole else aligned_zeros)(rows.size).reshape(
                    rows.shape
                )
                arrays[name] = found.inputs[tensor.name] = gradient

        # Each stream's weight gradients are added in the streams' order, whatever thread made them.
        total = aligned_zeros(self._carried.size)[None]
        count = max(1, min(tokens.threads, streams))
        carried = aligned_zeros(count * self._carried.size).reshape(count, self._carried.size)
        workspaces = [Workspace() for _ in range(count)]
        for first in range(0, streams, count):
            wave = carried[: streams - first]
            wave[...] = 0
            for name, value in dstate.items():
                if gradient_name(name) in self._carried.starts:
                    self._carried.write(wave, gradient_name(name), value[first : first + count])
            in_parallel(
                lambda n, first=first: self._stream(
                    first + n, arrays, carried[n : n + 1], workspaces[n]
                ),
                len(wave),
            )  # type: ignore[misc]
            for name, gradient in found.state.items():
                gradient[first : first + count] = self._carried.read(wave, gradient_name(name))
            for row in wave:
                total += row
        for weight in node.weights:
            if weight.name in self._wanted:
                name = gradient_name(weight.name)
                reached = name in self._carried.starts
                found.weights[weight.name] = (
                    self._carried.read(total, name)[0]
                    if reached
                    else np.zeros(weight.shape, np.float32)
                )
        self._through_init(found)
        return found

    def _stream(
        self, stream: int, arrays: Arrays, carried: np.ndarray, workspace: Workspace
    ) -> None:
        call = self._bound.call_of(self._kernel, self._carried.starts)
        rows = [arrays[buffer.name] for buffer in call.rows]
        state = self._bound.engine.new_block(1)
        blocks = [carried if name in self._carried.starts else state for name in call.states]
        scratch = workspace.piece(0, self._kernel.plan.scratch_size)
        length, size = self._tokens.lengths[stream], self._block_tokens
        inner = _states(self._stretch // size - 1, state.shape)
        for start in reversed(range(0, length, self._stretch)):
            firsts = range(start, min(start + self._stretch, length), size)
            states = [
                self._saved[start // self._stretch, stream : stream + 1],
                *inner[: len(firsts) - 1],
            ]
            for first, before, after in zip(firsts, states, states[1:], strict=False):
                after[...] = before
                self._run_block(after, stream, first, workspace)
            for first, before in zip(reversed(firsts), reversed(states), strict=True):
                state[...] = before
                call(
                    rows,
                    blocks,
                    scratch,
                    slice(stream, stream + 1),
                    slice(first, min(first + size, length)),
                )

    def _run_block(self, state: np.ndarray, stream: int, first: int, workspace: Workspace) -> None:
        size = self._block_tokens
        rows = [rows[stream : stream + 1, first : first + size] for rows in self._tokens.rows]
        out = np.empty((1, size, self._node.readout.target.numel), np.float32)
        self._bound.run(
            state, replace(self._tokens, rows=rows, lengths=[size], threads=1), out, workspace
        )

    def _through_init(self, found: Adjoints) -> None:
        if not self._initialised:
            return
        kernel = self._bound.engine.kernels.init_backward(frozenset(found.weights))
        arrays = dict(self._bound.weights)
        for name in self._initialised:
            arrays[gradient_name(name)] = found.state[name].sum(axis=0)
        gradients = call_once(kernel, arrays)
        for name, gradient in found.weights.items():
            gradient += gradients.get(gradient_name(name), 0)


def _states(count: int, shape: tuple[int, ...]) -> np.ndarray:
    return aligned_empty(count * math.prod(shape)).reshape(count, *shape)
