"""Transposes in registers, a square tile at a time."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import Address, Function, Operand
from recir.compiler.kernel.integers import Int, every, less, select
from recir.compiler.kernel.values import INTEGER, Array, Value
from recir.compiler.machine import NARROW

_Stretch = tuple[Int, Int]  # a start and a stop


class _Lines(NamedTuple):
    start: Address
    stride: Int
    number: Int

    def at(self, line: Int | int, element: Int | int = 0) -> Address:
        return self.start.after(self.stride * line + element)


def define(width: int, *known: int | None) -> Function:
    """The body of `routines.transpose`, for registers of `width` lanes and the known sizes."""
    builder, arrays = KernelBuilder(), (Array("target"), Array("source"))
    hints = ("target_stride", "source_stride", "rows", "columns")
    sizes = [Value(INTEGER, hint, 0) for hint in hints]
    target_stride, source_stride, rows, columns = (
        Int.of(size if number is None else number)
        for size, number in zip(sizes, known, strict=True)
    )
    target = _Lines(Address(arrays[0], Int()), target_stride, columns)
    source = _Lines(Address(arrays[1], Int()), source_stride, rows)
    is_fixed = None not in known and width > 1  # a scalar machine has no use for shuffles
    if is_fixed and columns == source_stride and columns.constant <= NARROW:
        _pull_apart(builder, width, target, source)
    elif is_fixed and rows == target_stride and rows.constant <= NARROW:
        _interleave(builder, width, target, source)
    else:
        _tiles(builder, min(width, _power_of_two(max(rows.most, columns.most))), target, source)
    inline = None not in known[2:]
    return Function("transpose", (*arrays, *sizes), builder.finished(), None, (0,), inline)


def load_first(builder: KernelBuilder, at: Address, count: int) -> Operand:
    """`count` elements, in a vector whose length is the next power of two."""
    return builder.load(at, _power_of_two(count), 0, count)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _pull_apart(builder: KernelBuilder, side: int, target: _Lines, source: _Lines) -> None:
    rows, columns = source.number.constant, target.number.constant
    for first in range(0, rows, side):
        count = min(side, rows - first)
        dense = load_first(builder, source.at(first), count * columns)
        for column in range(columns):
            picks = (min(column + lane * columns, dense.type.lanes - 1) for lane in range(side))
            builder.store(target.at(column, first), builder.shuffle([dense], picks), side, 0, count)


def _interleave(builder: KernelBuilder, side: int, target: _Lines, source: _Lines) -> None:
    rows, columns = source.number.constant, target.number.constant
    for first in range(0, columns, side):
        count = min(side, columns - first)
        lines = [load_first(builder, source.at(row, first), count) for row in range(rows)]
        length = lines[0].type.lanes
        lanes = length * _power_of_two(rows)
        dense = builder.shuffle(
            lines, (k % rows * length + k // rows % length for k in range(lanes))
        )
        builder.store(target.at(first), dense, lanes, 0, count * rows)


def _tiles(builder: KernelBuilder, side: int, target: _Lines, source: _Lines) -> None:
    for rows, columns in product(*(_stretches(side, x.number) for x in (source, target))):
        _tiles_in(builder, side, target, source, rows, columns)


def _stretches(side: int, number: Int) -> list[_Stretch]:
    """A known rest gets code of its own, whose masks are constants."""
    whole = number - number % side if number.known else number
    return [(start, stop) for start, stop in ((Int(), whole), (whole, number)) if start != stop]


def _tiles_in(
    builder: KernelBuilder,
    side: int,
    target: _Lines,
    source: _Lines,
    rows: _Stretch,
    columns: _Stretch,
) -> None:
    with (
        builder.loop(*rows, side, hint="row") as row,
        builder.loop(*columns, side, hint="column") as column,
    ):
        to = _Lines(target.at(column, row), target.stride, columns[1] - column)
        origin = _Lines(source.at(row, column), source.stride, rows[1] - row)
        whole = every(less(side - 1, lines.number) for lines in (to, origin))
        if whole.known is None:
            with builder.when(whole):
                _tile(builder, side, *(x._replace(number=Int(side)) for x in (to, origin)))
            with builder.otherwise():
                _tile(builder, side, to, origin)
        else:
            _tile(builder, side, to, origin)


def _tile(builder: KernelBuilder, side: int, target: _Lines, source: _Lines) -> None:
    loaded = [
        builder.load(source.at(k), side, 0, select(less(k, source.number), target.number, 0))
        for k in range(side)
    ]
    for k, line in enumerate(_turned(builder, loaded)):
        builder.store(target.at(k), line, side, 0, select(less(k, target.number), source.number, 0))


def _turned(builder: KernelBuilder, rows: list[Operand]) -> list[Operand]:
    side, distance = len(rows), 1
    if side >= 4:
        # Within each four lanes first, where shuffles are cheapest.
        rows = [r for k in range(0, side, 4) for r in _turned_fours(builder, *rows[k : k + 4])]
        distance = 4
    while distance < side:
        low = [k + side - distance if k & distance else k for k in range(side)]
        high = [k + side if k & distance else k + distance for k in range(side)]
        for k in (k for k in range(side) if not k & distance):
            pair = rows[k], rows[k + distance]
            rows[k], rows[k + distance] = (builder.shuffle(pair, p) for p in (low, high))
        distance *= 2
    return rows


def _turned_fours(builder: KernelBuilder, *rows: Operand) -> list[Operand]:
    side = rows[0].type.lanes

    def mixed(a: Operand, b: Operand, pattern: tuple[int, ...]) -> Operand:
        """`pattern` picks from four lanes of `a`, 0 to 3, and the same four of `b`, 4 to 7."""
        picks = [k + p % 4 + p // 4 * side for k in range(0, side, 4) for p in pattern]
        return builder.shuffle([a, b], picks)

    zipped = [
        [mixed(rows[k], rows[k + 1], p) for k in (0, 2)] for p in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [mixed(a, b, p) for a, b in zipped for p in ((0, 1, 4, 5), (2, 3, 6, 7))]
