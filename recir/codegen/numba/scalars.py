"""The terms of an `Int` in LLVM IR. Each function takes a builder and int64 values."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value

from recir.codegen.numba.vectors import INT


def is_true(builder: Builder, test: Value) -> Value:
    return builder.icmp_signed("!=", test, INT(0))


def _shift_of(divisor: Value) -> int | None:
    is_power = isinstance(divisor, ir.Constant) and divisor.constant.bit_count() == 1
    return divisor.constant.bit_length() - 1 if is_power else None


def _divide(builder: Builder, a: Value, b: Value) -> Value:
    if (shift := _shift_of(b)) is not None:
        return builder.ashr(a, INT(shift))
    # Below 0, the floor is the complement of the complement's quotient.
    sign = builder.ashr(a, INT(63))
    return builder.xor(builder.udiv(builder.xor(a, sign), b), sign)


def _remainder(builder: Builder, a: Value, b: Value) -> Value:
    if _shift_of(b) is not None:
        return builder.and_(a, INT(b.constant - 1))
    return builder.sub(a, builder.mul(_divide(builder, a, b), b))


TERMS: dict[str, Callable[..., Value]] = {
    "mul": lambda builder, a, b: builder.mul(a, b, flags=["nsw"]),
    "div": _divide,
    "mod": _remainder,
    "min": lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b),
    "max": lambda builder, a, b: builder.select(builder.icmp_signed(">", a, b), a, b),
    "less": lambda builder, a, b: builder.zext(builder.icmp_signed("<", a, b), INT),
    "equal": lambda builder, a, b: builder.zext(builder.icmp_signed("==", a, b), INT),
    "inside": lambda builder, a, b: builder.zext(builder.icmp_unsigned("<", a, b), INT),
    "select": lambda builder, test, a, b: builder.select(is_true(builder, test), a, b),
}
