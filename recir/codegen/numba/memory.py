"""Loads and stores of one piece of a vector in LLVM IR."""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value

from recir.codegen.numba import lanewise, vectors
from recir.codegen.numba.target import Target
from recir.codegen.numba.vectors import (
    ELEMENTS,
    INT32,
    VOID,
    Literal,
    TypedPointer,
    call_intrinsic,
    filled,
    vector_type,
)
from recir.compiler.kernel.values import BOOL, I32

_LINE = 64  # bytes in a cache line


def _lanes_between(builder: Builder, first: int, lanes: int, start: Value, stop: Value) -> Value:
    """Which of the lanes numbered from `first` are in `start <= lane < stop`."""
    numbers = vectors.integers(range(first, first + lanes))
    low, high = (
        vectors.broadcast(builder, vectors.single(builder, builder.trunc(n, INT32)), lanes)
        for n in (start, stop)
    )
    return builder.and_(
        builder.icmp_signed(">=", numbers, low), builder.icmp_signed("<", numbers, high)
    )


def load(builder: Builder, at: TypedPointer, first: int, lanes: int) -> Value:
    """The elements as they are stored."""
    kind, pointer = vector_type(at.element, lanes), vectors.advance(builder, at.pointer, first)
    return vectors.written(builder, kind, f"load {kind}, {{}}, align 1", pointer)


def load_part(
    builder: Builder,
    target: Target,
    at: TypedPointer,
    first: int,
    lanes: int,
    start: Value,
    stop: Value,
) -> Value:
    """The lanes outside `start <= lane < stop` are 0, and touch no memory.

    Where LLVM splits a wide load and finds a register's mask empty, its x86 back end may load that
    register whole, or abort. So each has its own load, unless none can be empty.
    """
    size, parts = min(lanes, target.vector_width), []
    is_known = isinstance(start, ir.Constant) and isinstance(stop, ir.Constant)
    if is_known and start.constant < first + size and stop.constant > first + lanes - size:
        size = lanes  # LLVM would take joined registers apart lane by lane
    kind, zeros = vector_type(at.element, size), filled(at.element, size)
    name = f"llvm.masked.load.{vectors.suffix(kind)}.p0"
    for lane in range(first, first + lanes, size):
        pointer = builder.bitcast(vectors.advance(builder, at.pointer, lane), kind.as_pointer())
        mask = _lanes_between(builder, lane, size, start, stop)
        parts.append(call_intrinsic(builder, name, kind, pointer, INT32(1), mask, zeros))
    return vectors.joined(builder, parts)


def gather(builder: Builder, at: TypedPointer, offsets: Value, mask: Value) -> Value:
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


def store(builder: Builder, at: TypedPointer, first: int, value: Value) -> None:
    pointer = vectors.advance(builder, at.pointer, first)
    vectors.written(builder, VOID, "store {}, {}, align 1", value, pointer)


def store_part(
    builder: Builder,
    target: Target,
    at: TypedPointer,
    first: int,
    value: Value,
    start: Value,
    stop: Value,
) -> None:
    """Stores the lanes in `start <= lane < stop`, which are numbered from `first`."""
    lanes = value.type.count

    def piece(lane: int, size: int) -> Value:
        return vectors.picked(builder, [value], range(lane - first, lane - first + size))

    is_known = isinstance(start, ir.Constant) and isinstance(stop, ir.Constant)
    if is_known and not target.stores_masked:
        low, high = max(first, start.constant), min(first + lanes, stop.constant)
        for offset, size in vectors.spans(max(0, high - low)):
            store(builder, at, low + offset, piece(low + offset, size))
        return
    size = min(lanes, target.vector_width)
    for lane in range(first, first + lanes, size):
        part, mask = piece(lane, size), _lanes_between(builder, lane, size, start, stop)
        name = f"llvm.masked.store.{vectors.suffix(part.type)}.p0"
        pointer = builder.bitcast(
            vectors.advance(builder, at.pointer, lane), part.type.as_pointer()
        )
        call_intrinsic(builder, name, VOID, part, pointer, INT32(1), mask)


def prefetch(builder: Builder, at: TypedPointer, elements: int) -> None:
    start = builder.bitcast(at.pointer, ir.IntType(8).as_pointer())
    read, keep, data = INT32(0), INT32(3), INT32(1)
    for first in range(0, elements * at.element.bytes, _LINE):
        line = vectors.advance(builder, start, first)
        call_intrinsic(builder, "llvm.prefetch.p0", VOID, line, read, keep, data)
