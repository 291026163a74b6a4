"""Chooses the layout of each buffer that is ours, from the loops that use it.

Dimensions lie in the order of their loops, so that memory is walked from start to end, and the
lane dimension is cut into the blocks of its loop. A temporary keeps no dimension whose loop holds
both its writer and all of its readers.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from recir.compiler.analysis.reshapes import reshaped_lanes
from recir.compiler.buffers import Buffer, Role
from recir.compiler.choices import Choices
from recir.compiler.layout import Layout
from recir.compiler.machine import LINE, MOST_LANES, Machine, whole_lines
from recir.compiler.plan import Loop, Path, Plan, walk
from recir.compiler.program import (
    PARTIALS,
    Kind,
    Program,
    Statement,
    Tokens,
    dimension_of,
    indices_in,
)
from recir.ir import Lookup, Read, Subscript


@dataclass(frozen=True)
class _Use:
    access: Read
    statement: Statement
    path: Path

    def depth(self, dimension: int) -> int:
        """The depth of the innermost loop that moves along a dimension."""
        indices = set(indices_in(self.access.subscripts[dimension]))
        depths = (d for d, loop in enumerate(self.path) if indices & {loop.along, *loop.merged})
        is_cut = len(self.access.free) < len(self.access.subscripts) and not indices
        return max(depths, default=-1 if is_cut else len(self.path))


@dataclass
class _Contraction:
    """The dimensions that need less memory than their size."""

    minor: int | None
    places: dict[int, int] = field(default_factory=dict)  # 1 if it needs none
    paired: tuple[int, ...] = ()
    lane_loop: Loop | None = None  # that of the minor dimension, if that is one of them


def assign_layouts(plan: Plan) -> Plan:
    """Gives a layout to each storage that the nests touch, unless it has a fixed one."""
    uses: dict[str, list[_Use]] = {}
    for statement, path in walk(plan.nests):
        for access in statement.accesses:
            storage = plan.program.buffers[access.tensor].storage
            uses.setdefault(storage, []).append(_Use(access, statement, path))
    layouts = {
        name: plan.fixed.get(name) or _layout(plan.program, name, found, plan.choices)
        for name, found in uses.items()
    }
    return replace(plan, layouts=layouts)


def _contraction(buffer: Buffer, uses: list[_Use]) -> _Contraction:
    found = _Contraction(buffer.minor)
    if buffer.role is not Role.TEMP:
        along = enumerate(subscript.along for subscript in uses[0].access.subscripts)
        found.places = {d: 1 for d, index in along if isinstance(index, Tokens)}
        return found
    write = next(use for use in uses if use.access is use.statement.target)
    transposed = any(use.statement.kind is Kind.TRANSPOSE for use in uses)
    for depth, loop in enumerate(write.path):
        dimension = dimension_of(write.access, loop.along)
        if dimension is None:
            break
        inside = [use.path[depth : depth + 1] == (loop,) for use in uses]
        at = [use.access.subscripts[dimension] for use in uses]
        if not all(inside) or any(subscript != Subscript(loop.along) for subscript in at):
            if dimension != found.minor and _needs_two_steps(loop, inside, at):
                found.places[dimension], found.paired = 2, (dimension,)
            break
        if loop.is_vector and transposed and dimension != found.minor:
            continue
        found.places[dimension] = loop.jam
        if loop.is_vector:
            found.minor, found.lane_loop = dimension, loop
    if found.minor in found.places and not found.lane_loop:
        found.minor = None
    return found


def _needs_two_steps(loop: Loop, inside: list[bool], at: list[Subscript]) -> bool:
    """Whether only this step and the one before are read, and after the loop only the last."""
    steps = (Subscript(loop.along), Subscript(loop.along, 1 if loop.reverse else -1))
    last = Subscript(None, 0 if loop.reverse else loop.along.size - 1)
    pairs = zip(inside, at, strict=True)
    is_scan = any(s.kind is Kind.CARRY and s.scans[-1].over == loop.along for s in loop.statements)
    return is_scan and all(s in steps if within else s == last for within, s in pairs)


def _layout(program: Program, name: str, uses: list[_Use], choices: Choices) -> Layout:
    buffer = program.buffers[name]
    ring, shape = buffer.ring, list(buffer.shape)
    contraction = _contraction(buffer, uses)
    minor, places, lane_loop = contraction.minor, contraction.places, contraction.lane_loop
    heaviest = max(uses, key=lambda use: use.statement.points)
    order = sorted(range(len(shape)), key=heaviest.depth)
    axis, lead = None, 0
    if ring and ring.axis is not None:
        # A token writes one row, so rows lie apart unless vectors run across them.
        axis = len(shape) + ring.axis
        lead = whole_lines(min(MOST_LANES, ring.places * ring.ahead)) if axis == minor else 0
        shape[axis] = lead + (1 + ring.doubled) * ring.capacity
        order.sort(key=lambda dimension: dimension != axis)
    size = extent = 1
    pieces = 0
    reshapes = (reshaped_lanes(program, use.statement, use.access, minor) for use in uses)
    if firsts := [reshape.first for reshape, _ in filter(None, reshapes)]:
        assert minor is not None
        order = [*(d for d in order if d < min(firsts)), *range(min(firsts), len(shape))]
        size = extent = shape[minor]
    elif minor is not None:
        blocks = choices.blocks(shape[minor])
        size = extent = blocks.extent
        if uses[0].statement.kind is Kind.FOLD and buffer.role is Role.TEMP:
            size = extent = PARTIALS
        elif lane_loop:
            size = lane_loop.width
        elif minor != axis and blocks.number > 1 and _keeps_to_blocks(uses, minor, shape[minor]):
            inner = order[order.index(minor) + 1 :]
            if any(places.get(d, shape[d]) > 1 for d in inner):
                size = _panel_width(buffer, uses, blocks.width, choices.machine)
                pieces = -(-blocks.extent // size)
    blocked, block = (minor, size) if pieces or lane_loop else (None, 0)

    strides, block_stride = [0] * len(shape), 0
    for dimension in reversed(order):
        if dimension == minor:
            strides[dimension] = 1
            if pieces:
                block_stride, size = size, size * pieces
        elif places.get(dimension) != 1:
            strides[dimension], size = size, size * places.get(dimension, shape[dimension])
    copied = tuple(d for d, n in places.items() if n > 1 and d not in contraction.paired)
    layout = Layout(tuple(shape), tuple(strides), size, minor, extent, blocked, block, block_stride)
    if ring is None:
        return replace(layout, copied=copied, paired=contraction.paired)
    slot_stride = whole_lines(size) if axis is None else 0
    origin = slot_stride * ring.capacity or whole_lines(size)
    return replace(layout, size=origin + LINE, origin=origin, lead=lead, slot_stride=slot_stride)


def _panel_width(buffer: Buffer, uses: list[_Use], width: int, machine: Machine) -> int:
    """Where a product's tiles take half vectors, each half has a panel of its own.

    A step then reads two stretches of memory at once, which the hardware fetches faster than one.
    """
    is_matrix = buffer.role is Role.WEIGHT and buffer.numel > machine.first_level
    is_product = all(use.statement.over in use.access.free for use in uses)
    is_halved = is_matrix and is_product and machine.halves_tiles(machine.registers(width))
    return width // 2 if is_halved else width


def _keeps_to_blocks(uses: list[_Use], minor: int, size: int) -> bool:
    for use in uses:
        along, offset, terms = subscript = use.access.subscripts[minor]
        by_vectors = {use.statement.lane, use.statement.across} & {*indices_in(subscript)}
        is_whole = along is not None and along.size == size and not offset
        # A row that is looked up costs one division, however long it is.
        is_row = not by_vectors and all(isinstance(leaf, Lookup) for leaf in subscript.leaves())
        if (terms and not is_row) or (by_vectors and (not is_whole or isinstance(along, Tokens))):
            return False
    return True
