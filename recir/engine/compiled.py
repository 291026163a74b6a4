"""The numba backend."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from recir.backends.numba.launch import LaunchTable
from recir.engine import packing
from recir.engine.backward import Tape
from recir.engine.base import Arrays, Bound, Engine, Pullback, Runner, Stepper, Tokens, Workspace
from recir.engine.calls import SequenceCall, call_once, checked_table
from recir.engine.kernels import Kernel, Kernels
from recir.engine.sequences import Advance, piece_tokens
from recir.formats.arrays import FLOAT32, aligned_zeros
from recir.ir import Tensor
from recir.passes.layout import Layout
from recir.passes.program import Role

_LEAST_GROUP = 3  # streams for which a batch kernel beats taking them one by one
_TABLES = 64  # batch sizes that a layer remembers


class CompiledEngine(Engine):
    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self.node, self.dtype = kernels, kernels.node, FLOAT32
        self.row = packing.Row(kernels.planner.state_layouts)
        self.state_size = self.row.size
        self.state_format = tuple(self.row.layouts.items())
        self._per_thread = threading.local()

    def read_state(self, block: np.ndarray, tensor: Tensor) -> np.ndarray:
        return self.row.read(block, tensor.name).reshape(len(block), *tensor.shape)

    def write_state(self, block: np.ndarray, tensor: Tensor, value: np.ndarray) -> None:
        self.row.write(block, tensor.name, value)

    def initial(self, weights: Arrays) -> np.ndarray:
        block = self.new_block(1)
        if self.node.init:
            for name, value in call_once(self.kernels.init, weights).items():
                self.row.write(block, name, value[None])
        return block

    def bind(self, weights: Arrays) -> Bound:
        return CompiledBound(self, weights)

    def try_step_buffers(self, arrays: tuple[object, ...], out: object) -> bool:
        try:
            stepper = self._per_thread.stepper
        except AttributeError:
            node, kernel = self.node, self.kernels.buffers
            table = checked_table(
                kernel, node, (*node.inputs, *node.weights, *node.states), {}, self.row
            )
            stepper = self._per_thread.stepper = table.launch(
                aligned_zeros(kernel.plan.scratch_size)
            )
        return stepper(arrays, out)

    def step_buffers(self, arrays: Sequence[np.ndarray], out: np.ndarray) -> None:
        accepted = self.try_step_buffers(tuple(arrays), out)
        assert accepted


class CompiledBound(Bound):
    def __init__(self, engine: CompiledEngine, weights: Arrays) -> None:
        self.engine, self.weights, self._kernels = engine, weights, engine.kernels
        self._derived: dict[str, Arrays] = {}
        self._packs: dict[tuple[str, str, Layout], np.ndarray] = {}
        self._calls: dict[Kernel, SequenceCall] = {}
        self._tables: dict[tuple[Kernel, int | None, bool], LaunchTable] = {}
        self.packed_for(self._kernels.step)

    def packed_for(self, kernel: Kernel) -> Arrays:
        """The kernel's weights, derived and packed once for all kernels that want them alike."""
        recipe, derived = "", {}
        if kernel.prepare is not None:
            recipe = kernel.prepare.source + str(kernel.prepare.signature)
            derived = self._derived.get(recipe) or call_once(kernel.prepare, self.weights)
            self._derived[recipe] = derived
        found = {}
        for buffer in map(kernel.plan.program.buffers.__getitem__, kernel.plan.layouts):
            if buffer.role is Role.WEIGHT:
                name, layout = buffer.source or buffer.name, kernel.plan.layouts[buffer.name]
                key = (recipe if name in derived else "", name, layout)
                if key not in self._packs:
                    array = derived[name] if name in derived else self.weights[name]
                    self._packs.setdefault(key, packing.packed(array, layout))
                found[buffer.name] = self._packs[key]
        return found

    def call_of(self, kernel: Kernel, starts: dict[str, int] | None = None) -> SequenceCall:
        """`starts` places the states that the kernel has besides the node's own."""
        if kernel not in self._calls:
            places = {**self.engine.row.starts, **(starts or {})}
            self._calls[kernel] = SequenceCall(kernel, self.packed_for(kernel), places)
        return self._calls[kernel]

    def stepper(self, block: np.ndarray, batch: int | None, workspace: Workspace) -> Stepper:
        kernel = self._group_kernel(len(block)) or self._kernels.step
        scratch = workspace.piece(0, kernel.plan.scratch_size)
        return self.table_of(kernel, batch, timed=False).launch(scratch, block)

    def runner(self, block: np.ndarray, batch: int | None, workspace: Workspace) -> Runner:
        kernel = self._group_kernel(len(block)) or self._kernels.run
        scratch = workspace.piece(0, kernel.plan.scratch_size)
        launch = self.table_of(kernel, batch, timed=True).launch(scratch, block)
        return Runner(launch, piece_tokens(kernel, len(block)))

    def table_of(self, kernel: Kernel, batch: int | None, timed: bool) -> LaunchTable:
        table = self._tables.get((kernel, batch, timed))
        if table is None:
            if len(self._tables) >= _TABLES:
                self._tables.clear()
            node, weights = self.engine.node, self.packed_for(kernel)
            table = checked_table(kernel, node, node.inputs, weights, self.engine.row, batch, timed)
            self._tables[kernel, batch, timed] = table
        return table

    def run(self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace) -> None:
        if any(tokens.lengths):
            self.advance(block, tokens, out, workspace).over(0, tokens.count)

    def advance(
        self, block: np.ndarray, tokens: Tokens, out: np.ndarray, workspace: Workspace
    ) -> Advance:
        group = self._group_kernel(len(block) // min(tokens.threads, len(block)))
        # Streams that are all as long never need the kernel for one.
        alike = group is not None and min(tokens.lengths) == max(tokens.lengths)
        single = self.call_of(group if group is not None and alike else self._kernels.run)
        arrays = self._arrays(tokens, {self.engine.node.readout.target.name: out})
        return Advance(
            single, self.call_of(group) if group else None, arrays, block, tokens, workspace
        )

    def trace(self, block: np.ndarray, tokens: Tokens, outs: Arrays, workspace: Workspace) -> None:
        call = self.call_of(self._kernels.trace(outs))
        Advance(call, None, self._arrays(tokens, outs), block, tokens, workspace).over(
            0, tokens.count
        )

    def vjp(
        self,
        block: np.ndarray,
        tokens: Tokens,
        out: np.ndarray,
        wanted: frozenset[str],
        through_init: bool,
    ) -> Pullback:
        return Tape(self, block, tokens, out, wanted, through_init).pullback

    def _group_kernel(self, streams: int) -> Kernel | None:
        return self._kernels.batch if streams >= _LEAST_GROUP else None

    def _arrays(self, tokens: Tokens, outs: Arrays) -> Arrays:
        names = (tensor.name for tensor in self.engine.node.inputs)
        return dict(zip(names, tokens.rows, strict=True)) | outs
