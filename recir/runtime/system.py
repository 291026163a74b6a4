"""The primitives of the launcher, which works on raw memory and on the floating-point mode."""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba.core import cgutils, types

from recir.runtime import vectors
from recir.runtime.dialect import primitive
from recir.runtime.target import host
from recir.runtime.vectors import INT, INT32


@primitive(types.int64)
def word(builder: Builder, address: Value, number: Value) -> Value:
    """The int64 at `address + 8 * number`."""
    return builder.load(builder.gep(builder.inttoptr(address, INT.as_pointer()), [number]))


@primitive()
def set_word(builder: Builder, address: Value, number: Value, value: Value) -> None:
    builder.store(value, builder.gep(builder.inttoptr(address, INT.as_pointer()), [number]))


@primitive(types.int64)
def c_int(builder: Builder, address: Value) -> Value:
    return builder.sext(builder.load(builder.inttoptr(address, INT32.as_pointer())), INT)


@primitive(types.int64)
def stack(builder: Builder, words: Value) -> Value:
    return builder.ptrtoint(builder.alloca(INT, words), INT)


@primitive(types.int64)
def call(builder: Builder, function: Value, argument: Value) -> Value:
    return builder.call(
        builder.inttoptr(function, ir.FunctionType(INT, [INT]).as_pointer()), [argument]
    )


@primitive(types.int64)
def float_mode(builder: Builder) -> Value:
    """The register that holds the rounding mode and flush-to-zero."""
    if not host().is_x86:
        return vectors.call_intrinsic(builder, "llvm.aarch64.get.fpcr", INT)
    slot = cgutils.alloca_once(builder, INT32)
    vectors.call_intrinsic(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    return builder.zext(builder.load(slot), INT)


@primitive()
def set_float_mode(builder: Builder, mode: Value) -> None:
    if host().is_x86:
        slot = cgutils.alloca_once_value(builder, builder.trunc(mode, INT32))
        vectors.call_intrinsic(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    else:
        vectors.call_intrinsic(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
