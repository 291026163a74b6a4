"""Finds the reads that take a buffer's last dimensions as one, such as `y[f / 20, f % 20]`.

Where those dimensions lie in row-major order with no padding, the read needs no division, and its
vectors may cross from one row to the next.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from recir.compiler.program import Program, Statement, stride_of
from recir.ir import Quotient, Read, Subscript
from recir.ir.functions import unravel


class Reshape(NamedTuple):
    """The dimensions from `first` on are read at a row-major `position`."""

    first: int
    position: Subscript
    minor: int  # the last of them that is longer than 1


@lru_cache(maxsize=4096)
def reshape_in(read: Read, shape: tuple[int, ...]) -> Reshape | None:
    for first, subscript in enumerate(() if read.args else read.subscripts):
        stride = math.prod(shape[first + 1 :])
        for atom, factor in subscript.terms:
            if isinstance(atom, Quotient) and (atom.by, factor) == (stride, 1):
                rest = subscript.plus(Subscript.linear([(atom, -1)]))
                position = atom.of.plus(rest.times(stride))
                if tuple(unravel(position, shape[first:])) == read.subscripts[first:]:
                    return Reshape(first, position, max(d for d, n in enumerate(shape) if n > 1))
    return None


def reshaped_lanes(
    program: Program, statement: Statement, read: Read, minor: int | None
) -> tuple[Reshape, int] | None:
    """A reshape that the lanes walk evenly if the buffer runs along `minor`, and their stride."""
    found = reshape_in(read, program.buffers[read.tensor].shape)
    if found is None or found.minor != minor or read.tensor in program.state_of:
        return None
    flat = Read(read.tensor, (*read.subscripts[: found.first], found.position))
    dimension, stride = stride_of(flat, statement.lane) or (None, 0)
    return (found, stride) if dimension == found.first else None
