"""Follows a course with a compiled kernel, through the walker."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import numpy as np

from recir.codegen.numba.target import Target
from recir.compiler.kernel.signature import Purpose
from recir.runtime import jit, native
from recir.runtime.base import Arrays, Workspace
from recir.runtime.calls import fixed_slots, kernel_arguments
from recir.runtime.compiled import CompiledBound
from recir.runtime.interrupts import uninterrupted
from recir.runtime.kernels import Kernel
from recir.runtime.masks.costs import Costs
from recir.runtime.masks.course import Course
from recir.runtime.native import abi, job
from recir.runtime.native.launch import Launch, LaunchTable, Slot
from recir.runtime.sequences import piece_tokens
from recir.runtime.workers import in_parallel

_BYTES = 4
_STAGED = 2**13  # elements, so that what is staged stays in the first cache if it can
_LISTED = 1024  # rows
_LINE = 16  # elements
# What comes with each call. The arrays of rows follow.
_BLOCK, _CURSORS, _COUNT, _STEP, _STAGING, _PICKED, _MASK, _RESET, _INITIAL, _ROWS = range(10)


class Walkers:
    """Of one layer, or of its gated variant."""

    def __init__(self, bound: CompiledBound, costs: Costs) -> None:
        self._bound, self._costs, self._made = bound, costs, dict[Kernel, _Walker]()

    def run(
        self,
        block: np.ndarray,
        course: Course,
        outs: Arrays,
        traced: bool,
        initial: np.ndarray | None,
        workspace: Workspace,
    ) -> None:
        """`initial` is the state to restart from, unless that is zeros."""
        names = (tensor.name for tensor in self._bound.engine.node.inputs)
        arrays = dict(zip(names, course.rows, strict=True)) | outs
        kernels, threads = self._bound.kernels, self._costs.threads_for(course)
        grouped = not traced and self._bound.groups(len(block) // threads)
        firsts = course.begins + course.lengths - 1 if course.reverse else course.begins
        cursors = np.array([np.arange(len(block)), firsts, course.lengths], np.int64).T
        if grouped or threads > 1:
            # Lanes of one length end together, and threads get shares of about one size.
            cursors = cursors[_longest_first(course.lengths)]
        shares = [cursors[thread::threads].copy() for thread in range(threads)]

        def finish(kernel: Kernel) -> None:
            walker, restarts = self._walker(kernel), initial is not None
            launch = walker.launch_for(course.mask is not None, course.reset is not None, restarts)

            def walk(thread: int) -> None:
                share = shares[thread]
                walker.walk(launch, block, course, arrays, initial, share, workspace, thread)
                shares[thread] = share.take(share[:, job.LEFT].nonzero()[0], 0)

            while max(map(len, shares)) >= walker.least:  # Ctrl-C gets its chance in between
                with uninterrupted(threads > 1):
                    in_parallel(walk, threads)

        if grouped and kernels.batch is not None:
            finish(kernels.batch)
        if any(map(len, shares)):
            picking = not traced and self._costs.pick_rows(course) and kernels.indexed
            finish(kernels.trace(outs) if traced else picking or kernels.run)

    def warm(self, streams: int) -> None:
        """Compiles all that `run` can need for up to so many streams, unless it traces."""
        kernels = self._bound.kernels
        picked = kernels.indexed if self._costs.may_pick_rows else None
        for kernel in filter(None, (kernels.run, self._bound.batch_kernel(streams), picked)):
            self._walker(kernel).launch_for(masked=True, resets=False, initial=False)

    def _walker(self, kernel: Kernel) -> _Walker:
        if kernel not in self._made:
            self._made.setdefault(
                kernel, _Walker(self._bound, self._bound.passed(kernel), self._costs)
            )
        return self._made[kernel]


class _Walker:
    def __init__(self, bound: CompiledBound, kernel: Kernel, costs: Costs) -> None:
        signature, tensors = kernel.signature, bound.engine.node.tensors
        self._bound, self._kernel, self._lanes = bound, kernel, signature.group
        self.least = next((n for n in range(1, self._lanes) if bound.groups(n)), self._lanes)
        self._rows = signature.having(Purpose.INPUT) + signature.having(Purpose.OUTPUT)
        self._widths = [tensors[parameter.tensor].numel for parameter in self._rows]
        width = max(1, sum(self._widths))
        self._long = costs.worth_a_call(width)
        # An odd number of blocks keeps the lanes' rows in different sets of the cache.
        tokens = -(-kernel.interface.tokens // _LINE) * _LINE
        self._room = tokens * (_STAGED // (width * self._lanes * tokens) | 1)
        self._held = self._lanes * bound.engine.state_size if self._lanes > 1 else 0
        self._staging = self._held + self._lanes * self._room * width
        self._picks = bool(signature.having(Purpose.ROW_LIST))
        if self._picks:
            self._room, self._staging = min(piece_tokens(kernel, 1), _LISTED), 0
        self._scratch = signature.scratch_size
        self._launches: dict[tuple[bool, ...], Launch] = {}

    def launch_for(self, masked: bool, resets: bool, initial: bool) -> Launch:
        """The launch for a course with or without a mask, resets and a state to restart from."""
        given = masked, resets, initial
        return self._launches.get(given) or self._launches.setdefault(given, self._launch(*given))

    def walk(
        self,
        launch: Launch,
        block: np.ndarray,
        course: Course,
        arrays: Arrays,
        initial: np.ndarray | None,
        cursors: np.ndarray,
        workspace: Workspace,
        thread: int,
    ) -> None:
        """Goes on from `cursors` for a fraction of a second at most, and moves them."""
        items = (
            block,
            cursors,
            len(cursors),
            -1 if course.reverse else 1,
            workspace.piece(-1 - thread, self._staging),
            np.empty(self._lanes * self._room + 1, np.int64),
            course.mask,
            course.reset,
            initial,
            *[arrays[parameter.tensor] for parameter in self._rows],
        )
        launch(items, workspace.piece(thread, self._scratch))

    def _launch(self, masked: bool, resets: bool, initial: bool) -> Launch:
        kernels, weights = self._bound.kernels, self._bound.weights.packed_for(self._kernel)
        slots = self._job(weights)
        optional = (
            (job.MASK, _MASK, masked),
            (job.RESET, _RESET, resets),
            (job.INITIAL, _INITIAL, initial),
        )
        for word, item, present in optional:
            slots[word] = Slot(abi.SHARED, item=item) if present else _constant(0)
        return LaunchTable(
            _walker_address(kernels.target, kernels.use_disk),
            [_constant(1)],
            [slots[word] for word in range(len(slots))],
            _ROWS + len(self._rows),
            target=kernels.target,
            group=1,
            tokens_without_gil=0,
            flush_subnormals=kernels.flush_subnormals,
            use_disk=kernels.use_disk,
            owners=weights,
        ).launch()

    def _job(self, weights: Arrays) -> dict[int, Slot]:
        kernel, engine, unset = self._kernel, self._bound.engine, _constant(0)
        parameters, states = kernel.signature.parameters, kernel.signature.having(Purpose.STATE)
        first = job.WORDS + job.ARRAY_WORDS * len(self._rows) + job.STATE_WORDS * len(states)
        places = {parameter: first + number for number, parameter in enumerate(parameters)}
        by_purpose = {parameter.purpose: place for parameter, place in places.items()}

        records, staged = list[Slot](), _BYTES * self._held
        for number, (parameter, width) in enumerate(zip(self._rows, self._widths, strict=True)):
            records += Slot(abi.SHARED, item=_ROWS + number), _constant(_BYTES * width)
            records += Slot(abi.SHARED, staged, _STAGING), _constant(places[parameter])
            staged += _BYTES * width * self._lanes * self._room
        for state in states:
            records += (
                _constant(_BYTES * engine.states.starts[state.name]),
                _constant(places[state]),
            )
        tensors = {parameter.name: unset for parameter in (*self._rows, *states)} | fixed_slots(
            weights
        )
        extras = {
            Purpose.SCRATCH: Slot(abi.SHARED, item=_ROWS + len(self._rows)),
            Purpose.ROW_LIST: Slot(abi.SHARED, item=_PICKED),
            Purpose.TOKENS: unset,
            Purpose.STREAMS: unset,
            Purpose.SPAN: _constant(self._room),
        }
        records += *kernel_arguments(kernel, tensors, extras), unset  # the last takes what it lacks
        constants = {
            job.KERNEL: kernel.address,
            job.ARGUMENTS_AT: first,
            job.TOKENS_AT: by_purpose.get(Purpose.TOKENS, first + len(parameters)),
            job.STREAMS_AT: by_purpose.get(Purpose.STREAMS, first + len(parameters)),
            job.LANES: self._lanes,
            job.LEAST: self.least,
            job.ROOM: self._room,
            job.LONG: self._long,
            job.PICKS: int(self._picks),
            job.BUDGET: piece_tokens(kernel, 1),
            job.STATE_BYTES: _BYTES * engine.state_size,
            job.INPUT_COUNT: len(kernel.signature.having(Purpose.INPUT)),
            job.ARRAY_COUNT: len(self._rows),
            job.STATE_COUNT: len(states),
            job.MEMMOVE: ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0,
            job.MEMSET: ctypes.cast(ctypes.memset, ctypes.c_void_p).value or 0,
            job.FOUND: 0,
        }
        return {
            **{word: _constant(value) for word, value in constants.items()},
            job.BLOCK: Slot(abi.SHARED, item=_BLOCK),
            job.CURSORS: Slot(abi.SHARED, item=_CURSORS),
            job.CURSOR_COUNT: Slot(abi.INTEGER, item=_COUNT),
            job.STEP: Slot(abi.INTEGER, item=_STEP),
            job.HELD: Slot(abi.SHARED, item=_STAGING),
            job.PICKED: Slot(abi.SHARED, item=_PICKED),
            **dict(enumerate(records, job.WORDS)),
        }


def _constant(value: int) -> Slot:
    return Slot(abi.CONSTANT, value)


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    shortfall = lengths.max(initial=0) - lengths
    narrow = shortfall.astype(np.min_scalar_type(shortfall.max(initial=0)))  # for a radix sort
    return narrow.argsort(kind="stable")


@cache
def _walker_address(target: Target, use_disk: bool) -> int:
    source = Path(native.__file__).with_name("walker.py").read_text(encoding="utf-8")
    return jit.address_of(source, "walk", target, use_disk, framed=False)
