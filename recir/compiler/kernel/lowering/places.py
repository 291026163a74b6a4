"""Finds the memory behind an access: its buffer's layout and start, and its coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from recir.compiler.analysis.reshapes import reshape_in
from recir.compiler.buffers import Role
from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import Address
from recir.compiler.kernel.integers import (
    Int,
    combination,
    every,
    greatest,
    inside,
    least,
    less,
    select,
)
from recir.compiler.kernel.lowering.coordinates import Coordinate, Evaluator, Point, Values
from recir.compiler.kernel.values import Array
from recir.compiler.layout import Layout
from recir.compiler.memory.states import window
from recir.compiler.plan import Plan
from recir.compiler.program import Axis
from recir.ir import Read
from recir.lazy import lazy

ROW_LIST = "#row_list"  # among the starts: the numbers of the rows of a block's tokens


@dataclass(frozen=True)
class Access:
    layout: Layout
    start: Address
    at: list[Coordinate]
    checked: list[int]  # the dimensions whose coordinates may be out of range
    evaluator: Evaluator
    span: Int
    lanes: int  # 0 if every lane has the same element
    valid: int
    twin: Int | None = None  # from a history's new row to its second place, which may be the same

    @lazy
    def varying(self) -> list[int]:
        return [d for d, coordinate in enumerate(self.at) if coordinate.varies]

    @property
    def is_outside(self) -> bool:
        return any(self.at[d].is_outside(self.layout.shape[d]) for d in self.checked)

    @lazy
    def test(self) -> Int:
        """Whether the coordinates that the lanes share are in range."""
        shared = (d for d in self.checked if d not in self.varying)
        tests = (inside(self.at[d].at, self.layout.shape[d]) for d in shared)
        return every([*tests, *self.evaluator.tests])

    @lazy
    def offsets(self) -> list[int] | None:
        """The distance of each valid lane's element from `address`, if those are constants."""
        layout, rows = self.layout, []
        for dimension in self.varying:
            at, offsets, each = self.at[dimension]
            if each is not None or dimension in layout.paired or (layout.spanned and not dimension):
                return None
            if dimension == layout.blocked:
                within = at % layout.block
                if within.least + min(offsets) < 0 or within.most + max(offsets) >= layout.block:
                    return None
            rows.append([offset * layout.strides[dimension] for offset in offsets])
        return list(map(sum, zip(*rows, strict=True)))

    @property
    def spans_blocks(self) -> bool:
        """Whether the lanes are neighbours that start a block, and reach into each later one."""
        block, minor = self.layout.block, self.layout.blocked
        if minor is None or self.varying != [minor]:
            return False
        at, offsets, each = self.at[minor]
        is_line = each is None and list(offsets) == list(range(self.valid))
        return is_line and at.is_multiple_of(block) and self.lanes - self.valid < block < self.valid

    @lazy
    def address(self) -> Address:
        return self.address_at([coordinate.at for coordinate in self.at])

    @property
    def nearest(self) -> Address:
        """The address with each coordinate that the lanes share clamped to its range."""
        at = [coordinate.at for coordinate in self.at]
        for dimension in set(self.checked) - set(self.varying):
            at[dimension] = least(greatest(at[dimension], 0), self.layout.shape[dimension] - 1)
        return self.address_at(at)

    @property
    def is_padded(self) -> bool:
        """Whether the lanes after the valid ones have memory that nothing else uses."""
        layout, minor = self.layout, self.layout.minor
        if self.valid == self.lanes or minor is None or self.varying != [minor]:
            return self.valid == self.lanes
        at = self.at[minor].at
        fits = layout.blocked != minor or (at % layout.block).most + self.lanes <= layout.block
        return fits and at.most + self.lanes <= layout.extent

    def address_at(self, coordinates: list[Int]) -> Address:
        layout, parts = self.layout, []
        for dimension, (at, stride) in enumerate(zip(coordinates, layout.strides, strict=True)):
            if dimension == 0 and layout.spanned:
                parts.append((at * self.span, stride))
            elif dimension == layout.blocked:
                parts += (at // layout.block, layout.block_stride), (at % layout.block, stride)
            else:
                parts.append((at % 2 if dimension in layout.paired else at, stride))
        return self.start.after(combination(parts))


class Accesses:
    def __init__(
        self,
        builder: KernelBuilder,
        plan: Plan,
        starts: Mapping[str, Address],
        origins: Mapping[str, Array],
        span: Int,
    ) -> None:
        """`starts` has the first element of each storage, and `origins` those of the rings."""
        self._builder, self._plan, self._span = builder, plan, span
        self._starts, self._origins = starts, origins
        self._row_unit = plan.spec.streams if plan.spec.stream_lanes else 1  # between its elements
        # Loaded ahead of all loops, which could not tell that their stores leave an origin alone.
        self._moved = {} if plan.streams else {n: self.moved(n, Int()) for n in origins}

    def of(self, access: Read, point: Point, values: Values) -> Access:
        buffer = self._plan.program.buffers[access.tensor]
        layout, start = self._plan.layouts[buffer.storage], self._starts[buffer.storage]
        vectors = [point[index] for index in access.free if point[index].lanes]
        lanes, valid = (vectors[0].lanes, vectors[0].valid) if vectors else (0, 1)
        evaluator, shape = Evaluator(self._builder, point, values, lanes), buffer.shape
        reshape = None if buffer.home or buffer.ring else reshape_in(access, shape)
        if reshape and (flat := layout.flattened(reshape.first)):
            access = Read(access.tensor, (*access.subscripts[: reshape.first], reshape.position))
            layout, shape = flat, (*shape[: reshape.first], flat.shape[-1])
        at = [evaluator.coordinate(subscript) for subscript in access.subscripts]
        own = [d for d, s in enumerate(access.subscripts) if not isinstance(s.along, Axis)]
        checked = [d for d in own if not at[d].is_within(shape[d])]
        for dimension in checked:
            at[dimension] = evaluator.clamped(at[dimension], shape[dimension])
        for dimension in layout.copied:
            index = access.subscripts[dimension].along
            assert index is not None
            at[dimension] = Coordinate(Int(point[index].copy))
        if self._plan.spec.indexed and buffer.role in (Role.INPUT, Role.OUTPUT):
            assert not at[0].varies
            row = self._builder.load(self._starts[ROW_LIST].after(at[0].at))
            at[0] = Coordinate(self._builder.integer(row, 0, 2**62 // layout.size))
        place = Access(layout, start, at, checked, evaluator, self._span, lanes, valid)
        if buffer.view is not None:
            return self._in_ring(place, access, point)
        if buffer.role is Role.OUTPUT and buffer.home:
            first = start.after(buffer.start * self._row_unit)
            return replace(place, layout=self._part(access), start=first)
        return place

    def origin(self, state: str, stream: Int) -> Address:
        return Address(self._origins[state], stream * self._plan.state_size)

    def moved(self, state: str, stream: Int) -> Int:
        ring = self._plan.program.buffers[state].ring
        assert ring is not None
        return self._builder.load_integer(self.origin(state, stream), 0, ring.capacity - 1)

    def _part(self, access: Read) -> Layout:
        """A part of the row lies in row-major order, and has the row's strides along the axes."""
        buffer = self._plan.program.buffers[access.tensor]
        row = self._plan.layouts[buffer.storage]
        axes = sum(isinstance(subscript.along, Axis) for subscript in access.subscripts)
        inner = Layout.row_major(buffer.shape[axes:])
        strides = (*row.strides[:axes], *(stride * self._row_unit for stride in inner.strides))
        return Layout(buffer.shape, strides, row.size, spanned=row.spanned)

    def _in_ring(self, place: Access, access: Read, point: Point) -> Access:
        program, layout = self._plan.program, place.layout
        view = program.buffers[access.tensor]
        ring = program.buffers[view.storage].ring
        assert ring is not None and view.view is not None
        stream, token = (point[a].at if a else Int() for a in (program.streams, program.tokens))
        origin = self.moved(view.storage, stream) if program.streams else self._moved[view.storage]
        if ring.axis is None:
            slot = (origin + token + view.view) % ring.capacity
            return replace(place, start=place.start.after(slot * layout.slot_stride))
        stride = layout.strides[ring.axis]
        layout, first = window(layout, ring, view.shape, view.view)
        moves = [
            ring.places * stride * (s.along == program.tokens is not None)
            for s in access.subscripts
        ]
        layout = replace(layout, strides=tuple(map(sum, zip(layout.strides, moves, strict=True))))
        along = place.at[ring.axis]
        widest = place.valid if program.tokens and point[program.tokens].lanes else 1
        if ring.newest_first:
            newest = view.shape[ring.axis] - 1 - along.at - min(along.offsets, default=0)
        else:
            newest = along.at + max(along.offsets, default=0)
        newest += origin + (token + widest - 1) * ring.places + view.view
        # What lies beyond the capacity is needed that much earlier once the origin wraps.
        back = select(less(newest, ring.capacity), 0, -ring.capacity * stride)
        start = place.start.after(origin * stride + first)
        if ring.doubled:
            return replace(place, layout=layout, start=start, twin=back)
        return replace(place, layout=layout, start=start.after(back))
