"""Ops on one piece of a vector in LLVM IR. With no fast-math flag, none is fused or moved."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value

from recir.codegen.numba import vectors
from recir.codegen.numba.target import Target
from recir.codegen.numba.vectors import FLOAT, INT32, call_intrinsic, filled, vector_type
from recir.compiler.kernel.values import BOOL, F32, I32, Element

_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTEGER_OPS = {"div": "sdiv", "and": "and_", "or": "or_", "shr": "ashr"}
_RELATIONS = {"lt": "<", "le": "<=", "eq": "=="}
_PAIR_SUMS = {  # by the lanes of the result
    4: ("sse2", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddw.d.512"),
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "fence": "arithmetic.fence"}


def apply(builder: Builder, op: str, given: Element, made: Element, *args: Value) -> Value:
    """Writes a lanewise op. `given` is the element of the last operand, `made` of the result."""
    last = args[-1]
    if op in _RELATIONS:
        compare = builder.fcmp_ordered if given.is_float else builder.icmp_signed
        return compare(_RELATIONS[op], *args)
    if op == "fence" and isinstance(last, vectors.Literal):
        return last  # a constant that a math function was given
    if op in _INTRINSICS:
        name = f"llvm.{_INTRINSICS[op]}.{vectors.suffix(last.type)}"
        return call_intrinsic(builder, name, last.type, last)
    if op == "not":
        return builder.xor(last, filled(given, last.type.count, -1))
    if op == "convert":
        return _convert(builder, given, made, last)
    if op == "bitcast":
        return builder.bitcast(last, vector_type(made, last.type.count))
    if op == "copy":
        return last
    return getattr(builder, (_FLOAT_OPS if given.is_float else _INTEGER_OPS).get(op, op))(*args)


def _convert(builder: Builder, given: Element, made: Element, x: Value) -> Value:
    if made is BOOL:
        compare = builder.fcmp_unordered if given.is_float else builder.icmp_signed
        return compare("!=", x, filled(given, x.type.count))
    widens = made.bytes > given.bytes
    if given.is_float:
        name = "fptosi" if not made.is_float else "fpext" if widens else "fptrunc"
    elif given is BOOL:
        name = "uitofp" if made.is_float else "zext"
    else:
        name = "sitofp" if made.is_float else "sext" if widens else "trunc"
    return getattr(builder, name)(x, vector_type(made, x.type.count))


def all_lanes(builder: Builder, masks: Sequence[Value]) -> Value:
    result = None
    for mask in masks:
        bits = ir.IntType(mask.type.count)
        holds = builder.icmp_signed("==", builder.bitcast(mask, bits), bits(-1))
        result = holds if result is None else builder.and_(result, holds)
    return vectors.single(builder, result)


def look_up(builder: Builder, target: Target, table: Sequence[float], index: Value) -> Value:
    """x86 has instructions for it, which LLVM only takes one register at a time."""
    count, features = index.type.count, target.features
    width = 16 if "avx512f" in features and count >= 16 else 8 * ("avx2" in features)
    if not 0 < width <= count:
        return _load_each(builder, table, builder.and_(index, filled(I32, count, 15)))

    def permute(name: str, entries: Sequence[float], part: Value) -> Value:
        return call_intrinsic(builder, name, vector_type(F32, width), vectors.floats(entries), part)

    def in_register(part: Value) -> Value:
        if width == 16:
            return permute("llvm.x86.avx512.permvar.sf.512", table, part)
        low, high = (permute("llvm.x86.avx2.permps", h, part) for h in (table[:8], table[8:]))
        is_high = builder.icmp_signed("<", builder.shl(part, filled(I32, 8, 28)), filled(I32, 8))
        return builder.select(is_high, high, low)

    parts = (vectors.picked(builder, [index], range(k, k + width)) for k in range(0, count, width))
    return vectors.joined(builder, [in_register(part) for part in parts])


def dot(builder: Builder, target: Target, codes: Value, even: Value, odd: Value) -> Value:
    halves = ir.VectorType(ir.IntType(16), 2 * codes.type.count)
    pairs = builder.bitcast(codes, halves)
    low, high = builder.and_(pairs, halves(255)), builder.lshr(pairs, halves(8))
    sides = ((x, builder.bitcast(y, halves)) for x, y in ((low, even), (high, odd)))
    return builder.add(*(_pair_sums(builder, target, x, y) for x, y in sides))


def _pair_sums(builder: Builder, target: Target, x: Value, y: Value) -> Value:
    """Multiplies 16-bit lanes and adds neighbours. LLVM finds x86's instruction only at times."""
    count = x.type.count // 2
    able = (n for n, (feature, _) in _PAIR_SUMS.items() if feature in target.features | {"sse2"})
    width = max((n for n in able if n <= count and target.is_x86), default=0)
    if not width:
        products = builder.mul(*(builder.sext(v, vector_type(I32, 2 * count)) for v in (x, y)))
        sides = range(0, 2 * count, 2), range(1, 2 * count, 2)
        return builder.add(*(vectors.picked(builder, [products], lanes) for lanes in sides))
    name, kind = f"llvm.x86.{_PAIR_SUMS[width][1]}", vector_type(I32, width)
    registers = (range(first, first + 2 * width) for first in range(0, 2 * count, 2 * width))
    pairs = ([vectors.shuffle(builder, v, v, lanes) for v in (x, y)] for lanes in registers)
    return vectors.joined(builder, [call_intrinsic(builder, name, kind, *xy) for xy in pairs])


def constants(module: ir.Module, kind: ir.Type, numbers: Sequence[float]) -> Value:
    """A pointer to read-only memory that holds them."""
    contents = ir.Constant(ir.ArrayType(kind, len(numbers)), list(numbers))
    stored = ir.GlobalVariable(module, contents.type, module.get_unique_name("table"))
    stored.initializer, stored.global_constant, stored.linkage = contents, True, "private"
    return stored.bitcast(kind.as_pointer())


def _load_each(builder: Builder, table: Sequence[float], index: Value) -> Value:
    stored = constants(builder.module, FLOAT, table)
    result = filled(F32, index.type.count)
    for lane in map(INT32, range(index.type.count)):
        entry = builder.gep(stored, [builder.extract_element(index, lane)])
        result = builder.insert_element(result, builder.load(entry), lane)
    return result
