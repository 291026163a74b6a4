"""The primitives of the launcher, which works on raw memory and on the floating-point mode."""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import Value
from numba.core import cgutils, types

from recir.codegen.numba import scalars, vectors
from recir.codegen.numba.extension import Site, primitive
from recir.codegen.numba.target import Target
from recir.codegen.numba.vectors import FLOAT, INT, INT32

_SCAN_LANES = 32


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


@primitive(types.int64)
def any_outside(site: Site, address: Value, size: Value, bounds: Value) -> Value:
    """1 if some float in `size` bytes is below the first float at `bounds`, or above the second."""
    builder, found, done = site.builder, ir.IntType(1)(0), INT(0)
    limits = builder.inttoptr(bounds, FLOAT.as_pointer())
    for lanes in (_SCAN_LANES, 1):
        kind, step = ir.VectorType(FLOAT, lanes), INT(4 * lanes)
        starts = {}
        for number, test in enumerate("<>"):
            limit = builder.load(builder.gep(limits, [INT(number)]))
            one = builder.insert_element(kind(None), limit, INT32(0))
            starts[test] = builder.shuffle_vector(one, one, ir.VectorType(INT32, lanes)(None))
        extremes = {test: cgutils.alloca_once_value(builder, v) for test, v in starts.items()}
        trips = builder.udiv(builder.sub(size, done), step)
        with cgutils.for_range(builder, trips) as loop:
            at = builder.add(builder.add(address, done), builder.mul(loop.index, step))
            values = builder.load(builder.inttoptr(at, kind.as_pointer()), align=4)
            for test, extreme in extremes.items():
                held = builder.load(extreme)
                beyond = builder.fcmp_ordered(test, values, held)
                builder.store(builder.select(beyond, values, held), extreme)
        done = builder.add(done, builder.mul(trips, step))
        for test, extreme in extremes.items():
            moved = builder.fcmp_ordered(test, builder.load(extreme), starts[test])
            bits = builder.bitcast(moved, ir.IntType(lanes))
            found = builder.or_(found, cgutils.is_not_null(builder, bits))
    return builder.zext(found, INT)


@primitive(types.int64)
def claim(site: Site, lock: Value) -> Value:
    return site.builder.zext(claim_lock(site.builder, lock), INT)


@primitive()
def release(site: Site, lock: Value) -> None:
    release_lock(site.builder, lock)


def claim_lock(builder: ir.IRBuilder, lock: Value) -> Value:
    """Makes the first of a lock's counts odd, and gives true, if both were even."""
    ours = builder.inttoptr(lock, INT.as_pointer())
    even = builder.and_(builder.load_atomic(ours, "monotonic", 8), INT(-2))
    exchanged = builder.cmpxchg(ours, even, builder.add(even, INT(1)), "seq_cst", "monotonic")
    theirs = builder.load_atomic(builder.gep(ours, [INT(1)]), "seq_cst", 8)
    claimed, is_held = builder.extract_value(exchanged, 1), builder.trunc(theirs, ir.IntType(1))
    with builder.if_then(builder.and_(claimed, is_held), likely=False):
        builder.store_atomic(even, ours, "release", 8)
    return builder.and_(claimed, builder.not_(is_held))


def release_lock(builder: ir.IRBuilder, lock: Value) -> None:
    ours = builder.inttoptr(lock, INT.as_pointer())
    odd = builder.load_atomic(ours, "monotonic", 8)
    builder.store_atomic(builder.add(odd, INT(1)), ours, "release", 8)
