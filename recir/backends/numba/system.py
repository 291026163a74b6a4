"""The primitives of the launcher, which works on raw memory and on the floating-point mode."""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import Value
from numba.core import cgutils, types

from recir.backends.numba import scalars, vectors
from recir.backends.numba.dialect import Site, primitive
from recir.backends.numba.target import Target
from recir.backends.numba.vectors import INT, INT32


@primitive(types.int64)
def word(site: Site, address: Value, number: Value) -> Value:
    """The int64 at `address + 8 * number`."""
    builder = site.builder
    return builder.load(builder.gep(builder.inttoptr(address, INT.as_pointer()), [number]))


@primitive()
def set_word(site: Site, address: Value, number: Value, value: Value) -> None:
    builder = site.builder
    builder.store(value, builder.gep(builder.inttoptr(address, INT.as_pointer()), [number]))


@primitive(types.int64)
def c_int(site: Site, address: Value) -> Value:
    builder = site.builder
    return builder.sext(builder.load(builder.inttoptr(address, INT32.as_pointer())), INT)


@primitive(types.int64)
def stack(site: Site, words: Value) -> Value:
    builder = site.builder
    return builder.ptrtoint(builder.alloca(INT, words), INT)


@primitive(types.int64)
def call(site: Site, function: Value, argument: Value) -> Value:
    """A function at address 0 gives back its argument."""
    builder, before = site.builder, site.builder.block
    with builder.if_then(scalars.is_true(builder, function), likely=True):
        callee = builder.inttoptr(function, ir.FunctionType(INT, [INT]).as_pointer())
        returned, inside = builder.call(callee, [argument]), builder.block
    result = builder.phi(INT)
    result.add_incoming(argument, before)
    result.add_incoming(returned, inside)
    return result


@primitive(types.int64)
def float_mode(site: Site) -> Value:
    return read_float_mode(site.builder, site.emitter.target)


def read_float_mode(builder: ir.IRBuilder, target: Target) -> Value:
    """The register that holds the rounding mode and flush-to-zero."""
    if not target.is_x86:
        return vectors.call_intrinsic(builder, "llvm.aarch64.get.fpcr", INT)
    slot = cgutils.alloca_once(builder, INT32)
    vectors.call_intrinsic(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    return builder.zext(builder.load(slot), INT)


@primitive()
def set_float_mode(site: Site, mode: Value) -> None:
    builder = site.builder
    if site.emitter.target.is_x86:
        slot = cgutils.alloca_once_value(builder, builder.trunc(mode, INT32))
        vectors.call_intrinsic(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    else:
        vectors.call_intrinsic(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)


@primitive(types.int64)
def least(site: Site, a: Value, b: Value) -> Value:
    return scalars.TERMS["min"](site.builder, a, b)
