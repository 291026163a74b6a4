"""Loads and stores. A load is made once, as far out as it can be, or not at all after a store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from recir.codegen.address import (
    Position,
    address,
    guards,
    is_contiguous,
    is_outside,
    lane_range,
    linear,
    short_stride,
)
from recir.codegen.code import Block, Names, Value, deepest
from recir.codegen.expressions import Expressions
from recir.ir import Index, Read
from recir.passes.layout import Layout
from recir.passes.nests import Plan
from recir.passes.program import Role, Statement

Point = Mapping[Index, Position]


class Memory:
    def __init__(self, plan: Plan, pointers: Mapping[str, str], root: Block, names: Names) -> None:
        self.loaded: set[str] = set()
        self.spill_lanes = 0
        self._plan, self._pointers, self._root, self._names = plan, pointers, root, names

    def load(self, read: Read, point: Point) -> Value:
        at = self._coordinates(read, point)
        if is_outside(self._layout(read).shape, at):
            return Expressions(self._root).constant(0.0)
        # What a kernel never writes can be loaded as soon as its address is known.
        written = self._plan.program.buffers[read.tensor].role not in (Role.INPUT, Role.WEIGHT)
        block = deepest(self._root, *(p.block for p in at if p.variable or written))
        key = (read.tensor, *at)
        if key not in block.known:
            self.loaded.add(read.tensor)
            block.known[key] = self._load(read, at, point, block)
        return block.known[key]

    def spread(self, read: Read, point: Point) -> Value:
        """A scalar that is in range, as a vector of the point's lanes."""
        at, lanes = self._coordinates(read, point), max(p.lanes for p in point.values())
        block, key = deepest(*(p.block for p in at)), ("spread", read, *at)
        if key not in block.known:
            self.loaded.add(read.tensor)
            text = f"spread({self._place(read, at)}, {lanes})"
            block.known[key] = block.value(text, hint=self._hint(read), pinned=True)
        return block.known[key]

    def store(self, target: Read, point: Point, value: Value, block: Block) -> None:
        at, layout = self._coordinates(target, point), self._layout(target)
        buffer = self._plan.program.buffers[target.tensor]
        optional = buffer.name if buffer.role is Role.TEMP and buffer.home is None else None
        lane = _lane(at)
        if lane is None:
            block.line(f"store({self._place(target, at)}, {{}}, 1)", value, stores=optional)
        elif is_contiguous(layout, at):
            whole = lane_range(layout, lane) is None
            call = f"store({self._place(target, at)}, {{}}, {lane.lanes})"
            part = f"store_part({self._place(target, at)}, {{}}, {lane.lanes}, {lane.valid})"
            block.line(call if whole else part, value, stores=optional)
        else:
            block.line(f"store(spill, 0, {{}}, {lane.lanes})", value, stores=optional)
            loop, one, slot = self._lane_by_lane(target, point, block)
            place = self._place(target, self._coordinates(target, one))
            loop.line(f"store({place}, load(spill, {slot}, 1), 1)", stores=optional)
            block.items.append(loop)
        block.known[target.tensor, *at] = value

    def transpose(self, statement: Statement, point: Point, block: Block) -> None:
        source, target = statement.reads[0], statement.target
        self.loaded.add(source.tensor)
        sides = []
        for access in (target, source):
            at, layout = self._coordinates(access, point), self._layout(access)
            (row,) = (d for d, position in enumerate(at) if position.lanes and d != layout.minor)
            sides.append(
                (f"advance({self._place(access, at)}), {layout.strides[row]}", at[row].valid)
            )
        (to, columns), (origin, rows) = sides
        block.line(f"transpose({to}, {origin}, {rows}, {columns})")

    def fold(self, statement: Statement, point: Point, term: Value, block: Block) -> None:
        assert statement.lane is not None
        lane = point[statement.lane]
        place = self._place(statement.target, self._coordinates(statement.target, point))
        block.line(f"fold({place}, {{}}, {lane.lanes}, {lane.valid}, {lane.text})", term)

    def total(self, statement: Statement, point: Point, block: Block) -> Value:
        partials = statement.reads[0]
        at = self._coordinates(partials, point)
        strides = zip(at, self._layout(partials).strides, strict=True)
        rows = next(
            (f"{stride}, {p.lanes}, {p.valid}" for p, stride in strides if p.lanes), "0, 1, 1"
        )
        return block.value(f"total({self._place(partials, at)}, {rows})", hint="total", pinned=True)

    def prefetch(self, start: Read, length: int, point: Point, block: Block) -> None:
        """Asks for the `length` elements that follow as many from `start`."""
        place = self._place(start, self._coordinates(start, point))
        block.line(f"prefetch({place} + {length}, {length})")

    def _load(self, read: Read, at: Sequence[Position], point: Point, block: Block) -> Value:
        layout, lane = self._layout(read), _lane(at)
        hint = self._hint(read)
        if lane is not None and (stride := short_stride(layout, at)):
            text = f"load_every({self._place(read, at)}, {stride}, {lane.lanes}, {lane.valid})"
            return block.value(text, hint=hint, pinned=True)
        if lane is not None and not is_contiguous(layout, at):
            loop, one, slot = self._lane_by_lane(read, point, block)
            loop.line(f"store(spill, {slot}, {{}}, 1)", self.load(read, one))
            block.items.append(loop)
            text = f"load_part(spill, 0, {lane.lanes}, 0, {lane.valid})"
            return block.value(text, hint=hint, pinned=True)
        lanes = lane.lanes if lane else 1
        checks, span = guards(layout.shape, at), lane and lane_range(layout, lane)
        if checks or span:
            start, stop = span or ("0", str(lanes))
            stop = " * ".join([f"({stop})" if " " in stop and checks else stop, *checks])
            text = f"load_part({self._place(read, at)}, {lanes}, {start}, {stop})"
        else:
            text = f"load({self._place(read, at)}, {lanes})"
        return block.value(text, hint=hint, pinned=True)

    def _lane_by_lane(self, access: Read, point: Point, block: Block) -> tuple[Block, Point, str]:
        """A loop over the lanes, the point in it, and each lane's place in `spill`."""
        index, lane = next((i, point[i]) for i in access.free if point[i].lanes)
        self.spill_lanes = max(self.spill_lanes, lane.lanes)
        variable = self._names.new("i_", index.name)
        loop = block.inner(
            f"for {variable} in range({lane.text}, {lane.shifted(lane.valid).text}):"
        )
        one = Position(variable, 0, loop, lane.first, lane.last + lane.valid - 1)
        minus = f" - {lane.variable}" if lane.variable else ""
        return loop, {**point, index: one}, linear([(variable, 1)], -lane.offset) + minus

    def _coordinates(self, access: Read, point: Point) -> list[Position]:
        origin = Position(None, 0, self._root)
        return [
            point[along].shifted(offset) if along else replace(origin, offset=offset)
            for along, offset, _ in access.subscripts
        ]

    def _hint(self, read: Read) -> str:
        return self._plan.program.buffers[read.tensor].source or read.tensor

    def _layout(self, access: Read) -> Layout:
        return self._plan.layouts[self._plan.program.buffers[access.tensor].storage]

    def _place(self, access: Read, at: Sequence[Position]) -> str:
        pointer = self._pointers[self._plan.program.buffers[access.tensor].storage]
        return f"{pointer}, {address(self._layout(access), at)}"


def _lane(at: Sequence[Position]) -> Position | None:
    return next((position for position in at if position.lanes), None)
