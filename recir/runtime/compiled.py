"""The numba backend."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from recir.compiler.limbs import joined, limb_names, stored_tensors, with_limbs
from recir.formats.arrays import FLOAT32, aligned_zeros, sparse_zeros
from recir.formats.stored import as_stored
from recir.ir import Tensor
from recir.lazy import lazy
from recir.runtime import packing
from recir.runtime.base import (
    Arrays,
    Bound,
    Engine,
    Given,
    Pullback,
    Ranges,
    Runner,
    Stepper,
    Tokens,
    Workspace,
)
from recir.runtime.calls import SequenceCall, call_once, checked_table
from recir.runtime.check import Checker
from recir.runtime.kernels import Kernel, Kernels
from recir.runtime.native.launch import LaunchTable
from recir.runtime.sequences import Advance, Grouped, best_for, is_worth_threads, piece_tokens
from recir.runtime.tape import Tape
from recir.runtime.thread_pool import prepare_pool, with_pool
from recir.runtime.weights import Weights

_TABLES = 64  # batch sizes that a layer remembers
_WORTH_A_MAPPING = 2**16  # bytes
_FEW = 16  # streams for a thread
_MANY = 64  # tokens, for a call whose number is not known


class CompiledEngine(Engine):
    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self.node, self.dtype = kernels, kernels.node, FLOAT32
        self.states = kernels.states
        self.state_size, self.state_format = self.states.size, self.states.parts
        self.passed = Checker().passed
        self._per_thread = threading.local()

    def new_block(self, streams: int) -> np.ndarray:
        size = streams * self.state_size * FLOAT32.itemsize
        if not self.states.fills or size < _WORTH_A_MAPPING:
            return super().new_block(streams)
        return sparse_zeros((streams, self.state_size))

    def restart(self, block: np.ndarray, streams: Any, start: np.ndarray | None) -> None:
        if not self.states.fills:
            return super().restart(block, streams, start)
        start = self.new_block(1) if start is None else start
        for stream in np.arange(len(block))[streams]:
            self.copy_block(block[stream : stream + 1], start)

    def copy_block(self, target: np.ndarray, source: np.ndarray, rows: Any = None) -> None:
        if self.states.fills:
            packing.copy_used(self.states, target, source, slice(None) if rows is None else rows)
        else:
            super().copy_block(target, source, rows)

    def read_state(self, block: np.ndarray, tensor: Tensor) -> np.ndarray:
        read = partial(packing.read_state, self.states, block)
        limbs = limb_names(tensor.name)
        value = joined([*map(read, limbs)]) if tensor.is_integer else read(tensor.name)
        return value.reshape(len(block), *tensor.shape)

    def column_of(self, scalar: str) -> int:
        (part,) = self.states.parts_of(scalar)
        assert part.ring is None
        return part.start

    def write_state(self, block: np.ndarray, tensor: Tensor, value: np.ndarray) -> None:
        parts = with_limbs({tensor.name: value})
        for held in stored_tensors([tensor]):
            packing.write_state(self.states, block, held.name, parts[held.name])

    def initial(self, weights: Arrays) -> np.ndarray:
        block = self.new_block(1)
        if self.node.init:
            for name, value in call_once(self.passed(self.kernels.init), weights).items():
                packing.write_state(self.states, block, name, value[None])
        return block

    def bind(self, weights: Mapping[str, Given]) -> Bound:
        stored = {name: as_stored(given, name) for name, given in weights.items()}
        kernels = self.kernels.storing({n: t.type for n, t in stored.items() if t.type != "F32"})
        return CompiledBound(self, kernels, Weights(stored, kernels.step))

    def try_step_buffers(self, arrays: tuple[object, ...], out: object, ranges: Ranges) -> bool:
        try:
            stepper = self._per_thread.stepper
        except AttributeError:
            node, kernel = self.node, self.passed(self.kernels.buffers)
            given = (*node.inputs, *node.weights, *stored_tensors(node.states))
            table = checked_table(kernel, node, given, {}, self.states)
            stepper = self._per_thread.stepper = table.launch(
                aligned_zeros(kernel.signature.scratch_size), ranges=ranges
            )
        return stepper(arrays, out)

    def step_buffers(self, arrays: Sequence[np.ndarray], out: np.ndarray, ranges: Ranges) -> None:
        states, first = self.node.states, len(arrays) - len(self.node.states)
        named = with_limbs({t.name: x for t, x in zip(states, arrays[first:], strict=True)})
        held = (named[tensor.name] for tensor in stored_tensors(states))
        accepted = self.try_step_buffers((*arrays[:first], *held), out, ranges)
        assert accepted
        for tensor in (tensor for tensor in states if tensor.is_integer):
            named[tensor.name][...] = joined([named[name] for name in limb_names(tensor.name)])


class CompiledBound(Bound):
    engine: CompiledEngine

    def __init__(self, engine: CompiledEngine, kernels: Kernels, weights: Weights) -> None:
        """`kernels` are the engine's, for the types that the weights are stored in."""
        self.engine, self.kernels, self.weights = engine, kernels, weights
        self.passed = Checker(weights).passed
        self._calls: dict[Kernel, SequenceCall] = {}
        self._tables: dict[tuple[Kernel, int | None, bool], LaunchTable] = {}

    def stored(self, name: str) -> Given:
        return self.weights.stored[name]

    def initial(self) -> np.ndarray:
        has_init = bool(self.engine.node.init)
        return self.engine.initial(self.weights.values_for(self.kernels.init) if has_init else {})

    def groups(self, streams: int, tokens: int = _MANY) -> bool:
        """Whether so many streams go faster together than one by one."""
        return self._group_kernel(streams, tokens) is not None

    def warm(self, streams: int, threads: int) -> None:
        super().warm(streams, threads)
        self.warm_runs(streams, threads)
        for kernel in _forms([self.kernels.step], threads):
            self.table_of(self.passed(kernel), None, timed=False)

    def warm_runs(self, streams: int, threads: int) -> list[Kernel]:
        """Compiles the kernels that `run` and `consume` can need, and returns them."""
        kernels, grouping = self.kernels, self.kernels.grouping if streams > 1 else None
        batch = kernels.batch if grouping and streams >= grouping.fewest else None
        advance = kernels.advance if self.engine.node.states else None
        found = _forms(list(filter(None, (kernels.run, batch, advance))), threads)
        for kernel in found:
            self.call_of(kernel)
        return found

    @contextmanager
    def canonical(self, block: np.ndarray) -> Iterator[tuple[CompiledBound, np.ndarray]]:
        """Lends the layer and its state on kernels that keep each tensor whole and in one place."""
        other = self._canonical if self.engine.states.moves else self
        with other.engine.holding(self.engine, block) as held:
            yield other, held

    @lazy
    def _canonical(self) -> CompiledBound:
        engine = CompiledEngine(self.engine.kernels.canonical)
        return CompiledBound(engine, self.kernels.canonical, self.weights)

    def call_of(self, kernel: Kernel, starts: dict[str, int] | None = None) -> SequenceCall:
        """The call of a checked kernel. `starts` places any states that are not the node's own."""
        if kernel not in self._calls:
            places, passed = {**self.engine.states.starts, **(starts or {})}, self.passed(kernel)
            self._calls[kernel] = SequenceCall(passed, self.weights.packed_for(passed), places)
        return self._calls[kernel]

    def stepper(
        self, block: np.ndarray, batch: int | None, workspace: Workspace, ranges: Ranges = ()
    ) -> Stepper:
        kernel = self.passed(self._group_kernel(len(block), 1) or self.kernels.step)
        return _launch(kernel, self.table_of(kernel, batch, timed=False), block, workspace, ranges)

    def threaded_stepper(
        self,
        block: np.ndarray,
        batch: int | None,
        workspace: Workspace,
        ranges: Ranges,
        threads: int,
    ) -> Stepper:
        kernel = self.kernels.step.threaded if len(block) == 1 else None
        kernel = kernel and self.passed(kernel)
        if kernel is None or kernel.interface.parts == 1:
            return super().threaded_stepper(block, batch, workspace, ranges, threads)
        table = self.table_of(kernel, batch, timed=False)
        return with_pool(_launch(kernel, table, block, workspace, ranges), kernel, threads)

    def runner(
        self,
        block: np.ndarray,
        batch: int | None,
        workspace: Workspace,
        ranges: Ranges = (),
        always: bool = False,
    ) -> Runner:
        def kernel_for(tokens: int) -> Kernel:
            return self._group_kernel(len(block), tokens) or self.kernels.run

        def launch_of(kernel: Kernel) -> Stepper:
            kernel = self.passed(kernel)
            table = self.table_of(kernel, batch, timed=True)
            return _launch(kernel, table, block, workspace, ranges)

        few, many = kernel_for(2), kernel_for(_MANY)
        if few is many or always:
            return Runner(launch_of(many), piece_tokens(many, len(block)))
        turn = bisect_left(range(_MANY), True, 2, key=lambda tokens: kernel_for(tokens) is many)
        kept = cache(launch_of)  # so that a kernel compiles only if some run takes it

        def by_length(items: tuple[Any, ...], out: object) -> bool:
            return kept(few if items[-1] < turn else many)(items, out)

        return Runner(by_length, min(piece_tokens(kernel, len(block)) for kernel in (few, many)))

    def table_of(self, kernel: Kernel, batch: int | None, timed: bool) -> LaunchTable:
        table = self._tables.get((kernel, batch, timed))
        if table is None:
            if len(self._tables) >= _TABLES:
                self._tables.clear()
            node, weights = self.engine.node, self.weights.packed_for(kernel)
            table = checked_table(
                kernel, node, node.inputs, weights, self.engine.states, batch, timed
            )
            self._tables[kernel, batch, timed] = table
        return table

    def run(self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace) -> None:
        if any(tokens.lengths):
            self.advance(block, tokens, out, workspace).over(0, tokens.count)

    def consume(self, block: np.ndarray, tokens: Tokens, workspace: Workspace) -> None:
        if self.groups(len(block), tokens.count):
            super().consume(block, tokens, workspace)
        elif any(tokens.lengths) and self.engine.node.states:
            call = self.call_of(best_for(self.kernels.advance, tokens))
            arrays = self._arrays(tokens, {})
            Advance(call, arrays, block, tokens, workspace).over(0, tokens.count)

    def advance(
        self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace
    ) -> Advance:
        arrays = self._arrays(tokens, {self.engine.node.readout.target.name: out})
        if pool := self._threaded_for_group(tokens):
            return Advance(self.call_of(pool), arrays, block, tokens, workspace)
        group = self._group_kernel(len(block) // min(tokens.threads, len(block)), tokens.count)
        if group is None:
            single = self.call_of(best_for(self.kernels.run, tokens))
            return Advance(single, arrays, block, tokens, workspace)
        # Streams that are all as long never need the kernel for one.
        single = self.call_of(group if tokens.are_even else self.kernels.run)
        assert self.kernels.grouping is not None
        grouped = Grouped(self.call_of(group), self.kernels.grouping)
        return Advance(single, arrays, block, tokens, workspace, grouped)

    def trace(self, block: np.ndarray, tokens: Tokens, outs: Arrays, workspace: Workspace) -> None:
        with self.canonical(block) as (bound, held):
            call, arrays = bound.call_of(bound.kernels.trace(outs)), self._arrays(tokens, outs)
            Advance(call, arrays, held, tokens, workspace).over(0, tokens.count)

    def vjp(
        self,
        block: np.ndarray,
        tokens: Tokens,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> Pullback:
        with self.canonical(block) as (bound, held):
            return Tape(bound, held, tokens, out, wanted, through_init).pullback

    def _group_kernel(self, streams: int, tokens: int) -> Kernel | None:
        grouping = self.kernels.grouping if streams > 1 else None
        return self.kernels.batch if grouping and grouping.pays(streams, tokens) else None

    def _threaded_for_group(self, tokens: Tokens) -> Kernel | None:
        """The batch kernel for a pool, if threads would each read all weights for few streams."""
        streams = len(tokens.lengths)
        if tokens.threads == 1 or streams >= _FEW * tokens.threads or not tokens.are_even:
            return None
        group = self._group_kernel(streams, tokens.count)
        return group.threaded if group and is_worth_threads(group, tokens) else None

    def _arrays(self, tokens: Tokens, outs: Arrays) -> Arrays:
        names = (tensor.name for tensor in self.engine.node.inputs)
        return dict(zip(names, tokens.rows, strict=True)) | outs


def _forms(kernels: list[Kernel], threads: int) -> list[Kernel]:
    """The kernels, and for several threads their threaded forms, whose pools it prepares."""
    threaded = [form for kernel in kernels if threads > 1 and (form := kernel.threaded)]
    for form in threaded:
        prepare_pool(form)
    return kernels + threaded


def _launch(
    kernel: Kernel, table: LaunchTable, block: np.ndarray, workspace: Workspace, ranges: Ranges
) -> Stepper:
    scratch = workspace.piece(0, kernel.signature.scratch_size)
    return table.launch(scratch, block, lock=workspace.lock.counts, ranges=ranges)
