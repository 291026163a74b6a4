"""Ways to call a kernel: which of its arguments are fixed, and which come with each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from recir.engine.base import Arrays, Stepper
from recir.engine.kernels import Kernel
from recir.formats.arrays import aligned_empty, aligned_zeros
from recir.ir import Node, Tensor
from recir.passes.program import Buffer, Role
from recir.runtime import abi
from recir.runtime.launch import Slot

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
    slots = [Slot(abi.CONSTANT, 1), *(Slot(abi.SHARED, item=n) for n in range(len(items) + 1))]
    kernel.launch(slots, len(items), None)(tuple(items), aligned_zeros(kernel.plan.scratch_size))
    return made


def checked_stepper(
    kernel: Kernel,
    node: Node,
    given: Sequence[Tensor],
    fixed: Mapping[str, tuple[np.ndarray, int]],
    leading: tuple[int, ...] = (),
) -> Stepper:
    """One token, on the caller's arrays for `given` and the readout, which the launcher checks.

    `fixed` has the other arguments, each with the elements from one stream's to the next.
    """
    streams = leading[0] if leading else 1
    readout = node.readout.target
    checked = {}
    for item, tensor in enumerate([*given, readout]):
        is_row = tensor is readout or tensor in node.inputs
        checked[tensor.name] = Slot(
            abi.CHECKED,
            item=item,
            stride=tensor.numel * _BYTES,
            size=streams * tensor.numel,
            written=tensor is readout or tensor in node.states,
            shapes=((*leading, tensor.numel), (*leading, *tensor.shape)) if is_row else None,
        )
    constants = {
        name: Slot(abi.CONSTANT, array.ctypes.data, stride=stride * _BYTES)
        for name, (array, stride) in fixed.items()
    }
    numbers = {
        "tokens": Slot(abi.CONSTANT, 1),
        "span": Slot(abi.CONSTANT, 1),
        "streams": Slot(abi.COUNT),
    }
    slots = [Slot(abi.CONSTANT, streams)]
    slots += (checked.pop(b.name, None) or constants[b.name] for b in kernel.source.buffers)
    slots += (numbers.get(extra) or constants[f"<{extra}>"] for extra in kernel.source.extras)
    # What the kernel does not read is checked all the same.
    return kernel.launch([*slots, *checked.values()], len(given), streams, owners=fixed)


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
        self._launch = kernel.launch(
            [
                Slot(abi.INTEGER, item=items),
                *(slots[buffer.name] for buffer in kernel.source.buffers),
                *(extras[name] for name in kernel.source.extras),
            ],
            items,
            None,
            owners=weights,
        )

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
