"""Loads and stores of a plan's buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from recir.ir import Index, Read
from recir.kernel import routines
from recir.kernel.builder import Builder
from recir.kernel.code import Address, Operand
from recir.kernel.integers import Int, select
from recir.kernel.lowering.address import (
    Position,
    address,
    in_range,
    is_contiguous,
    is_outside,
    lane_range,
    lane_stride,
)
from recir.kernel.values import BOOL, F32, I32, Array, Constant, Type
from recir.passes.layout import Layout
from recir.passes.nests import Plan
from recir.passes.program import PARTIALS, Statement

Point = Mapping[Index, Position]


class Memory:
    def __init__(
        self, builder: Builder, plan: Plan, starts: Mapping[str, Address], span: Int
    ) -> None:
        """`starts` has the first element of each storage."""
        self._builder, self._plan, self._starts, self._span = builder, plan, starts, span

    def load(self, read: Read, point: Point) -> Operand:
        at, layout, hint = self._coordinates(read, point), self._layout(read), self._hint(read)
        if is_outside(layout.shape, at):
            return Constant.of(0.0)
        builder, lane = self._builder, _lane(at)
        if lane is None:
            return builder.load(self._place(read, at), 1, 0, in_range(layout.shape, at), hint=hint)
        if is_contiguous(layout, at):
            (start, stop), test = lane_range(layout, lane), in_range(layout.shape, at)
            loose = test.known == 1 and lane.is_within(layout.shape[layout.minor or 0])
            bounds = start, select(test, stop, 0)
            return builder.load(self._place(read, at), lane.lanes, *bounds, loose=loose, hint=hint)
        if (stride := lane_stride(layout, at)) is not None:
            place = self._place(read, at)
            return routines.load_strided(builder, place, stride, lane.lanes, lane.valid, hint)
        return self._gather(read, at, lane)

    def spread(self, read: Read, point: Point) -> Operand:
        """A scalar that is in range, as a vector of the point's lanes."""
        kind = Type(F32, max(position.lanes for position in point.values()))
        return self._builder.value(
            "spread", kind, self._place_at(read, point), hint=self._hint(read)
        )

    def store(self, target: Read, point: Point, value: Operand) -> None:
        at, layout = self._coordinates(target, point), self._layout(target)
        builder, lane = self._builder, _lane(at)
        if lane is None:
            builder.store(self._place(target, at), value)
        elif is_contiguous(layout, at):
            is_whole = lane_range(layout, lane)[1].least >= lane.lanes
            stop = lane.lanes if is_whole else lane.valid
            builder.store(self._place(target, at), value, lane.lanes, 0, stop)
        else:
            spill = Address(Array("spill", size=lane.lanes, temporary=True), Int())
            builder.store(spill, value, lane.lanes)
            with builder.loop(0, lane.valid, hint="lane") as number:
                one = [Position(p.at + number) if p.lanes else p for p in at]
                builder.store(self._place(target, one), builder.load(spill.after(number)))

    def transpose(self, statement: Statement, point: Point) -> None:
        sides = []
        for access in (statement.target, statement.reads[0]):
            at, layout = self._coordinates(access, point), self._layout(access)
            (row,) = (d for d, position in enumerate(at) if position.lanes and d != layout.minor)
            sides.append(((self._place(access, at), layout.strides[row]), at[row].valid))
        (to, columns), (origin, rows) = sides
        routines.transpose(self._builder, *to, *origin, rows, columns)

    def fold(self, statement: Statement, point: Point, term: Operand) -> None:
        assert statement.lane is not None
        builder, lane = self._builder, point[statement.lane]
        place, terms = self._place_at(statement.target, point), builder.broadcast(term, lane.lanes)
        routines.fold(builder, place, PARTIALS, terms, lane.valid, lane.at)

    def total(self, statement: Statement, point: Point) -> Operand:
        partials = statement.reads[0]
        at = self._coordinates(partials, point)
        strides = zip(at, self._layout(partials).strides, strict=True)
        rows = next(((stride, p.lanes, p.valid) for p, stride in strides if p.lanes), (0, 1, 1))
        return routines.total(self._builder, self._place(partials, at), PARTIALS, *rows)

    def prefetch(self, start: Read, length: int, point: Point) -> None:
        """Asks for the `length` elements that follow as many from `start`."""
        self._builder.emit("prefetch", self._place_at(start, point).after(length), detail=length)

    def _gather(self, read: Read, at: Sequence[Position], lane: Position) -> Operand:
        """For lanes that cross blocks, or of which some may be out of range."""
        builder, layout = self._builder, self._layout(read)

        def apply(op: str, x: Operand, number: int) -> Operand:
            return builder.apply(op, x, Constant.of(number, I32))

        offsets = []
        masks = [builder.convert(in_range(layout.shape, at), BOOL)]
        if lane.valid < lane.lanes:
            masks.append(apply("lt", builder.series(range(lane.lanes)), lane.valid))
        for dimension, position in enumerate(at):
            if not position.lanes:
                continue
            coordinates, size = builder.counting(position.at, lane.lanes), layout.shape[dimension]
            if not position.is_within(size):
                masks.append(builder.apply("not", apply("lt", coordinates, 0)))
                masks.append(apply("lt", coordinates, size))
            if dimension == layout.blocked:
                blocks = apply("div", coordinates, layout.block)
                offsets.append(apply("mul", blocks, layout.block_stride))
                coordinates = builder.apply("sub", coordinates, apply("mul", blocks, layout.block))
            offsets.append(apply("mul", coordinates, layout.strides[dimension]))
        return builder.gather(
            self._place(read, [Position(Int()) if p.lanes else p for p in at]),
            reduce(lambda a, b: builder.apply("add", a, b), offsets),
            reduce(lambda a, b: builder.apply("and", a, b), masks),
            self._hint(read),
        )

    def _coordinates(self, access: Read, point: Point) -> list[Position]:
        return [
            point[s.along].shifted(s.offset) if s.along else Position(Int(s.offset))
            for s in access.subscripts
        ]

    def _hint(self, read: Read) -> str:
        return self._plan.program.buffers[read.tensor].source or read.tensor

    def _layout(self, access: Read) -> Layout:
        return self._plan.layouts[self._plan.program.buffers[access.tensor].storage]

    def _place_at(self, access: Read, point: Point) -> Address:
        return self._place(access, self._coordinates(access, point))

    def _place(self, access: Read, at: Sequence[Position]) -> Address:
        start = self._starts[self._plan.program.buffers[access.tensor].storage]
        return start.after(address(self._layout(access), at, self._span))


def _lane(at: Sequence[Position]) -> Position | None:
    return next((position for position in at if position.lanes), None)
