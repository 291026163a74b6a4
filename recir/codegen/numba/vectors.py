"""Vectors in LLVM IR.

LLVM keeps a vector in registers only if its length is a power of two, so a vector of any length is
a list of such pieces, longest first: 80 lanes are 64 and 16.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from recir.compiler.kernel.values import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    Constant,
    Element,
    Type,
)

FLOAT, INT, INT32, BIT = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.IntType(1)
VOID = ir.VoidType()
ELEMENTS = {
    F32: FLOAT,
    F64: ir.DoubleType(),
    I32: INT32,
    I64: INT,
    BOOL: BIT,
    F16: ir.IntType(16),
    BF16: ir.IntType(16),
    I8: ir.IntType(8),
}


class SplitVector(NamedTuple):
    type: Type
    parts: list[ir.Value]


class TypedPointer(NamedTuple):
    pointer: ir.Value
    element: Element


class Literal(ir.Value):
    """A constant as text. llvmlite's own would make an object of each lane."""

    def __init__(self, kind: ir.Type, text: str) -> None:
        self.type, self._text = kind, text

    def get_reference(self) -> str:
        return self._text


class _Written(ir.Instruction):
    """An instruction that llvmlite lacks or is slow to build."""

    def descr(self, buf: list[str]) -> None:
        typed = (f"{operand.type} {operand.get_reference()}" for operand in self.operands)
        buf.append(self.opname.format(*typed) + "\n")


def written(builder: ir.IRBuilder, kind: ir.Type, template: str, *operands: ir.Value) -> ir.Value:
    instruction = _Written(builder.block, kind, template, operands)
    builder._insert(instruction)
    return instruction


@cache
def spans(lanes: int) -> list[tuple[int, int]]:
    """The first lane and the length of each piece."""
    sizes = [1 << bit for bit in reversed(range(lanes.bit_length())) if lanes >> bit & 1]
    return [(lanes & -2 * size, size) for size in sizes]


@cache
def vector_type(element: Element, lanes: int) -> ir.VectorType:
    return ir.VectorType(ELEMENTS[element], lanes)


def filled(element: Element, lanes: int, bits: int = 0) -> ir.Value:
    text = str(bits)
    if element is F32:  # LLVM spells it as the float64 of the same value
        text = _float_text(Constant(Type(F32), bits).number)
    elif element is F64:
        text = f"0x{bits:016X}"
    splat = f"splat ({ELEMENTS[element]} {text})" if bits else "zeroinitializer"
    return Literal(vector_type(element, lanes), splat)


def integers(numbers: Sequence[int], element: Element = I32) -> ir.Value:
    text = ", ".join(f"{element} {number}" for number in numbers)
    return Literal(vector_type(element, len(numbers)), f"<{text}>")


def floats(numbers: Sequence[float]) -> ir.Value:
    text = ", ".join(f"float {_float_text(number)}" for number in numbers)
    return Literal(vector_type(F32, len(numbers)), f"<{text}>")


def _float_text(number: float) -> str:
    return f"0x{struct.pack('>d', number).hex().upper()}"


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, picks: Sequence[int]) -> ir.Value:
    if len(picks) == 1:
        # LLVM 22 aborts on a shuffle of a select into one lane, and makes one of an insertion too.
        source, lane = divmod(picks[0], a.type.count)
        scalar = builder.extract_element((a, b)[source], INT32(lane))
        return builder.bitcast(scalar, ir.VectorType(a.type.element, 1))
    kind = ir.VectorType(a.type.element, len(picks))
    return written(builder, kind, "shufflevector {}, {}, {}", a, b, integers(picks))


def single(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = Literal(ir.VectorType(scalar.type, 1), "poison")
    return builder.insert_element(empty, scalar, INT32(0))


def broadcast(builder: ir.IRBuilder, one: ir.Value, lanes: int) -> ir.Value:
    """Repeats a vector of one lane."""
    if lanes == 1:
        return one
    kind = ir.VectorType(one.type.element, lanes)
    return written(builder, kind, "shufflevector {0}, {0}, {1}", one, filled(I32, lanes))


def picked(builder: ir.IRBuilder, sources: Sequence[ir.Value], picks: Iterable[int]) -> ir.Value:
    """Lanes of the sources laid end to end."""
    lanes = [(n, lane) for n, source in enumerate(sources) for lane in range(source.type.count)]
    chosen = [lanes[pick] for pick in picks]
    used = {n: position for position, n in enumerate(sorted({n for n, _ in chosen}))}
    length = max(sources[n].type.count for n in used)
    parts = [_lengthened(builder, sources[n], length) for n in used]
    while len(parts) > 2:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    order = [used[n] * length + lane for n, lane in chosen]
    if order == list(range(parts[0].type.count)):
        return parts[0]
    return shuffle(builder, parts[0], parts[-1], order)


def joined(builder: ir.IRBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    return picked(builder, parts, range(sum(part.type.count for part in parts)))


def _lengthened(builder: ir.IRBuilder, piece: ir.Value, length: int) -> ir.Value:
    count = piece.type.count
    if count == length:
        return piece
    return shuffle(builder, piece, piece, [lane % count for lane in range(length)])


@cache
def whole_type(kind: Type) -> ir.Type:
    """The type that holds all the pieces, as an argument or in a variable."""
    pieces = [vector_type(kind.element, size) for _, size in spans(kind.lanes)]
    return pieces[0] if len(pieces) == 1 else ir.LiteralStructType(pieces)


def packed(builder: ir.IRBuilder, vector: SplitVector) -> ir.Value:
    if len(vector.parts) == 1:
        return vector.parts[0]
    whole = Literal(whole_type(vector.type), "poison")
    for position, piece in enumerate(vector.parts):
        whole = builder.insert_value(whole, piece, position)
    return whole


def unpacked(builder: ir.IRBuilder, kind: Type, whole: ir.Value) -> SplitVector:
    count = len(spans(kind.lanes))
    parts = [whole] if count == 1 else [builder.extract_value(whole, n) for n in range(count)]
    return SplitVector(kind, parts)


def call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(
            builder.module, ir.FunctionType(result, [a.type for a in args]), name
        )
    return builder.call(function, args)


def suffix(kind: ir.VectorType) -> str:
    """How an intrinsic's name spells the type."""
    return f"v{kind.count}{kind.element.intrinsic_name}"


def on_stack(builder: ir.IRBuilder, kind: ir.Type, size: int | None = None) -> ir.Value:
    """Allocates stack memory in the function's entry block, wherever the builder is."""
    with builder.goto_entry_block():
        return builder.alloca(kind, size)


def advance(builder: ir.IRBuilder, pointer: ir.Value, by: ir.Value | int) -> ir.Value:
    if isinstance(by, int):
        return builder.gep(pointer, [INT(by)]) if by else pointer
    return builder.gep(pointer, [by])
