"""The primitives of `driver` and `sharing`, besides those of the launcher."""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import Value
from numba.core import types

from recir.codegen.numba.extension import Site, primitive
from recir.codegen.numba.vectors import INT, INT32, VOID, call_intrinsic


@primitive(types.int64)
def is_set(site: Site, flags: Value, number: Value) -> Value:
    """1 if the byte at `flags + number` is not 0."""
    builder, byte = site.builder, ir.IntType(8)
    value = builder.load(builder.gep(builder.inttoptr(flags, byte.as_pointer()), [number]))
    return builder.zext(builder.icmp_unsigned("!=", value, byte(0)), INT)


@primitive(types.int64)
def eight_bytes(site: Site, address: Value) -> Value:
    """An int64 that need not be aligned."""
    return site.builder.load(site.builder.inttoptr(address, INT.as_pointer()), align=1)


@primitive(types.int64)
def zero_bytes(site: Site, eight: Value, step: Value) -> Value:
    """How many of eight bytes are 0, from the first on, or from the last if `step` is negative."""
    builder, never = site.builder, ir.IntType(1)(0)
    upwards = builder.icmp_signed(">", step, INT(0))
    bits = builder.select(upwards, builder.cttz(eight, never), builder.ctlz(eight, never))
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
def call_with(site: Site, function: Value, *arguments: Value) -> None:
    kind = ir.FunctionType(INT, [INT] * len(arguments)).as_pointer()
    site.builder.call(site.builder.inttoptr(function, kind), arguments)


def _word(site: Site, address: Value, number: Value) -> Value:
    return site.builder.gep(site.builder.inttoptr(address, INT.as_pointer()), [number])


@primitive(types.int64)
def atomic_load(site: Site, address: Value, number: Value) -> Value:
    return site.builder.load_atomic(_word(site, address, number), "acquire", 8)


@primitive()
def atomic_store(site: Site, address: Value, number: Value, value: Value) -> None:
    site.builder.store_atomic(value, _word(site, address, number), "release", 8)


@primitive()
def atomic_add(site: Site, address: Value, number: Value, value: Value) -> None:
    site.builder.atomic_rmw("add", _word(site, address, number), value, "acq_rel")


@primitive(types.int64)
def replace_if(site: Site, address: Value, number: Value, expected: Value, value: Value) -> Value:
    """1 if the word was `expected`, and so has become `value`."""
    builder = site.builder
    found = builder.cmpxchg(_word(site, address, number), expected, value, "acq_rel", "acquire")
    return builder.zext(builder.extract_value(found, 1), INT)


@primitive()
def pause(site: Site) -> None:
    """Idles for some tens of cycles. ARM's `yield` takes none, so a spin would be too short."""
    if site.emitter.target.is_x86:
        call_intrinsic(site.builder, "llvm.x86.sse2.pause", VOID)
    else:
        call_intrinsic(site.builder, "llvm.aarch64.isb", VOID, INT32(15))


@primitive()
def yield_core(site: Site) -> None:
    name = "SwitchToThread" if site.emitter.target.is_windows else "sched_yield"
    call_intrinsic(site.builder, name, INT32)
