"""Calls a kernel's machine code in memory of its own, where a stray access shows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from recir.compiler.buffers import Ring
from recir.compiler.kernel.signature import Purpose
from recir.compiler.limbs import stored_tensors
from recir.compiler.memory.states import StateLayout
from recir.errors import CompilerError
from recir.formats.arrays import sparse_zeros
from recir.runtime import packing
from recir.runtime.base import Arrays
from recir.runtime.calls import SequenceCall
from recir.runtime.canaries import JUNK, Padded, require_intact
from recir.runtime.check import caches
from recir.runtime.kernels import Kernel
from recir.runtime.native import abi
from recir.runtime.native.launch import Slot

_THREADS = 2
_GAP = 64  # floats of junk between states that a caller would hold in arrays of their own


class Harness:
    """Calls one kernel. Its `states` are the node's, then any that a backward kernel carries."""

    def __init__(self, kernel: Kernel, weights: Arrays, is_short: bool = False) -> None:
        """If `is_short`, the states are only the first rows of their caches."""
        self.kernel, interface, plan = kernel, kernel.interface, kernel.plan
        self.forward = kernel.owner.states
        if plan.spec.is_row_major:
            tensors = () if plan.spec.work.init else kernel.owner.node.states
            self.forward = StateLayout.row_major(stored_tensors(tensors), _GAP)
        self._whole = self.states = self.forward.followed_by(interface.carried)
        self.is_short = is_short
        if is_short:
            self.states = caches.first_rows(self._whole)
        self._row_list = np.zeros(2 * interface.tokens + 9, np.int64) if plan.spec.indexed else None
        self._clock = np.zeros(len(plan.phases), np.int64)
        extras = {Purpose.ROW_LIST: self._row_list, Purpose.CLOCK: self._clock}
        slots = {p: Slot(abi.CONSTANT, x.ctypes.data) for p, x in extras.items() if x is not None}
        self._call = SequenceCall(kernel, weights, self.states.starts, slots)
        rows = interface.tokens * kernel.signature.group
        self.inputs, self.outputs = (
            {p.tensor: p.numel // rows for p in kernel.signature.having(purpose)}
            for purpose in (Purpose.INPUT, Purpose.OUTPUT)
        )
        self._scratch = Padded((kernel.signature.scratch_size,))

    def block(self, streams: Sequence[Arrays], phases: Sequence[int]) -> np.ndarray:
        """Each stream's state, with the origins of its rings where its phase puts them."""
        shape = len(streams), self.states.size
        block = sparse_zeros(shape) if self.is_short else np.full(shape, JUNK)
        for number, (values, phase) in enumerate(zip(streams, phases, strict=True)):
            for name in self.states.tensors:
                row, origin = block[number : number + 1], partial(_origin, phase=phase)
                packing.write_state(self.states, row, name, values[name][None], origin)
        return block

    def read(self, block: np.ndarray) -> Arrays:
        return {name: packing.read_state(self.states, block, name) for name in self.states.tensors}

    def read_carried(self, block: np.ndarray) -> Arrays:
        names = self.kernel.interface.carried.tensors
        return {name: packing.read_state(self.states, block, name) for name in names}

    def call(self, block: np.ndarray, inputs: Arrays, spans: Sequence[range]) -> Arrays:
        """Advances `block` by one call for each span of the `[streams, tokens, width]` inputs."""
        streams, first, stop = len(block), spans[0].start, spans[-1].stop
        state = Padded(block.shape, self.is_short)
        self._copy(state.array, block)
        count, size, rows = stop - first, stop - first, np.arange(stop - first)
        if self._row_list is not None:  # the tokens lie in any order, among rows of junk
            size = count + count // 2 + 2
            rows = np.random.default_rng(count).permutation(size)[:count]
        outs = {name: Padded((streams, size, width)) for name, width in self.outputs.items()}
        given = {name: Padded((streams, size, width)) for name, width in self.inputs.items()}
        for name, padded in given.items():
            padded.array[:, rows] = inputs[name][:, first:stop]
        arrays = [(given | outs)[parameter.tensor].array for parameter in self._call.rows]
        blocks = [state.array] * len(self._call.states)
        self._scratch.array[1:] = JUNK  # the first word tells a step which way to turn
        for span in spans:
            tokens = slice(span.start - first, span.stop - first)
            if self._row_list is not None:
                self._row_list[: len(span)] = rows[tokens]
                tokens = slice(0, len(span))
            self._call(arrays, blocks, self._scratch.array, slice(0, streams), tokens, _THREADS)
        require_intact(state, self._scratch, *outs.values())
        if self.kernel.plan.spec.is_row_major:
            for part in self.forward.parts:
                if (state.array[:, part.start + part.layout.size :][:, :_GAP] != JUNK).any():
                    raise CompilerError(f"it writes past the end of {part.box.tensor}")
        if size > count and any((np.delete(x.array, rows, 1) != JUNK).any() for x in outs.values()):
            raise CompilerError("it writes a row that is not in its list")
        self._copy(block, state.array)
        return {name: padded.array.take(rows, 1) for name, padded in outs.items()}

    def _copy(self, target: np.ndarray, source: np.ndarray) -> None:
        if self.is_short:
            packing.copy_used(self._whole, target, source, slice(None))
        else:
            target[...] = source


def _origin(ring: Ring, phase: int) -> int:
    """Phase 0 is far from any wrap. In others, the origin or the newest row is about to wrap."""
    tokens = ring.capacity // ring.places
    ahead = (phase + 1) // 2 + (0 if phase % 2 else ring.length // ring.places - 1)
    return (-ahead if ring.axis is not None else phase) % tokens * ring.places if phase else 0
