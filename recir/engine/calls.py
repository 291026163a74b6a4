"""Ways to call a kernel: which of its arguments are fixed, and which come with each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from recir.engine.base import Arrays
from recir.engine.kernels import Kernel
from recir.engine.packing import Row
from recir.formats.arrays import aligned_empty, aligned_zeros
from recir.ir import Input, Node, Tensor, Weight
from recir.passes.program import Buffer, Role
from recir.runtime import abi
from recir.runtime.launch import LaunchTable, Slot

_BYTES = 4


def outer_name(buffer: Buffer) -> str:
    return buffer.source or buffer.name


def call_once(kernel: Kernel, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Runs a row-major kernel. Returns its outputs, and its states, which start at zero."""
    made = {
        b.name: (aligned_empty if b.role is Role.OUTPUT else aligned_zeros)(b.numel).reshape(
            b.shape
        )
        for b in kernel.source.buffers
        if b.role in (Role.OUTPUT, Role.STATE)
    }
    items = [
        made[b.name] if b.name in made else arrays[outer_name(b)] for b in kernel.source.buffers
    ]
    slots = [Slot(abi.SHARED, item=item) for item in range(len(items) + 1)]
    launch = kernel.table([Slot(abi.CONSTANT, 1)], slots, len(items)).launch()
    launch(tuple(items), aligned_zeros(kernel.plan.scratch_size))
    return made


def checked_table(
    kernel: Kernel,
    node: Node,
    given: Sequence[Tensor],
    weights: Arrays,
    row: Row,
    batch: int | None = None,
    timed: bool = False,
) -> LaunchTable:
    """Takes the caller's arrays for `given` and the readout, which the launcher checks.

    If `timed`, the number of tokens follows the arrays for `given`. The bases are the scratch, a
    block of `row`s for the states that are not given, and the clock if the kernel has one.
    """
    streams, readout = 1 if batch is None else batch, node.readout.target
    leading = (*([] if batch is None else [batch]), *[abi.ANY] * timed)
    checked = {}
    for item, tensor in [*enumerate(given), (len(given) + timed, readout)]:
        is_row = tensor is readout or isinstance(tensor, Input)
        checked[tensor.name] = Slot(
            abi.CHECKED,
            item=item,
            stride=tensor.numel * _BYTES,
            size=streams * tensor.numel * _BYTES,
            written=not isinstance(tensor, Input | Weight),
            shapes=((*leading, tensor.numel), (*leading, *tensor.shape)) if is_row else None,
        )
    ours = {name: Slot(abi.CONSTANT, array.ctypes.data) for name, array in weights.items()}
    for name, start in row.starts.items():
        ours[name] = Slot(abi.BASED, start * _BYTES, item=1, stride=row.size * _BYTES)
    tokens = Slot(abi.TOKENS, item=len(given)) if timed else Slot(abi.CONSTANT, 1)
    extras = {
        "scratch": Slot(abi.BASED, item=0),
        "clock": Slot(abi.BASED, item=2),
        "tokens": tokens,
        "span": tokens,
        "streams": Slot(abi.COUNT),
        "part": Slot(abi.CONSTANT, 0),
        "parts": Slot(abi.CONSTANT, 1),
    }
    slots = [(checked if b.name in checked else ours).pop(b.name) for b in kernel.source.buffers]
    slots += (extras[name] for name in kernel.source.extras)
    slots += checked.values()  # what the kernel does not read is checked all the same
    counts = [Slot(abi.CONSTANT, streams), *[tokens] * timed]
    return kernel.table(counts, slots, len(given) + timed, streams, owners=weights)


class SequenceCall:
    """A kernel over tokens with its weights. Its arguments must have been checked."""

    def __init__(self, kernel: Kernel, weights: Arrays, starts: Mapping[str, int]) -> None:
        self.kernel = kernel
        self.rows = [b for b in kernel.source.buffers if b.role in (Role.INPUT, Role.OUTPUT)]
        self.states = [b.name for b in kernel.source.buffers if b.role is Role.STATE]
        order = [*(b.name for b in self.rows), *self.states]
        slots = {n: Slot(abi.ROWS, starts.get(n, 0) * _BYTES, item) for item, n in enumerate(order)}
        slots |= {name: Slot(abi.CONSTANT, array.ctypes.data) for name, array in weights.items()}
        extras = {"scratch": Slot(abi.SHARED, item=len(order)), "streams": Slot(abi.COUNT)}
        for item, name in enumerate(("tokens", "span", "part", "parts"), len(order) + 1):
            extras[name] = Slot(abi.INTEGER, item=item)
        items = len(order) + 5
        arguments = [slots[buffer.name] for buffer in kernel.source.buffers]
        arguments += (extras[name] for name in kernel.source.extras)
        streams = Slot(abi.INTEGER, item=items)
        self._launch = kernel.table([streams], arguments, items, owners=weights).launch()

    def __call__(
        self,
        rows: Sequence[np.ndarray],
        blocks: Sequence[np.ndarray],
        scratch: np.ndarray,
        streams: slice,
        tokens: slice,
        part: int = 0,
        parts: int = 1,
    ) -> None:
        """`rows` go with `self.rows`. `blocks` go with `self.states`, and hold `streams` alone."""
        items = (
            *[array[streams, tokens] for array in rows],
            *blocks,
            scratch,
            tokens.stop - tokens.start,
            rows[0].shape[1] if rows else 0,
            part,
            parts,
        )
        self._launch(items, streams.stop - streams.start)
