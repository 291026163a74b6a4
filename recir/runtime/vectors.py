"""Vectors in LLVM IR.

LLVM keeps a vector in registers only if its length is a power of two, so a vector of any length is
a list of such pieces, longest first: 80 lanes are 64 and 16.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

FLOAT, INT, INT32, BIT = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.IntType(1)
POINTER = ir.PointerType(FLOAT)

Pieces = list[ir.Value]


def piece_sizes(lanes: int) -> list[int]:
    return [1 << bit for bit in reversed(range(lanes.bit_length())) if lanes >> bit & 1]


def spans(lanes: int) -> Iterator[tuple[int, int]]:
    """The first lane and the length of each piece."""
    start = 0
    for size in piece_sizes(lanes):
        yield start, size
        start += size


def vector_type(lanes: int, element: ir.Type = FLOAT) -> ir.VectorType:
    return ir.VectorType(element, lanes)


def filled(lanes: int, number: float) -> ir.Constant:
    return ir.Constant(vector_type(lanes), [number] * lanes if number else None)


def integers(numbers: Sequence[int]) -> ir.Constant:
    return ir.Constant(vector_type(len(numbers), INT32), list(numbers))


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, picks: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, integers(picks))


def single(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    return builder.insert_element(ir.Constant(vector_type(1, scalar.type), None), scalar, INT32(0))


def broadcast(builder: ir.IRBuilder, one: ir.Value, lanes: int) -> ir.Value:
    """From a vector of one lane."""
    return builder.shuffle_vector(one, one, ir.Constant(vector_type(lanes, INT32), None))


def concatenate(builder: ir.IRBuilder, parts: Pieces) -> ir.Value:
    """A power of two of equal vectors."""
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [shuffle(builder, a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def lanes_between(
    builder: ir.IRBuilder, first: int, lanes: int, start: ir.Value, stop: ir.Value
) -> ir.Value:
    """Which of the lanes numbered from `first` are in `start <= lane < stop`."""
    numbers = integers(range(first, first + lanes))
    low, high = (
        broadcast(builder, single(builder, builder.trunc(n, INT32)), lanes) for n in (start, stop)
    )
    return builder.and_(
        builder.icmp_signed(">=", numbers, low), builder.icmp_signed("<", numbers, high)
    )


def call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(
            builder.module, ir.FunctionType(result, [a.type for a in args]), name
        )
    return builder.call(function, args)


def call_helper(
    builder: ir.IRBuilder,
    name: str,
    result: ir.Type,
    args: Sequence[ir.Value],
    define: Callable[..., ir.Value | None],
    inline: bool = True,
) -> ir.Value:
    """Calls a function of this module, which `define(builder, *args)` writes the first time."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(
            builder.module, ir.FunctionType(result, [a.type for a in args]), name
        )
        function.linkage = "internal"
        function.attributes.add("alwaysinline" if inline else "noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        value = define(inner, *function.args)
        inner.ret_void() if value is None else inner.ret(value)
    return builder.call(function, args)


def advance(builder: ir.IRBuilder, pointer: ir.Value, by: ir.Value | int) -> ir.Value:
    return builder.gep(pointer, [INT(by) if isinstance(by, int) else by])


def load(
    builder: ir.IRBuilder, pointer: ir.Value, lanes: int, mask: ir.Value | None = None
) -> ir.Value:
    """Lanes outside `mask` are +0, and their memory is not touched."""
    kind = vector_type(lanes)
    pointer = builder.bitcast(pointer, kind.as_pointer())
    if mask is None:
        return builder.load(pointer, align=4)
    name = f"llvm.masked.load.v{lanes}f32.p0"
    return call_intrinsic(builder, name, kind, pointer, INT32(4), mask, filled(lanes, 0))


class _VolatileLoad(ir.LoadInstr):
    def descr(self, buf: list[str]) -> None:
        plain: list[str] = []
        super().descr(plain)
        buf.append("".join(plain).replace("load", "load volatile", 1))


def load_apart(builder: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    """One element in every lane, by a load that LLVM does not merge with another."""
    element = _VolatileLoad(builder.block, pointer)
    element.align = 4
    builder._insert(element)
    return broadcast(builder, single(builder, element), lanes)


def store(
    builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, mask: ir.Value | None = None
) -> None:
    pointer = builder.bitcast(pointer, value.type.as_pointer())
    if mask is None:
        builder.store(value, pointer, align=4)
    else:
        name = f"llvm.masked.store.v{value.type.count}f32.p0"
        call_intrinsic(builder, name, ir.VoidType(), value, pointer, INT32(4), mask)


def load_first(builder: ir.IRBuilder, pointer: ir.Value, count: int) -> ir.Value:
    """`count` elements, in a vector whose length is the next power of two."""
    lanes = 1 << (count - 1).bit_length()
    return load(builder, pointer, lanes, lanes_between(builder, 0, lanes, INT(0), INT(count)))


def every_nth(
    builder: ir.IRBuilder, dense: ir.Value, first: int, stride: int, lanes: int
) -> ir.Value:
    """Lanes past the end repeat the last element."""
    picks = [min(first + lane * stride, dense.type.count - 1) for lane in range(lanes)]
    return shuffle(builder, dense, dense, picks)


def least(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)
