"""The reference interpreter as a backend."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from recir import reference
from recir.ir import Node, Tensor
from recir.reference.forward import dtype_of
from recir.runtime.base import (
    Adjoints,
    Arrays,
    Bound,
    Engine,
    Given,
    Pullback,
    Ranges,
    Tokens,
    Workspace,
)


class InterpretedEngine(Engine):
    """A block's row is the state tensors one after another, with an integer one's raw bits."""

    def __init__(self, node: Node, dtype: np.dtype) -> None:
        self.node, self.dtype = node, dtype
        sizes = [t.numel * self._dtype_of(t).itemsize // dtype.itemsize for t in node.states]
        ends = list(itertools.accumulate(sizes))
        self._spans = {
            tensor.name: slice(end - size, end)
            for tensor, size, end in zip(node.states, sizes, ends, strict=True)
        }
        self.state_size = ends[-1] if ends else 0
        self.state_format = ("reference", dtype.name, *self._spans)

    def _dtype_of(self, tensor: Tensor) -> np.dtype:
        return np.dtype(dtype_of(tensor, self.dtype))

    def read_state(self, block: np.ndarray, tensor: Tensor) -> np.ndarray:
        held = block[:, self._spans[tensor.name]].copy().view(self._dtype_of(tensor))
        return held.reshape((len(block), *tensor.shape))

    def column_of(self, scalar: str) -> int:
        return self._spans[scalar].start

    def write_state(self, block: np.ndarray, tensor: Tensor, value: np.ndarray) -> None:
        flat = np.ascontiguousarray(value, self._dtype_of(tensor)).reshape(len(value), tensor.numel)
        block[:, self._spans[tensor.name]] = flat.view(self.dtype)

    def unpacked(self, row: np.ndarray) -> Arrays:
        return {t.name: self.read_state(row[None], t)[0, ...] for t in self.node.states}

    def packed(self, values: Arrays) -> np.ndarray:
        return np.concatenate(
            [np.empty(0, self.dtype), *(np.ravel(values[n]).view(self.dtype) for n in self._spans)]
        )

    def initial(self, weights: Arrays) -> np.ndarray:
        return self.packed(reference.init(self.node, weights, self.dtype))[None]

    def bind(self, weights: Mapping[str, Given]) -> Bound:
        copies = {name: np.array(given, self.dtype, order="C") for name, given in weights.items()}
        for array in copies.values():
            array.flags.writeable = False
        return _InterpretedBound(self, copies)

    def try_step_buffers(self, arrays: tuple[object, ...], out: object, ranges: Ranges) -> bool:
        return False

    def step_buffers(self, arrays: Sequence[np.ndarray], out: np.ndarray, ranges: Ranges) -> None:
        node = self.node
        tensors = (*node.inputs, *node.weights, *node.states)
        views = {t.name: a.reshape(t.shape) for t, a in zip(tensors, arrays, strict=True)}
        weights = {tensor.name: views[tensor.name] for tensor in node.weights}
        state = {tensor.name: views[tensor.name].copy() for tensor in node.states}
        values = reference.step(node, weights, state, arrays[: len(node.inputs)], self.dtype)
        for name in state:
            views[name][...] = values[name]
        out[:] = np.ravel(values[node.readout.target.name])


class _InterpretedBound(Bound):
    engine: InterpretedEngine

    def __init__(self, engine: InterpretedEngine, weights: Arrays) -> None:
        self.engine, self._node, self.weights = engine, engine.node, weights

    def stored(self, name: str) -> Given:
        return self.weights[name]

    def initial(self) -> np.ndarray:
        return self.engine.initial(self.weights)

    def run(self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace) -> None:
        self.trace(block, tokens, {self._node.readout.target.name: out}, workspace)

    def trace(self, block: np.ndarray, tokens: Tokens, outs: Arrays, workspace: Workspace) -> None:
        engine = self.engine
        for token in range(max(tokens.lengths, default=0)):
            results = {
                stream: reference.step(
                    self._node,
                    self.weights,
                    engine.unpacked(block[stream]),
                    [rows[stream, token] for rows in tokens.rows],
                    engine.dtype,
                )
                for stream, length in enumerate(tokens.lengths)
                if token < length
            }
            for stream, values in results.items():
                for name, out in outs.items():
                    out[stream, token] = np.ravel(values[name])
                block[stream] = engine.packed(values)

    def vjp(
        self,
        block: np.ndarray,
        tokens: Tokens,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> Pullback:
        node, engine = self._node, self.engine
        starts = [None if through_init else engine.unpacked(row) for row in block]
        self.run(block, tokens, out, Workspace())

        def pullback(dy: np.ndarray, dstate: Arrays) -> Adjoints:
            found = Adjoints(
                {t.name: np.zeros_like(r) for t, r in zip(node.inputs, tokens.rows, strict=True)},
                {t.name: np.zeros(t.shape, engine.dtype) for t in node.weights},
                {t.name: np.zeros((len(starts), *t.shape), engine.dtype) for t in node.states},
            )
            for stream, length in enumerate(tokens.lengths):
                inputs, weights, state = reference.vjp(
                    node,
                    self.weights,
                    starts[stream],
                    [rows[stream, :length] for rows in tokens.rows],
                    dy[stream, :length],
                    {name: value[stream] for name, value in dstate.items()},
                    engine.dtype,
                )
                for total, gradient in zip(found.inputs.values(), inputs, strict=True):
                    total[stream, :length] = gradient
                for name, gradient in weights.items():
                    found.weights[name] += gradient
                for name, gradient in state.items():
                    found.state[name][stream] = gradient
            return found

        return pullback
