"""Moves elements between row-major order and a layout. It copies bits and computes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recir.compiler.buffers import Ring
from recir.compiler.layout import Layout
from recir.compiler.memory.states import Part, StateLayout, window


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
    if parts[0].filling:
        (part,) = parts
        value = np.zeros((len(block), *part.shape), block.dtype)
        rows, layout = _first_rows(part, _used(states, part, block).max(initial=0))
        value[rows] = unpack(block, part.start, layout)
        return value
    if len(parts) == 1 and parts[0].ring is None:
        return unpack(block, parts[0].start, parts[0].layout)
    value = np.empty((len(block), *parts[0].box.whole), block.dtype)
    for part in parts:
        for streams, origin in _by_origin(part, block):
            for rows, start, layout in _stretches(part, origin):
                value[streams, *_box(part)][rows] = unpack(block[streams], start, layout)
    return value


def write_state(
    states: StateLayout,
    block: np.ndarray,
    tensor: str,
    value: np.ndarray,
    origin_of: Callable[[Ring], int] | None = None,
) -> None:
    """Sets a state tensor from one value for all streams, or from one for each.

    With `origin_of`, which places the rings, the block may hold anything beforehand.
    """
    for part in states.parts_of(tensor):
        piece = value.reshape(len(value), *part.box.whole)[:, *_box(part)]
        if part.filling:
            _write_filled(states, part, block, piece, is_dirty=origin_of is not None)
            continue
        if part.ring and (origin_of or part.ring.axis is not None):
            _origins(part, block)[...] = origin_of(part.ring) if origin_of else 0
        for streams, origin in _by_origin(part, block):
            own = piece if len(piece) == 1 else piece[streams]
            stretches = _stretches(part, origin)
            for rows, start, layout in stretches:
                pack(block[streams], start, layout, own[rows])
            if part.ring and part.ring.doubled and len(stretches) > 1:
                pack(block[streams], *_placed(part, origin), own)


def copy_used(states: StateLayout, target: np.ndarray, source: np.ndarray, streams: Any) -> None:
    """Copies `source[streams]`, but for the rows that neither side has ever written."""
    filled = [part for part in states.parts if part.filling]
    for part in filled:
        counts = (_used(states, part, block).max(initial=0) for block in (target, source))
        _, layout = _first_rows(part, max(counts))
        for to, origin in zip(
            *(_laid_out(b, part.start, layout) for b in (target, source)), strict=True
        ):
            to[...] = origin[streams]
    start = 0
    for part in sorted(filled, key=lambda part: part.start):
        target[:, start : part.start] = source[streams, start : part.start]
        start = part.start + part.layout.size
    target[:, start:] = source[streams, start:]


def _used(states: StateLayout, part: Part, block: np.ndarray) -> np.ndarray:
    """A view of how many rows each stream has, up to the last that it has written."""
    assert part.filling is not None
    return block[:, states.starts[part.filling.count]]


def _first_rows(part: Part, count: float) -> tuple[Any, Layout]:
    """Where so many rows lie in the tensor, and their layout."""
    assert part.filling is not None
    shape, axis = list(part.shape), part.filling.axis
    shape[axis] = min(int(count), shape[axis])
    rows = (..., slice(shape[axis]), *[slice(None)] * (-1 - axis))
    return rows, replace(part.layout, shape=tuple(shape))


def _write_filled(
    states: StateLayout, part: Part, block: np.ndarray, value: np.ndarray, is_dirty: bool
) -> None:
    assert part.filling is not None
    used, axis = _used(states, part, block), value.ndim + part.filling.axis
    others = tuple(each for each in range(value.ndim) if each != axis)
    count = (
        np.flatnonzero(np.asarray(value, block.dtype).view(np.uint32).any(others)).max(initial=-1)
        + 1
    )
    stale = value.shape[axis] if is_dirty else used.max(initial=0)
    rows, layout = _first_rows(part, max(count, stale))
    pack(block, part.start, layout, value[rows])
    used[...] = count


def read_box(memory: np.ndarray, layout: Layout, box: Sequence[range]) -> np.ndarray:
    """Some elements, perhaps as a view. The lanes stay side by side, which spares a transpose."""
    spans, strides, cut, block = list(box), list(layout.strides), layout.blocked, layout.block
    if cut is not None:
        del spans[cut], strides[cut]
        spans += range(box[cut].start // block, -(-box[cut].stop // block)), range(block)
        strides += layout.block_stride, 1
    start = sum(span.start * stride for span, stride in zip(spans, strides, strict=True))
    steps = [stride * memory.itemsize for stride in strides]
    view = np.lib.stride_tricks.as_strided(memory[start:], [*map(len, spans)], steps)
    if cut is None:
        return view
    # NumPy copies a block several times as fast if it is one element.
    blocks = np.ascontiguousarray(view.view(f"V{block * memory.itemsize}")[..., 0])
    lanes = blocks.view(memory.dtype)[..., box[cut].start % block :][..., : len(box[cut])]
    return np.moveaxis(lanes, -1, cut)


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


def _stretches(part: Part, origin: int) -> list[tuple[Any, int, Layout]]:
    """Each run of a part's rows that lies in one piece: its place in the part, and in memory."""
    ring = part.ring
    if ring is None or ring.axis is None or origin + ring.length <= ring.capacity:
        return [(..., *_placed(part, origin))]
    found, shape, done = [], list(part.shape), 0
    for first, stop in (origin, ring.capacity), (0, origin + ring.length - ring.capacity):
        count = shape[ring.axis] = stop - first
        start = ring.length - done - count if ring.newest_first else done
        rows = (..., slice(start, start + count), *[slice(None)] * (-1 - ring.axis))
        found.append((rows, *_placed(replace(part, shape=tuple(shape)), first)))
        done += count
    return found


def _views(
    block: np.ndarray, start: int, layout: Layout, value: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Matching views of both sides: the whole, or else the full blocks and then the rest."""
    value, cut = value.reshape(len(value), *layout.shape), layout.blocked  # some may be merged
    sides = [value]
    if cut is not None:
        sides = np.split(value, [layout.shape[cut] // layout.block * layout.block], axis=cut + 1)
    for laid_out, side in zip(_laid_out(block, start, layout), sides, strict=False):
        yield laid_out, side.reshape(len(value), *laid_out.shape[1:])


def _laid_out(block: np.ndarray, start: int, layout: Layout) -> Iterator[np.ndarray]:
    def view(offset: int, shape: list[int], strides: list[int]) -> np.ndarray:
        steps = [block.strides[0], *(stride * block.itemsize for stride in strides)]
        return np.lib.stride_tricks.as_strided(
            block[:, start + offset :], [len(block), *shape], steps
        )

    shape, strides, cut = list(layout.shape), list(layout.strides), layout.blocked
    if cut is None:
        yield view(0, shape, strides)
        return
    full, shape[cut] = divmod(shape[cut], layout.block)
    blocks = [*shape[:cut], full, layout.block, *shape[cut + 1 :]]
    yield view(0, blocks, [*strides[:cut], layout.block_stride, *strides[cut:]])
    if shape[cut]:
        yield view(full * layout.block_stride, shape, strides)
