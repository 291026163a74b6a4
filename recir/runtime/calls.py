"""Ways to call a kernel: which of its arguments are fixed, and which come with each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from recir.compiler.kernel.signature import Purpose
from recir.compiler.memory.states import StateLayout
from recir.ir import Input, Node, Tensor, Weight
from recir.runtime.base import Arrays
from recir.runtime.canaries import Padded, require_intact
from recir.runtime.kernels import Kernel
from recir.runtime.native import abi
from recir.runtime.native.launch import Launch, LaunchTable, Slot
from recir.runtime.thread_pool import with_pool

_BYTES = 4


def kernel_arguments(
    kernel: Kernel, tensors: Mapping[str, Slot], extras: Mapping[Purpose, Slot]
) -> list[Slot]:
    """A slot for each parameter: by the name of its buffer, or else by its purpose."""
    others = {Purpose.STREAMS: Slot(abi.COUNT), **extras}
    return [tensors[p.name] if p.name else others[p.purpose] for p in kernel.signature.parameters]


def fixed_slots(arrays: Arrays) -> dict[str, Slot]:
    return {name: Slot(abi.CONSTANT, array.ctypes.data) for name, array in arrays.items()}


def call_once(kernel: Kernel, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Runs a row-major kernel. Returns its outputs, and its states, which start at zero."""
    signature = kernel.signature
    padded = {p.name: Padded(p.shape) for p in signature.having(Purpose.OUTPUT, Purpose.STATE)}
    made, scratch = {name: x.array for name, x in padded.items()}, Padded((signature.scratch_size,))
    for state in signature.having(Purpose.STATE):
        made[state.name][...] = 0
    given = {p.name: arrays[p.tensor] for p in signature.having(Purpose.INPUT, Purpose.WEIGHT)}
    slots = kernel_arguments(kernel, fixed_slots(given | made), {Purpose.SCRATCH: Slot(abi.SHARED)})
    launch = kernel.table([Slot(abi.CONSTANT, 1)], slots, 0).launch()
    launch((), scratch.array)
    require_intact(scratch, *padded.values())
    return made


def checked_table(
    kernel: Kernel,
    node: Node,
    given: Sequence[Tensor],
    weights: Arrays,
    states: StateLayout,
    batch: int | None = None,
    timed: bool = False,
) -> LaunchTable:
    """Takes the caller's arrays for `given` and the readout, which the launcher checks.

    If `timed`, the number of tokens follows the arrays for `given`, and then comes a threaded
    kernel's pool. The bases are the scratch, a block for the states that are not given, and the
    clock if the kernel has one.
    """
    streams, readout = 1 if batch is None else batch, node.readout.target
    leading = (*([] if batch is None else [batch]), *[abi.ANY] * timed)
    checked, items = {}, len(given) + timed + (kernel.interface.parts > 1)
    for item, tensor in [*enumerate(given), (items, readout)]:
        is_row = tensor is readout or isinstance(tensor, Input)
        checked[tensor.name] = Slot(
            abi.CHECKED,
            item=item,
            stride=tensor.numel * _BYTES,
            size=streams * tensor.numel * _BYTES,
            written=not isinstance(tensor, Input | Weight),
            shapes=((*leading, tensor.numel), (*leading, *tensor.shape)) if is_row else None,
        )
    ours = fixed_slots(weights)
    for name, start in states.starts.items():
        ours[name] = Slot(abi.BASED, start * _BYTES, item=1, stride=states.size * _BYTES)
    tokens = Slot(abi.TOKENS, item=len(given)) if timed else Slot(abi.CONSTANT, 1)
    extras = {
        Purpose.SCRATCH: Slot(abi.BASED, item=0),
        Purpose.CLOCK: Slot(abi.BASED, item=2),
        Purpose.TOKENS: tokens,
        Purpose.SPAN: tokens,
        Purpose.POOL: Slot(abi.INTEGER, item=items - 1),
    }
    slots = kernel_arguments(kernel, ours | checked, extras)
    taken = {parameter.name for parameter in kernel.signature.parameters}
    # What the kernel does not read is checked all the same.
    slots += (slot for name, slot in checked.items() if name not in taken)
    counts = [Slot(abi.CONSTANT, streams), *[tokens] * timed]
    return kernel.table(counts, slots, items, streams, owners=weights)


class SequenceCall:
    """A kernel over tokens with its weights. Its arguments must have been checked."""

    def __init__(
        self,
        kernel: Kernel,
        weights: Arrays,
        starts: Mapping[str, int],
        fixed: Mapping[Purpose, Slot] | None = None,
    ) -> None:
        self.kernel = kernel
        self.rows = kernel.signature.having(Purpose.INPUT, Purpose.OUTPUT)
        self.states = [p.name for p in kernel.signature.having(Purpose.STATE)]
        order = [*(p.name for p in self.rows), *self.states]
        slots = {n: Slot(abi.ROWS, starts.get(n, 0) * _BYTES, item) for item, n in enumerate(order)}
        extras = {Purpose.SCRATCH: Slot(abi.SHARED, item=len(order)), **(fixed or {})}
        integers = (Purpose.TOKENS, Purpose.SPAN, *[Purpose.POOL] * (kernel.interface.parts > 1))
        for item, purpose in enumerate(integers, len(order) + 1):
            extras[purpose] = Slot(abi.INTEGER, item=item)
        items = len(order) + 1 + len(integers)
        arguments = kernel_arguments(kernel, slots | fixed_slots(weights), extras)
        streams = Slot(abi.INTEGER, item=items)
        self._launch = kernel.table([streams], arguments, items, owners=weights).launch()

    def __call__(
        self,
        rows: Sequence[np.ndarray],
        blocks: Sequence[np.ndarray],
        scratch: np.ndarray,
        streams: slice,
        tokens: slice,
        threads: int = 1,
    ) -> None:
        """Runs the kernel on some streams and tokens.

        `rows` has an array for each of `self.rows`. `blocks` has one for each of `self.states`,
        which holds only the given streams.
        """
        items = (
            *[array[streams, tokens] for array in rows],
            *blocks,
            scratch,
            tokens.stop - tokens.start,
            rows[0].shape[1] if rows else 0,
        )
        launch: Launch = self._launch
        if self.kernel.interface.parts > 1:
            launch = with_pool(launch, self.kernel, threads)
        launch(items, streams.stop - streams.start)
