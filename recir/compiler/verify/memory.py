"""Checks that no two values of a plan have one place while both are in use."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from recir.compiler.buffers import Role
from recir.compiler.layout import Layout
from recir.compiler.plan import Loop, Path, Plan, walk
from recir.compiler.program import Tokens
from recir.ir import Read, Subscript


def layouts(plan: Plan) -> Iterator[str]:
    """Each stride has to pass over all that the smaller ones reach, and the last over the end."""
    for name, layout in plan.layouts.items():
        reach = 1
        for stride, count in sorted(_strides(layout)):
            if stride < reach:
                yield f"two elements of {name} have one place"
            reach += stride * (count - 1)
        ring_end = None if plan.streams else layout.slot_stride or layout.origin
        if reach > (ring_end or layout.size):
            yield f"{name} reaches past the end of its memory"


def _strides(layout: Layout) -> Iterator[tuple[int, int]]:
    """Each stride with its number of places. Those of a jammed body count as two."""
    for dimension, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        if dimension == layout.blocked:
            if layout.block_stride and size > layout.block:
                yield layout.block_stride, -(-size // layout.block)
            size = min(size, layout.block)
        if stride and size > 1 and not (layout.spanned and dimension == 0):
            yield stride, 2 if dimension in (*layout.copied, *layout.paired) else size


def contraction(plan: Plan) -> Iterator[str]:
    """Coordinates of a temporary may share a place only if one trip of a loop is done with each."""
    uses: dict[str, list[tuple[Read, Path]]] = {}
    for statement, path in walk(plan.nests):
        for access in statement.accesses:
            uses.setdefault(plan.program.buffers[access.tensor].storage, []).append((access, path))
    for name, found in uses.items():
        buffer, layout = plan.program.buffers[name], plan.layouts[name]
        for dimension, size in enumerate(layout.shape):
            is_one_block = dimension == layout.blocked and size <= layout.block
            if size == 1 or is_one_block or layout.holds_all(dimension):
                continue
            loops = [_loop_over(access.subscripts[dimension], path) for access, path in found]
            if buffer.role is not Role.TEMP:
                is_safe = all(isinstance(a.subscripts[dimension].along, Tokens) for a, _ in found)
            elif dimension in layout.paired:
                is_safe = _keeps_two_steps(found, dimension, size)
            else:
                is_safe = loops[0] is not None and all(loop is loops[0] for loop in loops)
                is_safe = is_safe and _has_room(loops[0], layout, dimension)
            if not is_safe:
                yield f"dimension {dimension} of {name} is contracted, but more of it is in use"


def _loop_over(subscript: Subscript, path: Path) -> Loop | None:
    return next((loop for loop in path if Subscript(loop.along) == subscript), None)


def _has_room(loop: Loop | None, layout: Layout, dimension: int) -> bool:
    """Whether a contracted dimension holds all that one trip takes."""
    assert loop is not None
    if loop.is_vector:
        return dimension == layout.blocked and layout.block >= loop.width
    return loop.jam == 1 or dimension in layout.copied


def _keeps_two_steps(uses: list[tuple[Read, Path]], dimension: int, size: int) -> bool:
    loop = next(filter(None, (_loop_over(a.subscripts[dimension], p) for a, p in uses)), None)
    if loop is None:
        return False
    steps = Subscript(loop.along), Subscript(loop.along, 1 if loop.reverse else -1)
    last = (Subscript(None, 0 if loop.reverse else size - 1),)
    return all(a.subscripts[dimension] in (steps if loop in path else last) for a, path in uses)


def rings(plan: Plan) -> Iterator[str]:
    """A ring has to hold its rows and those that a block of tokens brings."""
    buffers, tokens = plan.program.buffers, plan.tokens.size if plan.tokens else 1
    for view in (buffer for buffer in buffers.values() if buffer.storage in plan.layouts):
        ring, layout = buffers[view.storage].ring, plan.layouts[view.storage]
        if ring is None or view.view is None:
            continue
        if ring.axis is None:
            needed, rows = ring.length, 1
            has_room = ring.capacity * layout.slot_stride <= (layout.origin or 0)
        else:
            needed, rows = ring.length + tokens * ring.places, view.shape[ring.axis]
            has_room = layout.lead + (1 + ring.doubled) * ring.capacity <= layout.shape[ring.axis]
        if ring.capacity < needed or ring.capacity % ring.places or not has_room:
            yield f"the ring of {view.storage} is too short"
        if view.view < 0 or view.view + rows > ring.length + ring.places:
            yield f"{view.name} lies outside the rows of {view.storage}"


def spills(plan: Plan) -> Iterator[str]:
    """A vector that is stored twice in a history may start before its first row, in the lead."""
    for statement, path in walk(plan.nests):
        home = plan.program.buffers[plan.program.buffers[statement.name].storage]
        ring, layout = home.ring, plan.layouts[home.name]
        if ring and ring.axis is not None and layout.minor == len(layout.shape) + ring.axis:
            rows = (statement.target.subscripts[ring.axis].along, plan.tokens)
            lanes = (min(o.width, o.size) for o in path if o.is_vector and o.along in rows)
            if max(lanes, default=1) - 1 > layout.lead:
                yield f"a vector of {statement.name} may start before the ring of {home.name}"


def overlaps(plan: Plan) -> Iterator[str]:
    """A temporary lives from the first nest that touches it to the last."""
    buffers, nests = plan.program.buffers, dict[str, list[int]]()
    for at, nest in enumerate(plan.nests):
        for access in (access for statement, _ in walk([nest]) for access in statement.accesses):
            nests.setdefault(buffers[access.tensor].storage, []).append(at)
    live: dict[tuple[int, bool], list[tuple[int, int, str]]] = {}
    for name, start in plan.scratch.items():
        uses = nests[name] if buffers[name].role is Role.TEMP else [0, len(plan.nests) - 1]
        for at in range(uses[0], uses[-1] + 1):
            span = (start, start + plan.layouts[name].size, name)
            live.setdefault((at, name in plan.private), []).append(span)
    for (_, is_private), spans in live.items():
        spans.sort()
        for (_, end, name), (start, _, other) in itertools.pairwise(spans):
            if start < end:
                yield f"{name} and {other} overlap in the scratch while both are in use"
        if spans[-1][1] > (plan.private_size if is_private else plan.scratch_size):
            yield f"{spans[-1][2]} lies beyond the scratch"
