"""Where a buffer's elements lie in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Layout:
    """An element lies at the sum of its coordinates times `strides`.

    The `minor` dimension has stride 1 and room for `extent` elements. The `blocked` one is cut into
    pieces of `block` elements that lie `block_stride` apart. A stride of 0 means that a loop is
    done with one value of that dimension before it starts the next, so that they share memory.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    minor: int | None = None
    extent: int = 0
    blocked: int | None = None
    block: int = 0
    block_stride: int = 0
    spanned: bool = False  # the first stride is to be multiplied by the caller's number of tokens
    copied: tuple[int, ...] = ()  # dimensions with a place for each copy of a jammed body, no more
    paired: tuple[int, ...] = ()  # dimensions with places for the last two steps of a scan
    # Of a ring. A history's `shape` has all of its rows, and the first `lead` only take spills.
    origin: int | None = None  # where the int32 lies that says how far the ring has moved
    lead: int = 0
    slot_stride: int = 0  # between the tensors that take turns

    @classmethod
    def row_major(cls, shape: tuple[int, ...]) -> Layout:
        strides = tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
        minor = max((d for d, size in enumerate(shape) if size > 1), default=None)
        return cls(shape, strides, math.prod(shape), minor, 0 if minor is None else shape[minor])

    def holds_all(self, dimension: int) -> bool:
        """Whether no two coordinates of that dimension share a place."""
        wraps = dimension in (*self.copied, *self.paired)
        apart = self.block_stride if dimension == self.blocked else self.strides[dimension]
        return apart != 0 and not wraps

    @property
    def is_reused(self) -> bool:
        """Whether several elements have one place, in turn."""
        shared = (size > 1 and not s for size, s in zip(self.shape, self.strides, strict=True))
        is_one_block = self.blocked is not None and not self.block_stride
        return is_one_block or bool(self.copied or self.paired) or any(shared)

    def flattened(self, first: int) -> Layout | None:
        """Joins the dimensions from `first` on; None unless they are row-major and dense."""
        dense = Layout.row_major(self.shape[first:])
        pairs = zip(dense.shape, dense.strides, self.strides[first:], strict=True)
        is_cut = any(
            d is not None and d >= first for d in (self.blocked, *self.copied, *self.paired)
        )
        if is_cut or any(size > 1 and wanted != own for size, wanted, own in pairs):
            return None
        shape, strides = (*self.shape[:first], dense.size), (*self.strides[:first], 1)
        return replace(self, shape=shape, strides=strides, minor=first, extent=dense.size)

    def behind(self, size: int, stride: int) -> Layout:
        """This layout behind a new leading dimension."""
        return replace(
            self._renumbered(1),
            shape=(size, *self.shape),
            strides=(stride, *self.strides),
            size=self.size + (size - 1) * stride,
        )

    def inner(self) -> Layout:
        """This layout without its leading dimension, whose stride is 0."""
        return replace(self._renumbered(-1), shape=self.shape[1:], strides=self.strides[1:])

    def interleaved(self, lanes: int) -> Layout:
        """`lanes` copies of this layout as a leading dimension, each element beside its peers."""
        return replace(
            self._renumbered(1),
            shape=(lanes, *self.shape),
            strides=(1, *(stride * lanes for stride in self.strides)),
            size=self.size * lanes,
            minor=0,
            extent=lanes,
            block_stride=self.block_stride * lanes,
        )

    def _renumbered(self, by: int) -> Layout:
        minor, blocked = (None if d is None else d + by for d in (self.minor, self.blocked))
        return replace(self, minor=minor, blocked=blocked)
