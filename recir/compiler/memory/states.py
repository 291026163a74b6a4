"""Where a node's state tensors lie in the memory of one stream. Every kernel keeps to it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from recir.compiler.buffers import Box, Buffer, Filling, Ring
from recir.compiler.layout import Layout
from recir.compiler.machine import whole_lines
from recir.compiler.plan import Plan
from recir.ir import Tensor
from recir.lazy import lazy


@dataclass(frozen=True)
class Part:
    """A box of a tensor. If it is in a ring, `layout` is that of the whole ring."""

    box: Box
    shape: tuple[int, ...]
    start: int
    layout: Layout
    ring: Ring | None = None
    view: int = 0
    filling: Filling | None = None


@dataclass(frozen=True)
class StateLayout:
    """The buffers lie one after another, each on its own cache line."""

    layouts: dict[str, Layout]
    starts: dict[str, int]
    size: int
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, plan: Plan, states: Iterable[str]) -> StateLayout:
        """The layout that a plan gives to `states`, without any axis of tokens."""
        buffers, starts, size = plan.program.buffers, dict[str, int](), 0
        layouts = {n: plan.layouts[n].inner() if plan.tokens else plan.layouts[n] for n in states}
        for name, layout in layouts.items():
            starts[name], size = size, size + whole_lines(layout.size)

        def part(buffer: Buffer) -> Part:
            shape, home = buffer.shape[bool(plan.tokens) :], buffer.storage
            box = buffer.box or Box(buffer.name, shape, (0,) * len(shape))
            ring, view = buffers[home].ring, buffer.view or 0
            return Part(box, shape, starts[home], layouts[home], ring, view, buffer.filling)

        held = (
            b for b in buffers.values() if b.name in layouts or (b.box and b.storage in layouts)
        )
        return cls(layouts, starts, size, tuple(map(part, held)))

    @classmethod
    def row_major(cls, tensors: Iterable[Tensor], gap: int = 0) -> StateLayout:
        """Each tensor whole and in its declared order, with at least `gap` elements after it."""
        starts, size, parts = dict[str, int](), 0, []
        for tensor in tensors:
            box = Box(tensor.name, tensor.shape, (0,) * len(tensor.shape))
            parts.append(Part(box, tensor.shape, size, Layout.row_major(tensor.shape)))
            starts[tensor.name], size = size, size + whole_lines(tensor.numel + gap)
        return cls({part.box.tensor: part.layout for part in parts}, starts, size, tuple(parts))

    def followed_by(self, other: StateLayout) -> StateLayout:
        starts = {name: self.size + start for name, start in other.starts.items()}
        parts = (*self.parts, *(replace(p, start=self.size + p.start) for p in other.parts))
        size = self.size + other.size
        return StateLayout(self.layouts | other.layouts, self.starts | starts, size, parts)

    @property
    def tensors(self) -> dict[str, int]:
        """The number of elements of each."""
        counts = {part.filling.count for part in self.parts if part.filling}
        parts = (part for part in self.parts if part.box.tensor not in counts)
        return {part.box.tensor: math.prod(part.box.whole) for part in parts}

    @lazy
    def fills(self) -> bool:
        """Whether some tensor is written a row at a time."""
        return any(part.filling for part in self.parts)

    @property
    def moves(self) -> bool:
        """Whether some tensor is not simply one buffer."""
        return self.fills or any(p.ring or p.shape != p.box.whole for p in self.parts)

    def parts_of(self, tensor: str) -> list[Part]:
        return self._by_tensor.get(tensor, [])

    @lazy
    def _by_tensor(self) -> dict[str, list[Part]]:
        found: dict[str, list[Part]] = {}
        for part in self.parts:
            found.setdefault(part.box.tensor, []).append(part)
        return found


def window(layout: Layout, ring: Ring, shape: tuple[int, ...], view: int) -> tuple[Layout, int]:
    """The layout of a history's view while its origin is 0, and where its first element lies."""
    assert ring.axis is not None
    strides, stride = list(layout.strides), layout.strides[ring.axis]
    first = layout.lead + view
    if ring.newest_first:
        strides[ring.axis], first = -stride, first + shape[ring.axis] - 1
    # Beside a view's rows lie others, and no padding.
    minor = None if layout.minor == len(shape) + ring.axis else layout.minor
    return replace(layout, shape=shape, strides=tuple(strides), minor=minor), first * stride
