"""Splits a weight's dimension that is read as several, such as the gates in `W[64*g + u, i]`.

Row-major order is unchanged. Each index then has a dimension of its own to be packed along.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import Role
from recir.compiler.program import Program
from recir.ir import Index, Read, Subscript


def regroup_weights(program: Program) -> Program:
    reads: dict[str, set[Read]] = {}
    for read in (read for statement in program.statements for read in statement.reads):
        if program.buffers[read.tensor].role is Role.WEIGHT:
            reads.setdefault(read.tensor, set()).add(read)
    factors: dict[str, list[list[int]]] = {}
    for name, own in reads.items():
        along = zip(*(read.subscripts for read in own), strict=True)
        found = list(map(_factors, program.buffers[name].shape, along))
        if any(len(sizes) > 1 for sizes in found):
            factors[name] = found

    def regrouped(read: Read) -> Read:
        if read.tensor not in factors:
            return read
        parts = map(_digits, read.subscripts, factors[read.tensor])
        return Read(read.tensor, tuple(digit for digits in parts for digit in digits))

    buffers = (
        replace(program.buffers[name], shape=tuple(size for sizes in found for size in sizes))
        for name, found in factors.items()
    )
    return program.changed((s.map_accesses(regrouped) for s in program.statements), buffers)


def _factors(size: int, subscripts: tuple[Subscript, ...]) -> list[int]:
    """The sizes of a dimension's parts, slowest first, for which no subscript has to divide."""
    terms = [term for subscript in subscripts for term in subscript.terms]
    if all(isinstance(atom, Index) for atom, _ in terms):
        for stride in sorted({factor for _, factor in terms if 1 < factor < size}):
            if size % stride == 0 and all(_parts_at(each, stride) for each in subscripts):
                slower = tuple(subscript.divided(stride) for subscript in subscripts)
                return [*_factors(size // stride, slower), stride]
    return [size]


def _parts_at(subscript: Subscript, stride: int) -> bool:
    parts = subscript.divided(stride), subscript.modulo(stride)
    return all(isinstance(atom, Index) for part in parts for atom, _ in part.terms)


def _digits(subscript: Subscript, sizes: list[int]) -> list[Subscript]:
    digits = []
    for size in sizes[:0:-1]:
        digits.append(subscript.modulo(size))
        subscript = subscript.divided(size)
    return [subscript, *reversed(digits)]
