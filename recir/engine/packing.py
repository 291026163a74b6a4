"""Moves elements between row-major order and a layout. It copies bits and computes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recir.passes.layout import Layout
from recir.passes.memory.states import Part, StateLayout, window


def pack(block: np.ndarray, start: int, layout: Layout, value: np.ndarray) -> None:
    """Writes `value`, one for all rows of `block` or one each, at element `start` of each row."""
    for laid_out, logical in _views(block, start, layout, value):
        laid_out[...] = logical


def unpack(block: np.ndarray, start: int, layout: Layout) -> np.ndarray:
    value = np.empty((len(block), *layout.shape), block.dtype)
    for laid_out, logical in _views(block, start, layout, value):
        logical[...] = laid_out
    return value


def leading_rows(layout: Layout, start: int, stop: int) -> tuple[int, Layout]:
    """Where a range of the first dimension lies. If that is blocked, `start` begins a block."""
    first = (
        start // layout.block * layout.block_stride
        if layout.blocked == 0
        else start * layout.strides[0]
    )
    return first, replace(layout, shape=(stop - start, *layout.shape[1:]))


def read_state(states: StateLayout, block: np.ndarray, tensor: str) -> np.ndarray:
    """Row-major, with a leading axis of streams. Some other dimensions may have been merged."""
    parts = states.parts_of(tensor)
    if len(parts) == 1 and parts[0].ring is None:
        return unpack(block, parts[0].start, parts[0].layout)
    value = np.empty((len(block), *parts[0].box.whole), block.dtype)
    for part in parts:
        for streams, origin in _by_origin(part, block):
            value[streams, *_box(part)] = _read_part(part, block[streams], origin)
    return value


def write_state(states: StateLayout, block: np.ndarray, tensor: str, value: np.ndarray) -> None:
    """`value` has one tensor for all streams, or one each."""
    for part in states.parts_of(tensor):
        piece = value.reshape(len(value), *part.box.whole)[:, *_box(part)]
        if part.ring and part.ring.axis is not None:
            _origins(part, block)[...] = 0  # there, no row wraps or needs its second place
        for streams, origin in _by_origin(part, block):
            own = piece if len(piece) == 1 else piece[streams]
            pack(block[streams], *_placed(part, origin), own)


def _box(part: Part) -> tuple[slice, ...]:
    return tuple(slice(a, a + n) for a, n in zip(part.box.corner, part.shape, strict=True))


def _origins(part: Part, block: np.ndarray) -> np.ndarray:
    assert part.layout.origin is not None
    return block[:, part.start + part.layout.origin].view(np.int32)


def _by_origin(part: Part, block: np.ndarray) -> Iterator[tuple[slice, int]]:
    """Neighbouring streams whose part lies at one place."""
    if part.ring is None or not len(block):
        yield slice(None), 0
        return
    origins = _origins(part, block)
    firsts = [0, *(np.flatnonzero(np.diff(origins)) + 1).tolist()]
    for first, stop in zip(firsts, [*firsts[1:], len(block)], strict=True):
        yield slice(first, stop), int(origins[first]) % part.ring.capacity


def _placed(part: Part, origin: int) -> tuple[int, Layout]:
    ring, layout, view = part.ring, part.layout, part.view + origin
    if ring is None:
        return part.start, replace(layout, shape=part.shape)
    if ring.axis is None:
        return part.start + view % ring.capacity * layout.slot_stride, layout
    seen, offset = window(layout, ring, part.shape, view)
    return part.start + offset, seen


def _read_part(part: Part, block: np.ndarray, origin: int) -> np.ndarray:
    ring = part.ring
    if ring is None or ring.axis is None or origin + ring.length <= ring.capacity:
        return unpack(block, *_placed(part, origin))
    stretches, shape = [], list(part.shape)
    for first, stop in (origin, ring.capacity), (0, origin + ring.length - ring.capacity):
        shape[ring.axis] = stop - first
        stretches.append(unpack(block, *_placed(replace(part, shape=tuple(shape)), first)))
    return np.concatenate(stretches[:: -1 if ring.newest_first else 1], ring.axis)


def _views(
    block: np.ndarray, start: int, layout: Layout, value: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Matching views of both sides: the whole, or else the full blocks and then the rest."""

    def view(offset: int, shape: list[int], strides: list[int]) -> np.ndarray:
        steps = [block.strides[0], *(stride * block.itemsize for stride in strides)]
        return np.lib.stride_tricks.as_strided(
            block[:, start + offset :], [len(block), *shape], steps
        )

    shape, strides, cut = list(layout.shape), list(layout.strides), layout.blocked
    value = value.reshape(len(value), *shape)  # some dimensions may have been merged
    if cut is None:
        yield view(0, shape, strides), value
        return
    full, rest = divmod(shape[cut], layout.block)
    head, tail = np.split(value, [full * layout.block], axis=cut + 1)
    pieces = [*shape[:cut], full, layout.block, *shape[cut + 1 :]]
    stepping = [*strides[:cut], layout.block_stride, *strides[cut:]]
    yield view(0, pieces, stepping), head.reshape(len(value), *pieces)
    if rest:
        yield view(full * layout.block_stride, list(tail.shape[1:]), strides), tail
