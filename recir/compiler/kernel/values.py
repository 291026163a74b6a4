"""Types, and the values and arrays that instructions work on."""

from __future__ import annotations

import itertools
import struct
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from recir.ir.expr import float_of

UNBOUNDED = 2**62  # no scalar integer is further from 0


class Element(StrEnum):
    F32 = "f32"
    F64 = "f64"
    I32 = "i32"
    I64 = "i64"
    BOOL = "bool"
    # Only arrays have these. A load widens them to f32, exactly.
    F16 = "f16"
    BF16 = "bf16"
    I8 = "i8"

    @property
    def is_float(self) -> bool:
        return self in (F32, F64)

    @property
    def is_integer(self) -> bool:
        return self in (I32, I64)

    @property
    def bytes(self) -> int:
        return {F64: 8, I64: 8, F32: 4, I32: 4, F16: 2, BF16: 2}.get(self, 1)

    @property
    def loaded(self) -> Element:
        return F32 if self in (F16, BF16, I8) else self


F32, F64, I32, I64, BOOL, F16, BF16, I8 = Element


class Type(NamedTuple):
    """One lane is a scalar, which mixes with vectors of any length. Any length is allowed."""

    element: Element
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.element}x{self.lanes}" if self.lanes > 1 else str(self.element)


INTEGER = Type(I64)

_serials = itertools.count()


class Value:
    """A parameter, a loop's counter or an instruction's result. It compares by identity.

    One of type `INTEGER` is used through an `Int`, and lies from `least` to `most`.
    """

    __slots__ = ("hint", "key", "least", "most", "type")

    def __init__(
        self, type: Type, hint: str = "v", least: int = -UNBOUNDED, most: int = UNBOUNDED
    ) -> None:
        self.type, self.hint, self.least, self.most = type, hint, least, most
        self.key = ("", next(_serials))  # orders the terms of an `Int`


class Constant(NamedTuple):
    """A number in every lane. A float is held as its bits, so that -0 is not 0."""

    type: Type
    bits: int  # signed for an integer, unsigned for a float

    @classmethod
    def of(cls, number: float, element: Element = F32, lanes: int = 1) -> Constant:
        """The constant nearest to a number, which must not become a subnormal."""
        if element.is_float:
            real, whole = ("<f", "<I") if element is F32 else ("<d", "<Q")
            number = struct.unpack(whole, struct.pack(real, number))[0]
        return cls(Type(element, lanes), int(number))

    @property
    def number(self) -> float:
        """The exact value, in any floating-point mode."""
        if self.type.element is F64:
            return struct.unpack("<d", struct.pack("<Q", self.bits))[0]
        return float_of(self.bits) if self.type.element is F32 else self.bits


@dataclass(frozen=True, eq=False)
class Variable:
    """A value that can be assigned again. Instructions use it through "read"."""

    type: Type
    hint: str = "v"


@dataclass(frozen=True, eq=False)
class Array:
    """Memory: a parameter, a part of one (`within`), or else `size` elements on the stack.

    A store to one array never changes what a load from another gives. So views that overlap while
    both are in use must be one array, at different addresses.
    """

    hint: str
    element: Element = F32
    size: int | None = None  # if given, so many elements can be read at any time
    within: Array | None = None  # a parameter
    start: int = 0  # in the elements of `within`
    temporary: bool = False  # only the kernel's own loads can see what it holds
    # Stores in one block whose addresses differ by more than a constant either miss each other or
    # write the same value.
    written_once: bool = False
