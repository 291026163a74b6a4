"""A vector with Python's operators, so that a formula reads as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import Operand
from recir.compiler.kernel.values import F32, F64, I32, I64, Constant, Element, Type


@dataclass(frozen=True, eq=False)
class Lanes:
    """A vector of floats, signed integers or truths. Each operator emits one instruction.

    A Python number as an operand is rounded to the element type. Comparisons are false on NaN.
    """

    builder: KernelBuilder
    width: int  # the float32 lanes of a register
    value: Operand

    @property
    def count(self) -> int:
        return self.value.type.lanes

    @property
    def element(self) -> Element:
        return self.value.type.element

    def wrap(self, value: Operand) -> Lanes:
        return Lanes(self.builder, self.width, value)

    def like(self, operand: Lanes | float) -> Lanes:
        """The operand itself, or a number in every lane of a vector of this type."""
        if isinstance(operand, Lanes):
            return operand
        return self.wrap(Constant.of(operand, self.element, self.count))

    def convert(self, element: Element) -> Lanes:
        return self.wrap(self.builder.convert(self.value, element))

    def bits(self) -> Lanes:
        return self.wrap(self.builder.bitcast(self.value, I32 if self.element is F32 else I64))

    def as_float(self) -> Lanes:
        return self.wrap(self.builder.bitcast(self.value, F32 if self.element is I32 else F64))

    def math(self, name: str) -> Lanes:
        return self.wrap(self.builder.math(name, self.value))

    def _apply(self, op: str, *others: Lanes | float) -> Lanes:
        return self.wrap(self.builder.apply(op, self.value, *(self.like(x).value for x in others)))

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._apply("add", other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._apply("sub", other)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._apply("mul", other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._apply("div", other)

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Lanes:
        return self.like(other) / self

    def __neg__(self) -> Lanes:
        return self._apply("neg")

    def __and__(self, other: Lanes | int) -> Lanes:
        return self._apply("and", other)

    def __or__(self, other: Lanes | int) -> Lanes:
        return self._apply("or", other)

    def __xor__(self, other: Lanes | int) -> Lanes:
        return self._apply("xor", other)

    def __invert__(self) -> Lanes:
        return self._apply("not")

    def __lshift__(self, places: Lanes | int) -> Lanes:
        return self._apply("shl", places)

    def __rshift__(self, places: Lanes | int) -> Lanes:
        return self._apply("shr", places)

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self._apply("lt", other)

    def __le__(self, other: Lanes | float) -> Lanes:
        return self._apply("le", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self.like(other) < self

    def __ge__(self, other: Lanes | float) -> Lanes:
        return self.like(other) <= self

    def equals(self, other: Lanes | float) -> Lanes:
        return self._apply("eq", other)

    def __abs__(self) -> Lanes:
        return self._apply("abs")

    def sign_bit(self) -> Lanes:
        return self.bits() & -0x80000000

    def replace(self, where: Lanes, other: Lanes | float) -> Lanes:
        """`other` in the lanes where `where` holds, and this elsewhere."""
        return where._apply("select", self.like(other), self)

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


def look_up(table: Sequence[float], index: Lanes) -> Lanes:
    """table[index % 16] in each lane, for a table of 16 floats."""
    entries = tuple(Constant.of(entry).number for entry in table)
    kind = Type(F32, index.count)
    return index.wrap(index.builder.value("lookup", kind, index.value, detail=entries))


def shortcut(allowed: Lanes, fast: Callable[[], Lanes], general: Callable[[], Lanes]) -> Lanes:
    """Branches to `fast` if every lane allows it, and otherwise to the cold `general`.

    The two must give the same bits in an allowed lane, or it would depend on its neighbours.
    """
    builder = allowed.builder
    result = builder.variable(Constant.of(0, F32, allowed.count), "result")
    with builder.when(builder.integer(builder.apply("all", allowed.value)), likely=True):
        builder.assign(result, fast().value)
    with builder.otherwise():
        builder.assign(result, general().value)
    return allowed.wrap(builder.read(result))


def per_register(function: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    """Applies the function to each register of the operands, and joins the results."""
    first, builder = operands[0], operands[0].builder
    lanes = range(first.count)
    registers = (lanes[start : start + first.width] for start in lanes[:: first.width])
    parts = [
        function(*(x.wrap(builder.shuffle([x.value], picks)) for x in operands)).value
        for picks in registers
    ]
    return first.wrap(builder.joined(parts))
