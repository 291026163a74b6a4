"""An LLVM vector with Python's operators, so that a formula reads as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

F32, F64 = ir.FloatType(), ir.DoubleType()
I32, I64 = ir.IntType(32), ir.IntType(64)


class _Splat(ir.Value):
    """A constant in every lane. llvmlite's own would spell out each lane for LLVM to parse."""

    def __init__(self, vector: ir.VectorType, number: float) -> None:
        self.type, self._element = vector, ir.Constant(vector.element, number)

    def get_reference(self) -> str:
        return f"splat ({self._element})"


@dataclass(frozen=True, eq=False)
class Lanes:
    """A vector of floats, signed integers or truths. Each operator emits one instruction.

    A Python number as an operand is rounded to the element type. Comparisons are false on NaN.
    """

    builder: ir.IRBuilder
    features: frozenset[str]
    value: ir.Value

    @property
    def count(self) -> int:
        return self.value.type.count

    @property
    def element(self) -> ir.Type:
        return self.value.type.element

    def wrap(self, value: ir.Value) -> Lanes:
        return Lanes(self.builder, self.features, value)

    def like(self, operand: Lanes | float) -> Lanes:
        """The operand itself, or a number in every lane of a vector of this type."""
        if isinstance(operand, Lanes):
            return operand
        return self.wrap(_Splat(self.value.type, operand))

    def convert(self, instruction: str, element: ir.Type) -> Lanes:
        target = ir.VectorType(element, self.count)
        return self.wrap(getattr(self.builder, instruction)(self.value, target))

    def bits(self) -> Lanes:
        return self.convert("bitcast", I32 if self.element == F32 else I64)

    def as_float(self) -> Lanes:
        return self.convert("bitcast", F32 if self.element == I32 else F64)

    def _binary(self, instruction: str, other: Lanes | float) -> Lanes:
        prefix = "" if isinstance(self.element, ir.IntType) else "f"
        emit = getattr(self.builder, prefix + instruction)
        return self.wrap(emit(self.value, self.like(other).value))

    def _compare(self, relation: str, other: Lanes | float) -> Lanes:
        integer = isinstance(self.element, ir.IntType)
        emit = self.builder.icmp_signed if integer else self.builder.fcmp_ordered
        return self.wrap(emit(relation, self.value, self.like(other).value))

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._binary("add", other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._binary("sub", other)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._binary("mul", other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._binary("div", other)

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Lanes:
        return self.like(other) / self

    def __and__(self, other: Lanes | int) -> Lanes:
        return self._binary("and_", other)

    def __or__(self, other: Lanes | int) -> Lanes:
        return self._binary("or_", other)

    def __invert__(self) -> Lanes:
        return self._binary("xor", -1)

    def __lshift__(self, places: int) -> Lanes:
        return self._binary("shl", places)

    def __rshift__(self, places: int) -> Lanes:
        return self._binary("ashr", places)

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self._compare("<", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self._compare(">", other)

    def __ge__(self, other: Lanes | float) -> Lanes:
        return self._compare(">=", other)

    def equals(self, other: Lanes | float) -> Lanes:
        return self._compare("==", other)

    def __abs__(self) -> Lanes:
        return (self.bits() & 0x7FFFFFFF).as_float()

    def sign_bit(self) -> Lanes:
        return self.bits() & -0x80000000

    def replace(self, where: Lanes, other: Lanes | float) -> Lanes:
        """`other` in the lanes where `where` holds, and this elsewhere."""
        return self.wrap(self.builder.select(where.value, self.like(other).value, self.value))

    def at_most(self, limit: float) -> Lanes:
        """The smaller of this and the limit; NaN stays NaN."""
        return self.replace(self > limit, limit)

    def at_least(self, limit: float) -> Lanes:
        """The larger of this and the limit; NaN stays NaN."""
        return self.replace(self < limit, limit)


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Horner's rule, with the constant term first in `coefficients`."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def shortcut(allowed: Lanes, fast: Callable[[], Lanes], general: Callable[[], Lanes]) -> Lanes:
    """Branches to `fast` if every lane allows it, and otherwise to the cold `general`.

    The two must give the same bits in an allowed lane, or it would depend on its neighbours.
    """
    builder, mask = allowed.builder, ir.IntType(allowed.count)
    everywhere = builder.icmp_signed("==", builder.bitcast(allowed.value, mask), mask(-1))
    outcomes = []
    with builder.if_else(everywhere, likely=True) as arms:
        for arm, emit in zip(arms, (fast, general), strict=True):
            with arm:
                outcomes.append((emit().value, builder.block))
    result = builder.phi(outcomes[0][0].type)
    for value, block in outcomes:
        result.add_incoming(value, block)
    return allowed.wrap(result)
