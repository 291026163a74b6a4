"""The walker's primitives, besides those of the launcher."""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import Value
from numba.core import types

from recir.backends.numba.dialect import Site, primitive
from recir.backends.numba.vectors import INT, INT32


@primitive(types.int64)
def is_set(site: Site, flags: Value, number: Value) -> Value:
    """1 if the byte at `flags + number` is not 0."""
    builder, byte = site.builder, ir.IntType(8)
    value = builder.load(builder.gep(builder.inttoptr(flags, byte.as_pointer()), [number]))
    return builder.zext(builder.icmp_unsigned("!=", value, byte(0)), INT)


@primitive(types.int64)
def equal_bytes(site: Site, address: Value, pattern: Value, step: Value) -> Value:
    """How many of eight bytes match, from the first on, or from the last if `step` is negative."""
    builder, never = site.builder, ir.IntType(1)(0)
    unlike = builder.xor(
        builder.load(builder.inttoptr(address, INT.as_pointer()), align=1), pattern
    )
    upwards = builder.icmp_signed(">", step, INT(0))
    bits = builder.select(upwards, builder.cttz(unlike, never), builder.ctlz(unlike, never))
    return builder.lshr(bits, INT(3))


@primitive()
def move_float(site: Site, target: Value, source: Value) -> None:
    builder, pointer = site.builder, INT32.as_pointer()
    builder.store(
        builder.load(builder.inttoptr(source, pointer)), builder.inttoptr(target, pointer)
    )


@primitive()
def move_reversed(site: Site, target: Value, source: Value) -> None:
    """Eight floats, last first."""
    builder, eight = site.builder, ir.VectorType(INT32, 8)
    floats = builder.load(builder.inttoptr(source, eight.as_pointer()), align=4)
    floats = builder.shuffle_vector(floats, floats, ir.Constant(eight, list(range(7, -1, -1))))
    builder.store(floats, builder.inttoptr(target, eight.as_pointer()), align=4)


@primitive()
def call_with(site: Site, function: Value, first: Value, second: Value, third: Value) -> None:
    kind = ir.FunctionType(INT, [INT] * 3).as_pointer()
    site.builder.call(site.builder.inttoptr(function, kind), [first, second, third])
