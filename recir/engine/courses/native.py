"""Follows a course with a compiled kernel, through the walker."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import numpy as np

from recir.backends import numba
from recir.backends.numba import abi, jit, job
from recir.backends.numba.launch import LaunchTable, Slot
from recir.backends.numba.target import Target
from recir.engine.base import Arrays, Workspace
from recir.engine.calls import _arguments, _fixed
from recir.engine.compiled import CompiledBound
from recir.engine.courses import costs
from recir.engine.courses.course import Course
from recir.engine.kernels import Kernel
from recir.engine.pool import in_parallel
from recir.engine.sequences import piece_tokens
from recir.kernel.signature import Purpose

_BYTES = 4
_STAGED = 2**13  # elements, so that what is staged stays in the first cache if it can
_LINE = 16  # elements
_MEMMOVE, _MEMSET = (ctypes.cast(f, ctypes.c_void_p).value for f in (ctypes.memmove, ctypes.memset))


class Walkers:
    """Of one layer, or of its gated variant."""

    def __init__(self, bound: CompiledBound) -> None:
        self._bound, self._made = bound, dict[Kernel, _Walker]()

    def run(
        self,
        block: np.ndarray,
        course: Course,
        arrays: Arrays,
        traced: list[str] | None,
        initial: np.ndarray | None,
        workspace: Workspace,
    ) -> None:
        """`arrays` has the rows, in and out, by name."""
        kernels = self._bound.engine.kernels
        cursors = np.empty((len(block), job.CURSOR_WORDS), np.int64)
        cursors[:, job.STREAM], cursors[:, job.LEFT] = np.arange(len(block)), course.lengths
        cursors[:, job.ROW] = (
            course.begins + course.lengths - 1 if course.reverse else course.begins
        )
        threads = costs.threads_for(self._bound.engine.node, course)
        grouped = traced is None and self._bound.groups(len(block) // threads)
        if grouped or threads > 1:
            # Lanes of one length end together, and threads get shares of about one size.
            cursors = cursors[np.argsort(-course.lengths, kind="stable")]
        shares = [np.ascontiguousarray(cursors[thread::threads]) for thread in range(threads)]

        def finish(kernel: Kernel) -> None:
            walker = self._made.get(kernel) or self._made.setdefault(
                kernel, _Walker(self._bound, kernel)
            )

            def walk(thread: int) -> None:
                share = shares[thread]
                walker.walk(block, course, arrays, initial, share, workspace, thread)
                shares[thread] = share[share[:, job.LEFT] > 0]

            while max(map(len, shares)) >= walker.least:  # Ctrl-C gets its chance in between
                in_parallel(walk, threads)

        if grouped and kernels.batch is not None:
            finish(kernels.batch)
        if any(map(len, shares)):
            finish(kernels.run if traced is None else kernels.trace(traced))


class _Walker:
    def __init__(self, bound: CompiledBound, kernel: Kernel) -> None:
        engine, signature, kernels = bound.engine, kernel.signature, bound.engine.kernels
        self._kernel, self._lanes, self._state_size = kernel, signature.group, engine.state_size
        self.least = next(
            n for n in range(1, self._lanes + 1) if self._lanes == 1 or bound.groups(n)
        )
        self._inputs = len(signature.having(Purpose.INPUT))
        self._rows = signature.having(Purpose.INPUT) + signature.having(Purpose.OUTPUT)
        states = signature.having(Purpose.STATE)
        node_tensors = engine.node.tensors
        width = sum(node_tensors[p.tensor].numel for p in self._rows)
        self._long = costs.worth_a_call(engine.node, width)
        # An odd number of blocks keeps the lanes' rows in different sets of the cache.
        tokens = max(_LINE, kernel.plan.time.size if kernel.plan.time else 1)
        self._room = tokens * (_STAGED // (max(1, width) * self._lanes * tokens) | 1)
        self._budget = piece_tokens(kernel, 1)

        weights, unset = bound.packed_for(kernel), Slot(abi.CONSTANT)
        tensors = dict.fromkeys((p.name for p in (*self._rows, *states)), unset) | _fixed(weights)
        extras = dict.fromkeys([Purpose.SCRATCH, Purpose.TOKENS], unset)
        extras[Purpose.SPAN] = Slot(abi.CONSTANT, self._room)
        # The last word takes what the kernel has no parameter for.
        self._arguments = [*(slot.value for slot in _arguments(kernel, tensors, extras)), 0]
        self._places = {
            p.name or p.purpose.name + "'": n for n, p in enumerate(signature.parameters)
        }
        self._states = [(engine.row.starts[p.name] * _BYTES, self._places[p.name]) for p in states]
        self._launch = LaunchTable(
            _walker_address(kernels.target, kernels.use_disk),
            [Slot(abi.CONSTANT, 1)],
            [Slot(abi.SHARED)],
            0,
            target=kernels.target,
            group=1,
            tokens_without_gil=0,
            flush_subnormals=kernels.flush_subnormals,
            use_disk=kernels.use_disk,
            owners=weights,
        ).launch()

    def walk(
        self,
        block: np.ndarray,
        course: Course,
        arrays: Arrays,
        initial: np.ndarray | None,
        cursors: np.ndarray,
        workspace: Workspace,
        thread: int,
    ) -> None:
        """Goes on from `cursors` for a fraction of a second at most, and moves them."""
        tokens, rows = self._lanes * self._room, [arrays[p.tensor] for p in self._rows]
        held = self._lanes * self._state_size if self._lanes > 1 else 0
        staging = workspace.piece(-1 - thread, held + tokens * sum(r.shape[1] for r in rows))
        scratch = workspace.piece(thread, self._kernel.signature.scratch_size)
        tail = (
            len(self._arguments) + job.ARRAY_WORDS * len(rows) + job.STATE_WORDS * len(self._states)
        )
        # Not in the workspace: two threads that misuse one state must not garble an address.
        picked = np.empty(tokens, np.int64)
        words = np.empty(job.WORDS + tail, np.int64)
        arguments_at = _address(words) + 8 * job.WORDS

        def at(purpose: Purpose) -> int:
            return self._places.get(purpose.name + "'", len(self._arguments) - 1)

        arguments, records = list(self._arguments), list[int]()
        arguments[at(Purpose.SCRATCH)] = _address(scratch)
        held_at = _address(staging)
        staged = held_at + _BYTES * held
        for parameter, array in zip(self._rows, rows, strict=True):
            size = _BYTES * array.shape[1]
            records += (
                _address(array),
                size,
                staged,
                arguments_at + 8 * self._places[parameter.name],
            )
            staged += tokens * size
        for offset, place in self._states:
            records += offset, arguments_at + 8 * place
        header = {
            job.KERNEL: self._kernel._address,
            job.ARGUMENTS: arguments_at,
            job.TOKENS_AT: arguments_at + 8 * at(Purpose.TOKENS),
            job.STREAMS_AT: arguments_at + 8 * at(Purpose.STREAMS),
            job.LANES: self._lanes,
            job.LEAST: self.least,
            job.ROOM: self._room,
            job.LONG: self._long,
            job.BUDGET: self._budget,
            job.STEP: -1 if course.reverse else 1,
            job.MASK: _address(course.mask),
            job.RESET: _address(course.reset),
            job.INITIAL: _address(initial),
            job.BLOCK: _address(block),
            job.HELD: held_at,
            job.STATE_BYTES: _BYTES * self._state_size,
            job.CURSORS: _address(cursors),
            job.CURSOR_COUNT: len(cursors),
            job.PICKED: _address(picked),
            job.ARRAYS: arguments_at + 8 * len(arguments),
            job.INPUT_COUNT: self._inputs,
            job.ARRAY_COUNT: len(rows),
            job.STATES: arguments_at + 8 * (len(arguments) + job.ARRAY_WORDS * len(rows)),
            job.STATE_COUNT: len(self._states),
            job.MEMMOVE: _MEMMOVE,
            job.MEMSET: _MEMSET,
            job.FOUND: 0,
        }
        words[:] = [*map(header.__getitem__, range(job.WORDS)), *arguments, *records]
        self._launch((), words)


def _address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


@cache
def _walker_address(target: Target, use_disk: bool) -> int:
    source = Path(numba.__file__).with_name("walker.py").read_text(encoding="utf-8")
    return jit.address_of(source, "walk", target, use_disk)
