"""The op's primitives on vectors. With no fast-math flag, nothing is fused or reordered."""

from __future__ import annotations

import operator
from collections.abc import Callable
from weakref import WeakKeyDictionary

from llvmlite import ir

from recir.runtime import vectors
from recir.runtime.dialect import elementwise
from recir.runtime.elementary import FUNCTIONS
from recir.runtime.target import host

_MOST_INLINED = 64  # calls of exp and its kin in a kernel; more would take long to compile
_calls: WeakKeyDictionary[ir.Module, int] = WeakKeyDictionary()

elementwise(ir.IRBuilder.fadd, operator.add, operator.iadd)
elementwise(ir.IRBuilder.fsub, operator.sub)
elementwise(ir.IRBuilder.fmul, operator.mul)
elementwise(ir.IRBuilder.fdiv, operator.truediv)
elementwise(ir.IRBuilder.fneg, operator.neg)


def _like(value: ir.Value, number: float) -> ir.Value:
    return vectors.filled(value.type.count, number)


def _elementary(name: str) -> Callable[..., ir.Value]:
    def define(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        return FUNCTIONS[name](builder, host().features, *args)

    def lower(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        kind = args[0].type
        calls = _calls[builder.module] = _calls.get(builder.module, 0) + 1
        inline = calls <= _MOST_INLINED
        helper = f"elementary.{name}.{kind.count}.{inline}"
        return vectors.call_helper(builder, helper, kind, args, define, inline)

    lower.__name__ = name
    return lower


exp, log, tanh, erf, power = (
    elementwise(_elementary(n)) for n in ("exp", "log", "tanh", "erf", "pow")
)


@elementwise
def sigmoid(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    one = _like(x, 1)
    return builder.fdiv(one, builder.fadd(one, _elementary("exp")(builder, builder.fneg(x))))


@elementwise
def sqrt(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return vectors.call_intrinsic(builder, f"llvm.sqrt.v{x.type.count}f32", x.type, x)


@elementwise
def absolute(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return vectors.call_intrinsic(builder, f"llvm.fabs.v{x.type.count}f32", x.type, x)


@elementwise
def relu(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", x, _like(x, 0)), x, _like(x, 0))


@elementwise
def where(builder: ir.IRBuilder, test: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", test, _like(test, 0)), a, b)


@elementwise
def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">=", a, b), a, b)


@elementwise
def minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<=", a, b), a, b)


@elementwise
def gate(builder: ir.IRBuilder, test: ir.Value, x: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("==", test, _like(x, 0)), _like(x, 0), x)


@elementwise
def atleast(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">=", a, b), _like(a, 1), _like(a, 0))
