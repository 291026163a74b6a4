"""Leaves large weights in the type that they are stored in. A kernel widens them in registers.

That is exact: a Q8_0 value is a 16-bit scale times an 8-bit integer, which float32 holds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from recir.compiler.buffers import SCALE_GROUP, Buffer, Role, StoredType
from recir.compiler.machine import Machine
from recir.compiler.program import Program
from recir.ir import Expr, Op, Read


def keep_narrow(program: Program, stored: Mapping[str, str], machine: Machine) -> Program:
    """`stored` has the type of each weight that is not F32."""
    buffers: dict[str, Buffer] = {}
    scales: dict[str, Buffer] = {}  # by the buffer of their codes
    for name, buffer in program.buffers.items():
        source = buffer.source or name
        # What fits the first cache is quicker to load wide.
        if (
            buffer.role is not Role.WEIGHT
            or source not in stored
            or buffer.numel <= machine.first_level
        ):
            continue
        *rows, columns = buffer.shape
        if stored[source] != "Q8_0":
            buffers[name] = replace(buffer, element=StoredType(stored[source]))
        elif rows and columns % SCALE_GROUP == 0:
            buffers[name] = replace(buffer, element=StoredType.QUANT)
            scale = replace(buffer, name=f"{name}.scales", source=source, element=StoredType.SCALE)
            shape = (*rows, columns // SCALE_GROUP)
            buffers[scale.name] = scales[name] = replace(scale, shape=shape)

    def scaled(read: Read) -> Expr:
        if read.tensor not in scales:
            return read
        *row, column = read.subscripts
        return Op("mul", Read(scales[read.tensor].name, (*row, column.divided(SCALE_GROUP))), read)

    return program.changed((s.map_reads(scaled) for s in program.statements), buffers.values())
