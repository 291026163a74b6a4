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
def eight_bytes(site: Site, address: Value) -> Value:
    return site.builder.load(site.builder.inttoptr(address, INT.as_pointer()), align=1)


@primitive()
def move_float(site: Site, target: Value, source: Value) -> None:
    builder, pointer = site.builder, INT32.as_pointer()
    builder.store(
        builder.load(builder.inttoptr(source, pointer)), builder.inttoptr(target, pointer)
    )


@primitive()
def call_with(site: Site, function: Value, first: Value, second: Value, third: Value) -> None:
    kind = ir.FunctionType(INT, [INT] * 3).as_pointer()
    site.builder.call(site.builder.inttoptr(function, kind), [first, second, third])
