"""Loads and stores of a plan's buffers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from recir.compiler.buffers import Role
from recir.compiler.kernel import routines
from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import Address, Operand
from recir.compiler.kernel.integers import Int, least, select
from recir.compiler.kernel.lowering.coordinates import Point, Position, Values
from recir.compiler.kernel.lowering.places import Access, Accesses
from recir.compiler.kernel.values import BOOL, I32, Array, Constant
from recir.compiler.machine import LINE
from recir.compiler.plan import NextPanel, Plan
from recir.compiler.program import PARTIALS, Statement
from recir.errors import LimitError
from recir.ir import Index, Read


class Memory:
    """Writes loads and stores. Each `values` holds what the subscripts of an access look up."""

    def __init__(self, builder: KernelBuilder, plan: Plan, places: Accesses) -> None:
        self._builder, self._plan, self._places = builder, plan, places

    def load(self, read: Read, point: Point, values: Values) -> Operand:
        builder, place, hint = self._builder, self._places.of(read, point, values), self._hint(read)
        if place.is_outside:
            return Constant.of(0.0)
        if not place.varying:
            return builder.load(place.address, 1, 0, place.test, hint=hint)
        offsets, checked = place.offsets, set(place.checked) & set(place.varying)
        if offsets is None:
            if place.spans_blocks:
                return self._by_blocks(read, point, values, place.layout.block)
            return self._gather(place, hint)
        first, stride = place.address.after(offsets[0]), offsets[1] - offsets[0]
        is_even = offsets == [offsets[0] + lane * stride for lane in range(place.valid)]
        if is_even and stride == 1 and not checked:
            stop = place.lanes if place.is_padded else place.valid
            if place.test.known == 1:
                return builder.load(first, place.lanes, 0, stop, loose=True, hint=hint)
            if self._plan.program.buffers[read.tensor].role is not Role.WEIGHT:
                return builder.load(first, place.lanes, 0, select(place.test, stop, 0), hint=hint)
            # A weight may be narrow, and few CPUs have a masked load of such elements.
            near = builder.load(place.nearest.after(offsets[0]), place.lanes, 0, stop, hint=hint)
            return builder.apply(
                "select", builder.convert(place.test, BOOL), near, Constant.of(0.0)
            )
        if is_even and not checked and place.test.known == 1:
            return routines.load_strided(builder, first, stride, place.lanes, place.valid, hint)
        is_line = len(place.varying) == 1 and abs(place.layout.strides[place.varying[0]]) == 1
        if is_line and is_even and stride == 1:
            return self._stretch(place, offsets[0], place.lanes, place.valid, hint)
        if is_line and max(offsets) - min(offsets) < routines.DENSE_STRIDE * place.valid:
            return self._picked(place, offsets, hint)
        return self._gather(place, hint)

    def store(self, target: Read, point: Point, value: Operand, values: Values) -> None:
        builder, place = self._builder, self._places.of(target, point, values)
        is_plain = place.offsets == list(range(place.valid)) and not {*place.checked} & {
            *place.varying
        }
        if place.is_outside:
            return
        if place.varying and not is_plain:
            return self._store_by_lane(target, point, value, values)
        if not place.varying and value.type.lanes > 1:
            value = builder.shuffle([value], [0])
        lanes = place.lanes if place.varying else 1
        # Only a whole tensor's last vector has padding after it.
        minor = place.layout.minor
        is_last = (
            minor in place.varying
            and place.at[minor].at.least + place.valid >= place.layout.shape[minor]
        )
        stop = select(place.test, lanes if place.is_padded and is_last else place.valid, 0)
        builder.store(place.address, value, lanes, 0, stop)
        if place.twin is not None:
            builder.store(place.address.after(place.twin), value, lanes, 0, stop)

    def transpose(self, statement: Statement, point: Point) -> None:
        assert statement.lane is not None and statement.across is not None
        read = statement.reads[0]
        source = self._plan.layouts[self._plan.program.buffers[read.tensor].storage]
        cut = None if source.blocked is None else read.subscripts[source.blocked].along
        if cut is not None and point[cut].valid > source.block:
            for part in _in_blocks(point, cut, source.block):
                self.transpose(statement, part)
            return
        sides, tile = [], (statement.lane, statement.across)
        for access in (statement.target, read):
            place = self._places.of(access, point, {})
            layout, along = place.layout, [subscript.along for subscript in access.subscripts]
            row = max(
                (along.index(index) for index in tile),
                key=lambda d: (layout.strides[d], d != layout.minor),
            )
            sides.append(((place.address, layout.strides[row]), point[along[row]].valid))  # type: ignore[index]
        (to, columns), (origin, rows) = sides
        routines.transpose(self._builder, *to, *origin, rows, columns)

    def fold(self, statement: Statement, point: Point, term: Operand) -> None:
        assert statement.lane is not None
        builder, lane = self._builder, point[statement.lane]
        address = self._places.of(statement.target, point, {}).address
        terms = builder.broadcast(term, lane.lanes)
        routines.fold(builder, address, PARTIALS, terms, lane.valid, lane.at)

    def total(self, statement: Statement, point: Point) -> Operand:
        partials = statement.reads[0]
        place = self._places.of(partials, point, {})
        pairs = zip(partials.subscripts, place.layout.strides, strict=True)
        stride = next((stride for s, stride in pairs if s.along and point[s.along].lanes), 0)
        rows = stride, max(1, place.lanes), place.valid
        return routines.total(self._builder, place.address, PARTIALS, *rows)

    def prefetch(self, read: Read, point: Point) -> None:
        place = self._places.of(read, point, {})
        self._builder.emit("prefetch", place.address, detail=place.valid)

    def prefetch_panel(
        self, panel: NextPanel, point: Point, terms: Index, tiles: Int, onwards: Int
    ) -> None:
        """Each term asks for a little, a line at most, so that the tiles cover it between them."""
        place, lanes = self._places.of(panel.start, point, {}), point[panel.lanes]
        layout, term = place.layout, point[terms].at
        row, column = layout.block_stride // terms.size, lanes.at % layout.block
        line = 4 * LINE // place.address.array.element.bytes
        each = least(line, (tiles + (lanes.lanes * row // layout.block - 1)) // tiles)
        # A narrowed loop passes over a panel several times, and each pass takes a part of the next.
        part = column * (layout.block_stride // layout.block)
        tile = point[panel.tiles].at // panel.jam
        ahead = onwards * layout.block_stride + part + (tile * terms.size + term) * each
        self._builder.emit("prefetch", place.address.after(ahead - term * row - column), detail=1)

    def _by_blocks(self, read: Read, point: Point, values: Values, block: int) -> Operand:
        builder, index = self._builder, next(i for i in read.free if point[i].lanes)
        parts = _in_blocks(point, index, block)
        return builder.joined(
            [builder.broadcast(self.load(read, part, values), part[index].lanes) for part in parts]
        )

    def _stretch(self, place: Access, offset: int, lanes: int, needed: int, hint: str) -> Operand:
        """Neighbours along the one varying dimension. Those that are out of range are +0."""
        (dimension,) = place.varying
        at, size = place.at[dimension].at, place.layout.shape[dimension]
        if place.layout.strides[dimension] < 0:
            at = size - 1 - at
        start, stop = -(at + offset), size - (at + offset)
        if dimension == place.layout.blocked:
            stop = least(stop, needed)
        bounds = start, select(place.test, stop, 0)
        return self._builder.load(place.address.after(offset), lanes, *bounds, hint=hint)

    def _picked(self, place: Access, offsets: list[int], hint: str) -> Operand:
        """Each register's lanes are shuffled out of the stretch that holds them."""
        builder, width, parts = self._builder, self._plan.choices.vector_width, []
        padded = [*offsets, *offsets[-1:] * (place.lanes - place.valid)]
        for first in range(0, place.lanes, width):
            some = padded[first : first + width]
            low, length = min(some), max(some) - min(some) + 1
            lanes = 1 << (length - 1).bit_length()
            dense = builder.broadcast(self._stretch(place, low, lanes, length, hint), lanes)
            parts.append(builder.shuffle([dense], (offset - low for offset in some)))
        return builder.joined(parts)

    def _gather(self, place: Access, hint: str) -> Operand:
        builder, layout, evaluator = self._builder, place.layout, place.evaluator
        apply, offsets, masks = evaluator.apply, [], []
        if place.valid < place.lanes:
            masks.append(apply("lt", builder.series(range(place.lanes)), place.valid))
        reach = 0
        for dimension in place.varying:
            at, size = evaluator.lanes_of(place.at[dimension]), layout.shape[dimension]
            masks += [evaluator.between(at, 0, size)] if dimension in place.checked else []
            at, stride = builder.convert(at, I32), layout.strides[dimension]
            reach += size * abs(stride)
            if dimension == layout.blocked:
                blocks = apply("div", at, layout.block)
                offsets.append(apply("mul", blocks, layout.block_stride))
                at = builder.apply("sub", at, apply("mul", blocks, layout.block))
                reach += size // layout.block * layout.block_stride
            offsets.append(
                apply("mul", apply("and", at, 1) if dimension in layout.paired else at, stride)
            )
        if reach >= 2**31:
            raise LimitError(f"{hint} is read lane by lane, which takes fewer than 2^31 elements")
        shared = [Int() if d in place.varying else c.at for d, c in enumerate(place.at)]
        total = reduce(lambda a, b: builder.apply("add", a, b), offsets)
        return builder.gather(
            place.address_at(shared), total, evaluator.all_of(place.test, masks), hint
        )

    def _store_by_lane(self, target: Read, point: Point, value: Operand, values: Values) -> None:
        builder = self._builder
        index, (at, lanes, valid, _) = next((i, point[i]) for i in target.free if point[i].lanes)
        spill = Address(Array("spill", size=lanes, temporary=True), Int())
        builder.store(spill, value, lanes)
        with builder.loop(0, valid, hint="lane") as number:
            one = {**point, index: Position(at + number)}
            self.store(target, one, builder.load(spill.after(number)), values)

    def _hint(self, read: Read) -> str:
        return self._plan.program.buffers[read.tensor].source or read.tensor


def _in_blocks(point: Point, index: Index, block: int) -> Iterator[Point]:
    """The point for each block that the vector along `index` covers."""
    at, lanes, valid, _ = point[index]
    for first in range(0, valid, block):
        part = Position(at + first, min(block, lanes - first), min(block, valid - first))
        yield {**point, index: part}
