"""Runs ragged sequences in machine code: chooses the kernels, and hands them to the driver."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import numpy as np

from recir.codegen.numba.target import Target
from recir.compiler.grouping import LANE_GROUP
from recir.compiler.kernel.signature import Parameter, Purpose
from recir.ir import FAULT
from recir.runtime import jit, native
from recir.runtime.base import Arrays, Tokens, Workspace
from recir.runtime.calls import fixed_slots, kernel_arguments
from recir.runtime.compiled import CompiledBound
from recir.runtime.interrupts import uninterrupted
from recir.runtime.kernels import Kernel
from recir.runtime.masks.ragged import Ragged
from recir.runtime.native import abi, job
from recir.runtime.native.launch import LaunchTable, Slot
from recir.runtime.sequences import best_for, piece_tokens, threads_for
from recir.runtime.thread_pool import with_pool
from recir.runtime.workers import in_parallel

_BYTES = 4
_GATHERED = 2**13  # elements at a time, so that they stay in the first cache
_MOST_TO_GATE = 2**24  # elements, since a gated layer has its own copy of the weights
# Rough times, in units of copying one element. They choose among kernels, and change no bit.
_CALL = 250  # of a small kernel, by the driver
_TOKEN = 10  # to list a row or test a flag
_GATING = 200_000  # to hand a call to the gated layer


class Driver:
    """The Python side of `native/driver.py`, for one layer."""

    def __init__(self, bound: CompiledBound) -> None:
        node, self._bound, self._calls = bound.engine.node, bound, dict[Kernel, _Call]()
        self._state = sum(tensor.numel for tensor in node.states)
        held = self._state + sum(tensor.numel for tensor in node.weights)
        self._calling = _CALL + held // 6  # each call brings in the weights and the state again
        self._copying = _TOKEN + sum(t.numel for t in (*node.inputs, node.readout.target))
        # Where copying the rows costs next to nothing, no kernel is compiled to spare it.
        self._may_index = held < 100 * self._copying
        # A gate would keep a history from moving its origin.
        self.may_gate = 0 < self._state <= held <= _MOST_TO_GATE and not bound.engine.states.moves

    def prefers_gate(self, ragged: Ragged) -> bool:
        """Whether to end a call at each reset would cost more than a flag for each token."""
        if ragged.reset is None or not self.may_gate:
            return False
        stop, gate = self._calling + self._state // 2, _TOKEN + self._state
        if self._bound.groups(len(ragged.lengths)):
            stop += _CALL * LANE_GROUP  # one stream's reset stops the whole group
            gate -= self._copying * ragged.is_dense  # and a plain call copies no rows
        return int(np.count_nonzero(ragged.reset)) * stop > _GATING + ragged.size * gate

    def run(self, block: np.ndarray, ragged: Ragged, outs: Arrays, workspace: Workspace) -> None:
        """Advances `block`, and fills the rows of `outs` but for their padding."""
        bound, lengths = self._bound, ragged.lengths
        if bound.is_trace(outs):
            with bound.canonical(block) as (other, held):
                call = self._call(other.kernels.trace(outs), other)
                call.finish(held, ragged, outs, _cursors(ragged, 1, False), workspace)
            return
        if not outs and not bound.engine.node.states:
            return
        single = bound.kernels.run if outs else bound.kernels.advance
        threads = ragged.threads
        if threads > 1:
            threads = threads_for(single, len(block), int(lengths.sum()), threads)
        grouped = bound.kernels.batch if outs and bound.groups(len(block) // threads) else None
        if ragged.threads > len(block):
            single = best_for(single, Tokens(ragged.rows, lengths.tolist(), ragged.threads))
        if single.interface.parts > 1:
            threads, grouped = 1, None  # its pool does the sharing
        elif outs and self._may_index and ragged.is_scattered:
            single = bound.kernels.indexed or single
        shares = _cursors(ragged, threads, grouped is not None)
        for kernel in grouped, single:
            if kernel and any(map(len, shares)):
                self._call(kernel, bound).finish(block, ragged, outs, shares, workspace)

    def warm(self, streams: int, threads: int) -> None:
        """Compiles all that `run` can need, but a trace."""
        indexed = self._bound.kernels.indexed if self._may_index else None
        for kernel in filter(None, (*self._bound.warm_runs(streams, threads), indexed)):
            self._call(kernel, self._bound)

    def _call(self, kernel: Kernel, bound: CompiledBound) -> _Call:
        if kernel not in self._calls:
            self._calls[kernel] = _Call(bound, bound.passed(kernel), self._calling)
        return self._calls[kernel]


class _Call:
    """The driver with one kernel and its weights."""

    def __init__(self, bound: CompiledBound, kernel: Kernel, calling: int) -> None:
        """`calling` is the time of one call of the kernel, apart from its tokens."""
        self._bound, self._kernel, signature = bound, kernel, kernel.signature
        self._arrays = signature.having(Purpose.INPUT) + signature.having(Purpose.OUTPUT)
        self._widths = [bound.engine.node.tensors[array.tensor].numel for array in self._arrays]
        self._is_indexed = bool(signature.having(Purpose.ROW_LIST))
        lanes, block, width = signature.group, kernel.interface.tokens, sum(self._widths)
        self._fewest = next((n for n in range(1, lanes) if bound.groups(n)), lanes)
        self._long = calling // (_TOKEN + width)
        gathered = 0 if self._is_indexed else width
        # An odd number of blocks keeps the lanes' rows in different sets of the cache.
        self._room = block * (_GATHERED // (max(2, gathered) * lanes * block) | 1)
        self._held = lanes * bound.engine.state_size * (lanes > 1)
        self._staging = self._held + lanes * self._room * gathered
        weights, target = bound.weights.packed_for(kernel), bound.kernels.target
        self._launch = LaunchTable(
            _driver_address(target, bound.kernels.use_disk),
            [_constant(1)],
            self._job(weights),
            job.GIVEN + len(self._arrays) + 1 + (kernel.interface.parts > 1),
            target=target,
            group=1,
            tokens_without_gil=0,
            flush_subnormals=kernel.flushes,
            use_disk=bound.kernels.use_disk,
            owners=weights,
        ).launch()

    def finish(
        self,
        block: np.ndarray,
        ragged: Ragged,
        outs: Arrays,
        shares: list[np.ndarray],
        workspace: Workspace,
    ) -> None:
        """Moves each thread's cursors on, and drops those that end, until too few are left."""
        kernel, names = self._kernel, (tensor.name for tensor in self._bound.engine.node.inputs)
        named = dict(zip(names, ragged.rows, strict=True)) | outs
        arrays = [named[array.tensor] for array in self._arrays]
        start = None if ragged.reset is None else self._bound.start
        optional = [0 if x is None else x.ctypes.data for x in (ragged.mask, ragged.reset, start)]
        launch, listed = self._launch, kernel.signature.group * self._room + 1
        if kernel.interface.parts > 1:
            launch = with_pool(launch, kernel, ragged.threads)

        def drive(thread: int) -> None:
            cursors, lists = shares[thread], np.empty(listed, np.int64)
            staging = workspace.piece(-1 - thread, self._staging)
            scratch = workspace.piece(thread, kernel.signature.scratch_size)
            integers = -1 if ragged.reverse else 1, len(cursors), *optional
            launch((block, cursors, staging, lists, *integers, *arrays, scratch), None)
            shares[thread] = cursors.take(cursors[:, job.LEFT].nonzero()[0], 0)

        while max(map(len, shares)) >= self._fewest:  # Ctrl-C gets its chance in between
            with uninterrupted(len(shares) > 1):
                in_parallel(drive, len(shares))

    def _job(self, weights: Arrays) -> list[Slot]:
        """The launch's items are those of `job.GIVEN`, the rows, the scratch and any pool."""
        kernel, engine, signature = self._kernel, self._bound.engine, self._kernel.signature
        states, scratch = signature.having(Purpose.STATE), job.GIVEN + len(self._arrays)
        frame = job.WORDS + job.RECORD_WORDS * (len(self._arrays) + len(states))
        places = {parameter: frame + n for n, parameter in enumerate(signature.parameters)}
        constants = {
            job.KERNEL: kernel.address,
            job.FRAME: frame,
            job.TOKENS_PLACE: places[Parameter.extra(Purpose.TOKENS)],
            job.STREAMS_PLACE: places.get(Parameter.extra(Purpose.STREAMS), job.FOUND),
            job.LANES: signature.group,
            job.FEWEST: self._fewest,
            job.ROOM: self._room,
            job.LONG: self._long,
            job.INDEXED: self._is_indexed,
            job.BUDGET: piece_tokens(kernel, 1),
            job.STATE_BYTES: _BYTES * engine.state_size,
            job.FAULT: _BYTES * engine.column_of(FAULT) if engine.node.guards else -1,
            job.INPUTS: len(signature.having(Purpose.INPUT)),
            job.ARRAYS: len(self._arrays),
            job.RECORDS: len(self._arrays) + len(states),
            job.MEMMOVE: ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0,
            job.MEMSET: ctypes.cast(ctypes.memset, ctypes.c_void_p).value or 0,
            job.FOUND: 0,
        }
        slots = [Slot(abi.SHARED, item=word) for word in range(job.STEP)]
        slots += (Slot(abi.INTEGER, item=word) for word in range(job.STEP, job.GIVEN))
        slots += (_constant(constants[word]) for word in range(job.GIVEN, job.WORDS))
        gathered = self._held
        for item, (array, width) in enumerate(zip(self._arrays, self._widths, strict=True)):
            slots += _constant(places[array]), Slot(abi.SHARED, item=job.GIVEN + item)
            slots += _constant(_BYTES * width), Slot(abi.SHARED, _BYTES * gathered, job.STAGING)
            gathered += signature.group * self._room * width
        for state in states:
            offset = _BYTES * engine.states.starts[state.name]
            slots += map(_constant, (places[state], offset, 0, 0))
        unset = _constant(0)  # the driver sets it for each call
        extras = {
            Purpose.SCRATCH: Slot(abi.SHARED, item=scratch),
            Purpose.POOL: Slot(abi.INTEGER, item=scratch + 1),
            Purpose.ROW_LIST: Slot(abi.SHARED, item=job.LISTS),
            Purpose.SPAN: _constant(self._room),
            Purpose.TOKENS: unset,
            Purpose.STREAMS: unset,
        }
        tensors = {parameter.name: unset for parameter in (*self._arrays, *states)}
        return slots + kernel_arguments(kernel, tensors | fixed_slots(weights), extras)


def _cursors(ragged: Ragged, threads: int, grouped: bool) -> list[np.ndarray]:
    """For each thread, the cursors of its streams."""
    firsts, lengths = ragged.offsets[:-1], ragged.lengths
    rows = firsts + lengths - 1 if ragged.reverse else firsts
    cursors = np.array([np.arange(len(rows)), rows, lengths], np.int64).T
    if grouped or threads > 1:
        # Longest first, so that lanes end together, and threads get shares of about one size.
        shortfall = lengths.max() - lengths
        narrow = shortfall.astype(np.min_scalar_type(shortfall.max()))  # for a radix sort
        cursors = cursors[narrow.argsort(kind="stable")]
    return [cursors[thread::threads].copy() for thread in range(threads)]


def _constant(value: int) -> Slot:
    return Slot(abi.CONSTANT, value)


@cache
def _driver_address(target: Target, use_disk: bool) -> int:
    source = Path(native.__file__).with_name("driver.py").read_text(encoding="utf-8")
    return jit.address_of(source, "drive", target, use_disk, framed=False)
