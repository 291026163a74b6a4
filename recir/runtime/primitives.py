"""Everything that generated source can call. Addresses count float32 elements from a pointer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba.core import cgutils, types

from recir.passes.program import PARTIALS
from recir.passes.scratch import LINE
from recir.runtime import transpose as tiles
from recir.runtime import vectors
from recir.runtime.arithmetic import (
    absolute,
    atleast,
    erf,
    exp,
    gate,
    log,
    maximum,
    minimum,
    power,
    relu,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from recir.runtime.dialect import Floats, Vector, pieces_of, primitive
from recir.runtime.target import host
from recir.runtime.vectors import FLOAT, INT, INT32, Pieces

# fmt: off
__all__ = [
    "Floats", "absolute", "advance", "atleast", "erf", "exp", "f32", "fold", "gate", "index",
    "inside", "kernel", "lap", "least", "load", "load_every", "load_part", "local", "log",
    "maximum", "minimum", "mirror", "next_turn", "power", "prefetch", "relu", "sigmoid", "spread",
    "sqrt", "store", "store_part", "tanh", "total", "transpose", "where", "zeros",
]
# fmt: on

Known = tuple[int | None, Value]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks the function to compile. Its annotations are its numba signature."""
    kinds = function.__annotations__.values()
    function.signature = tuple(Floats if k is Floats else types.int64 for k in kinds)  # type: ignore[attr-defined]
    return function


@primitive(Vector(1))
def f32(builder: Builder, number: Value) -> Value:
    """A literal. The compiler rounds it, so no float64 is left in the kernel."""
    return vectors.single(builder, builder.fptrunc(number, FLOAT))


@primitive("lanes")
def zeros(builder: Builder, lanes: int) -> Pieces:
    return [vectors.filled(size, 0) for size in vectors.piece_sizes(lanes)]


@primitive("lanes")
def index(builder: Builder, start: Value, lanes: int) -> Pieces:
    """`start`, `start + 1` and so on, as floats."""
    one = vectors.single(builder, builder.trunc(start, INT32))
    return [
        builder.sitofp(
            builder.add(
                vectors.broadcast(builder, one, size), vectors.integers(range(first, first + size))
            ),
            vectors.vector_type(size),
        )
        for first, size in vectors.spans(lanes)
    ]


@primitive("lanes")
def load(builder: Builder, pointer: Value, at: Value, lanes: int) -> Pieces:
    return [vectors.load(builder, p, size) for p, _, size in _places(builder, pointer, at, lanes)]


@primitive("lanes")
def load_part(
    builder: Builder, pointer: Value, at: Value, lanes: int, start: Value, stop: Value
) -> Pieces:
    """Loads the lanes from `start` to before `stop`. The others are +0 and touch no memory."""
    return [
        vectors.load(builder, place, size, vectors.lanes_between(builder, first, size, start, stop))
        for place, first, size in _places(builder, pointer, at, lanes)
    ]


@primitive("lanes")
def load_every(
    builder: Builder, pointer: Value, at: Value, stride: int, lanes: int, valid: int
) -> Pieces:
    """Loads `valid` elements that lie `stride` apart. It reads those between them too."""
    pieces, start = [], vectors.advance(builder, pointer, at)
    for first, size in vectors.spans(lanes):
        wanted = min(size, valid - first)
        if wanted < 1:
            pieces.append(vectors.filled(size, 0))
            continue
        place = vectors.advance(builder, start, first * stride)
        dense = vectors.load_first(builder, place, (wanted - 1) * stride + 1)
        pieces.append(vectors.every_nth(builder, dense, 0, stride, size))
    return pieces


@primitive("lanes")
def spread(builder: Builder, pointer: Value, at: Value, lanes: int) -> Pieces:
    """One element in every lane. Each register loads it for itself."""
    place, width = vectors.advance(builder, pointer, at), host().vector_width
    return [
        vectors.concatenate(
            builder,
            [vectors.load_apart(builder, place, min(size, width)) for _ in range(0, size, width)],
        )
        for size in vectors.piece_sizes(lanes)
    ]


@primitive()
def store(builder: Builder, pointer: Value, at: Value, value: Value, lanes: int) -> None:
    places = _places(builder, pointer, at, lanes)
    for (place, _, _), piece in zip(places, pieces_of(builder, value, lanes), strict=True):
        vectors.store(builder, place, piece)


@primitive()
def store_part(
    builder: Builder, pointer: Value, at: Value, value: Value, lanes: int, stop: Value
) -> None:
    places = _places(builder, pointer, at, lanes)
    for (place, first, size), piece in zip(places, pieces_of(builder, value, lanes), strict=True):
        vectors.store(
            builder, place, piece, vectors.lanes_between(builder, first, size, INT(0), stop)
        )


@primitive()
def prefetch(builder: Builder, pointer: Value, at: Value, lanes: int) -> None:
    for first in range(0, lanes, LINE):
        place = vectors.advance(builder, pointer, builder.add(at, INT(first)))
        read, keep, data = INT32(0), INT32(3), INT32(1)
        vectors.call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), place, read, keep, data)


@primitive()
def transpose(
    builder: Builder,
    target: Value,
    target_stride: Known,
    source: Value,
    source_stride: Known,
    rows: Known,
    columns: Known,
) -> None:
    """Copies `rows` rows of `columns` elements from `source`, as the columns of `target`."""
    side = host().vector_width
    if rows[0] and columns[0] and target_stride[0] and source_stride[0]:
        sizes = (target_stride[0], source_stride[0], rows[0], columns[0])
        if tiles.transpose_narrow(builder, side, target, source, *sizes):
            return
    places = (target, target_stride[1], source, source_stride[1])
    tiles.transpose(builder, side, (rows[0], columns[0]), *places, rows[1], columns[1])


@primitive()
def fold(
    builder: Builder, pointer: Value, at: Value, terms: Value, lanes: int, valid: int, start: Value
) -> None:
    """Adds lane k of `terms` to partial sum k % PARTIALS. The sums begin when `start` is 0."""
    place = vectors.advance(builder, pointer, at)
    first_block = builder.icmp_signed("==", start, INT(0))
    sums = builder.select(first_block, _nothing(PARTIALS), vectors.load(builder, place, PARTIALS))
    pieces = pieces_of(builder, terms, lanes)
    for piece, (first, size) in zip(pieces, vectors.spans(lanes), strict=True):
        stop = min(first + size, valid)
        for group in range(first - first % PARTIALS, stop, PARTIALS):
            picks = [
                k - first if first <= k < stop else size for k in range(group, group + PARTIALS)
            ]
            sums = builder.fadd(sums, vectors.shuffle(builder, piece, _nothing(size), picks))
    vectors.store(builder, place, sums)


@primitive("lanes")
def total(
    builder: Builder, pointer: Value, at: Value, stride: int, lanes: int, valid: int
) -> Pieces:
    """Each lane is the sum of one row of partial sums, whose halves are added again and again."""

    def row(number: int) -> Value:
        place = vectors.advance(builder, pointer, builder.add(at, INT(number * stride)))
        return (
            vectors.load(builder, place, PARTIALS)
            if number < valid
            else vectors.filled(PARTIALS, 0)
        )

    pieces = []
    for first, size in vectors.spans(lanes):
        parts, length = [row(number) for number in range(first, first + size)], PARTIALS
        while length > 1:
            length //= 2
            pairs = list(zip(parts[::2], parts[1::2] or parts, strict=True))
            held = parts[0].type.count * min(2, len(parts))
            halves = [[k for k in range(held) if k & length == bit] for bit in (0, length)]
            parts = [
                builder.fadd(*(vectors.shuffle(builder, *p, h) for h in halves)) for p in pairs
            ]
        pieces.append(vectors.concatenate(builder, parts))
    return pieces


@primitive(Floats)
def advance(builder: Builder, pointer: Value, by: Value) -> Value:
    return vectors.advance(builder, pointer, by)


@primitive(Floats)
def local(builder: Builder, size: int) -> Value:
    """Memory on the stack."""
    return cgutils.alloca_once(builder, FLOAT, size)


@primitive(types.int64)
def inside(builder: Builder, coordinate: Value, size: Value) -> Value:
    """1 if `0 <= coordinate < size`, else 0."""
    return builder.zext(builder.icmp_unsigned("<", coordinate, size), INT)


@primitive(types.int64)
def least(builder: Builder, a: Value, b: Value) -> Value:
    return vectors.least(builder, a, b)


@primitive(types.int64)
def mirror(builder: Builder, trip: Value, trips: int, turn: Value) -> Value:
    """`trip`, counted from the end when `turn` is odd."""
    return builder.select(builder.trunc(turn, vectors.BIT), builder.sub(INT(trips - 1), trip), trip)


@primitive(types.int64)
def next_turn(builder: Builder, scratch: Value) -> Value:
    """Counts the calls that have used this scratch."""
    return _add_to(builder, scratch, 0, INT(1))


@primitive()
def lap(builder: Builder, clock: Value, number: int) -> None:
    """Adds the processor's time to the int64 `clock[number]`, so that differences are durations."""
    _add_to(builder, clock, number, vectors.call_intrinsic(builder, "llvm.readcyclecounter", INT))


def _nothing(lanes: int) -> Value:
    """-0, the only number whose addition changes no other."""
    return ir.Constant(vectors.vector_type(lanes), [-0.0] * lanes)


def _add_to(builder: Builder, pointer: Value, number: int, amount: Value) -> Value:
    counter = builder.gep(builder.bitcast(pointer, INT.as_pointer()), [INT(number)])
    value = builder.add(builder.load(counter), amount)
    builder.store(value, counter)
    return value


def _places(
    builder: Builder, pointer: Value, at: Value, lanes: int
) -> list[tuple[Value, int, int]]:
    start = vectors.advance(builder, pointer, at)
    return [
        (vectors.advance(builder, start, first), first, size)
        for first, size in vectors.spans(lanes)
    ]
