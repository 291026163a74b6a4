"""Loads a scalar operand once for each register, on a CPU where a broadcast is not free.

An instruction that takes its scalar from memory spreads it at no cost, while a broadcast into a
register takes the turn of a multiply. It pays in an inner loop that loads few vectors.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from recir.compiler.buffers import StoredType
from recir.compiler.plan import Loop, Nests
from recir.compiler.program import Kind, Program, Statement
from recir.ir import Op, Read, postorder

_TAKE_MEMORY = ("mul", "add")


def spread(program: Program, nests: Nests, vector_width: int) -> Nests:
    def visit(item: Loop | Statement, path: tuple[Loop, ...]) -> Loop | Statement:
        if isinstance(item, Statement):
            return item
        if any(isinstance(inner, Loop) for inner in item.body):
            return replace(item, body=tuple(visit(inner, (*path, item)) for inner in item.body))
        wide = any(loop.blocks and (loop.narrowed or loop.step) > vector_width for loop in path)
        sums = any(s.kind is Kind.SUM and s.over == item.along for s in item.statements)
        if not (wide and sums) or item.unrolled:
            return item
        return replace(item, spreads=_worth_spreading(program, item, path))

    return tuple(visit(item, ()) for item in nests)


def _worth_spreading(program: Program, loop: Loop, path: tuple[Loop, ...]) -> tuple[Read, ...]:
    lanes = {outer.along for outer in path if outer.blocks}
    jammed = [outer for outer in path if outer.jam > 1]
    written = {statement.name for statement in loop.statements}
    exprs = list(postorder(*(statement.body for statement in loop.statements)))
    uses = Counter(arg for expr in exprs for arg in expr.args)
    uses.update(statement.body for statement in loop.statements)
    loaded = {
        expr
        for expr in exprs
        if isinstance(expr, Read) and loop.along in expr.free and expr.tensor not in written
    }
    # A scalar that is used twice would be broadcast into registers after all, and more often.
    scalars = tuple(
        read
        for expr in exprs
        if isinstance(expr, Op) and expr.name in _TAKE_MEMORY and expr.free & lanes
        for read in expr.args
        if isinstance(read, Read) and read in loaded and uses[read] == 1
        if not read.free & lanes and program.in_range(read)
        if program.buffers[read.tensor].element is StoredType.F32
        if all(outer.along in read.free for outer in jammed)
    )
    copies = max((outer.jam for outer in jammed), default=1)
    vectors = sum(1 for read in loaded if read.free & lanes)
    # Each vector that is loaded leaves room for one scalar fewer.
    return scalars[vectors // copies :]
