"""Loads and stores of one piece of a vector in LLVM IR."""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value

from recir.backends.numba import lanewise, vectors
from recir.backends.numba.target import Target
from recir.backends.numba.vectors import (
    ELEMENTS,
    INT32,
    VOID,
    Literal,
    Place,
    call_intrinsic,
    filled,
    vector_type,
)
from recir.kernel.values import BOOL, I32

_LINE = 64  # bytes in a cache line


def lanes_between(builder: Builder, first: int, lanes: int, start: Value, stop: Value) -> Value:
    """Which of the lanes numbered from `first` are in `start <= lane < stop`."""
    numbers = vectors.integers(range(first, first + lanes))
    low, high = (
        vectors.broadcast(builder, vectors.single(builder, builder.trunc(n, INT32)), lanes)
        for n in (start, stop)
    )
    return builder.and_(
        builder.icmp_signed(">=", numbers, low), builder.icmp_signed("<", numbers, high)
    )


def load(builder: Builder, at: Place, first: int, lanes: int, mask: Value | None) -> Value:
    """The elements as they are stored. Lanes outside `mask` are 0, and touch no memory."""
    kind, pointer = vector_type(at.element, lanes), vectors.advance(builder, at.pointer, first)
    if mask is None:
        return vectors.written(builder, kind, f"load {kind}, {{}}, align 1", pointer)
    name = f"llvm.masked.load.{vectors.suffix(kind)}.p0"
    pointer = builder.bitcast(pointer, kind.as_pointer())
    return call_intrinsic(builder, name, kind, pointer, INT32(1), mask, filled(at.element, lanes))


def spread(builder: Builder, target: Target, at: Place, lanes: int) -> Value:
    """One element in every lane, by a load for each register that LLVM does not merge."""
    kind, size = ELEMENTS[at.element], min(lanes, target.vector_width)
    template = f"load volatile {kind}, {{}}, align {at.element.bytes}"
    loads = (vectors.written(builder, kind, template, at.pointer) for _ in range(0, lanes, size))
    return vectors.joined(
        builder, [vectors.broadcast(builder, vectors.single(builder, x), size) for x in loads]
    )


def gather(builder: Builder, at: Place, offsets: Value, mask: Value) -> Value:
    """A lane outside the mask loads a zero of our own, which spares a branch for each."""
    lanes, element = offsets.type.count, ELEMENTS[at.element]
    kind, pointers = vector_type(at.element, lanes), ir.VectorType(element.as_pointer(), lanes)
    template = f"getelementptr {element}, {{}}, {{}}"
    zero = lanewise.constants(builder.module, element, [0])
    wanted = vectors.written(builder, pointers, template, at.pointer, offsets)
    harmless = vectors.written(builder, pointers, template, zero, filled(I32, lanes))
    name = f"llvm.masked.gather.{vectors.suffix(kind)}.v{lanes}p0"
    places, everywhere = builder.select(mask, wanted, harmless), filled(BOOL, lanes, 1)
    return call_intrinsic(
        builder, name, kind, places, INT32(1), everywhere, Literal(kind, "poison")
    )


def store(builder: Builder, at: Place, first: int, value: Value, mask: Value | None) -> None:
    pointer = vectors.advance(builder, at.pointer, first)
    if mask is None:
        vectors.written(builder, VOID, "store {}, {}, align 1", value, pointer)
    else:
        name = f"llvm.masked.store.{vectors.suffix(value.type)}.p0"
        pointer = builder.bitcast(pointer, value.type.as_pointer())
        call_intrinsic(builder, name, VOID, value, pointer, INT32(1), mask)


def store_between(
    builder: Builder, at: Place, first: int, value: Value, start: int, stop: int
) -> None:
    """Stores the lanes in `start <= lane < stop`, numbered from `first`, with no mask."""
    start, stop = max(0, start - first), min(value.type.count, stop - first)
    while start < stop:
        size = 1 << (stop - start).bit_length() - 1
        piece = vectors.shuffle(builder, value, value, range(start, start + size))
        store(builder, at, first + start, piece, None)
        start += size


def prefetch(builder: Builder, at: Place, elements: int) -> None:
    start = builder.bitcast(at.pointer, ir.IntType(8).as_pointer())
    read, keep, data = INT32(0), INT32(3), INT32(1)
    for first in range(0, elements * at.element.bytes, _LINE):
        line = vectors.advance(builder, start, first)
        call_intrinsic(builder, "llvm.prefetch.p0", VOID, line, read, keep, data)
