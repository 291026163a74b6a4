"""Transposes in registers, a square tile at a time."""

from __future__ import annotations

from llvmlite import ir
from numba.core import cgutils

from recir.passes.lanes import NARROW
from recir.runtime import vectors
from recir.runtime.vectors import INT, Pieces


def transpose(
    builder: ir.IRBuilder, side: int, known: tuple[int | None, int | None], *args: ir.Value
) -> None:
    """`target[c * target_stride + r] = source[r * source_stride + c]`, for `rows` and `columns`.

    `known` has those two where they are constants.
    """
    rows, columns = known
    if rows and columns:
        side = min(side, 1 << (max(rows, columns) - 1).bit_length())

    def define(inner: ir.IRBuilder, *given: ir.Value) -> None:
        sizes = (g if size is None else INT(size) for g, size in zip(given[4:], known, strict=True))
        some_whole = all(size is None or size >= side for size in known)
        some_partial = any(size is None or size % side for size in known)
        _tiles(inner, side, some_whole, some_partial, *given[:4], *sizes)

    name = f"transpose.{rows}.{columns}"
    vectors.call_helper(builder, name, ir.VoidType(), args, define, inline=None not in known)


def transpose_narrow(
    builder: ir.IRBuilder,
    side: int,
    target: ir.Value,
    source: ir.Value,
    target_stride: int,
    source_stride: int,
    rows: int,
    columns: int,
) -> bool:
    """Does it by shuffles alone, if one side is a few short lines with nothing between them."""
    if columns == source_stride <= NARROW:
        for first in range(0, rows, side):
            count = min(side, rows - first)
            place = vectors.advance(builder, source, first * columns)
            dense = vectors.load_first(builder, place, count * columns)
            for column in range(columns):
                line = vectors.every_nth(builder, dense, column, columns, side)
                _store_first(builder, target, column * target_stride + first, line, count)
    elif rows == target_stride <= NARROW:
        for first in range(0, columns, side):
            count = min(side, columns - first)
            places = (
                vectors.advance(builder, source, r * source_stride + first) for r in range(rows)
            )
            lines = [vectors.load_first(builder, place, count) for place in places]
            length = lines[0].type.count
            lines += lines[:1] * ((1 << (rows - 1).bit_length()) - rows)
            both = vectors.concatenate(builder, lines)
            picks = [k % rows * length + k // rows % length for k in range(both.type.count)]
            dense = vectors.shuffle(builder, both, both, picks)
            _store_first(builder, target, first * rows, dense, count * rows)
    else:
        return False
    return True


def _store_first(
    builder: ir.IRBuilder, pointer: ir.Value, at: int, line: ir.Value, count: int
) -> None:
    mask = vectors.lanes_between(builder, 0, line.type.count, INT(0), INT(count))
    vectors.store(builder, vectors.advance(builder, pointer, at), line, mask)


def _tiles(
    builder: ir.IRBuilder, side: int, some_whole: bool, some_partial: bool, *args: ir.Value
) -> None:
    target, target_stride, source, source_stride, rows, columns = args
    with (
        cgutils.for_range_slice(builder, INT(0), rows, INT(side)) as (row, _),
        cgutils.for_range_slice(builder, INT(0), columns, INT(side)) as (column, _),
    ):
        to = vectors.advance(builder, target, builder.add(builder.mul(column, target_stride), row))
        start = vectors.advance(
            builder, source, builder.add(builder.mul(row, source_stride), column)
        )
        left = (builder.sub(rows, row), builder.sub(columns, column))
        place = (builder, side, to, target_stride, start, source_stride)
        if some_whole and some_partial:
            whole = builder.icmp_signed(">=", vectors.least(builder, *left), INT(side))
            with builder.if_else(whole) as (full, edge):
                with full:
                    _tile(*place, None)
                with edge:
                    _tile(*place, left)
        else:
            _tile(*place, left if some_partial else None)


def _tile(
    builder: ir.IRBuilder,
    side: int,
    target: ir.Value,
    target_stride: ir.Value,
    source: ir.Value,
    source_stride: ir.Value,
    left: tuple[ir.Value, ir.Value] | None,
) -> None:
    def masks(lines: ir.Value, length: ir.Value) -> list[ir.Value]:
        mask = vectors.lanes_between(builder, 0, side, INT(0), length)
        none = ir.Constant(mask.type, None)
        return [
            builder.select(builder.icmp_signed(">", lines, INT(k)), mask, none) for k in range(side)
        ]

    def line(pointer: ir.Value, stride: ir.Value, number: int) -> ir.Value:
        return vectors.advance(builder, pointer, builder.mul(stride, INT(number)))

    reads, writes = (masks(*left), masks(*left[::-1])) if left else ([None] * side,) * 2
    loaded = [
        vectors.load(builder, line(source, source_stride, k), side, reads[k]) for k in range(side)
    ]
    for k, column in enumerate(_turned(builder, loaded)):
        vectors.store(builder, line(target, target_stride, k), column, writes[k])


def _turned(builder: ir.IRBuilder, rows: Pieces) -> Pieces:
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
            rows[k], rows[k + distance] = (vectors.shuffle(builder, *pair, p) for p in (low, high))
        distance *= 2
    return rows


def _turned_fours(builder: ir.IRBuilder, *rows: ir.Value) -> Pieces:
    side = rows[0].type.count

    def mixed(a: ir.Value, b: ir.Value, pattern: tuple[int, ...]) -> ir.Value:
        """`pattern` picks from four lanes of `a`, 0 to 3, and the same four of `b`, 4 to 7."""
        picks = [k + p % 4 + p // 4 * side for k in range(0, side, 4) for p in pattern]
        return vectors.shuffle(builder, a, b, picks)

    zipped = [
        [mixed(rows[k], rows[k + 1], p) for k in (0, 2)] for p in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [mixed(a, b, p) for a, b in zipped for p in ((0, 1, 4, 5), (2, 3, 6, 7))]
