"""Finds where a gradient may meet 0 times infinity or NaN, which is to give 0.

A test on every product would slow the large ones, so only those at risk get one.
"""

from __future__ import annotations

import itertools
import math
from enum import Flag, auto

from recir.compiler.autodiff.derivatives import SELECTIONS, STOPS
from recir.compiler.buffers import Role
from recir.compiler.program import Kind, Program, Statement, indices_in
from recir.ir import RESET_INPUT, Const, Expr, Index, Op, Read, Subscript, postorder

_TWO = Const.of(2)
_SATURATING = frozenset(["exp", "tanh", "sigmoid", "erf", "div"])
_MOST_CELLS = 2**12


class Hazard(Flag):
    """What may hold for the gradient of a value."""

    NONE = 0
    UNPICKED = auto()  # it is 0 because nothing used the value, which may then be anything
    SATURATED = auto()  # it is 0 because the value is infinite; not followed into other statements
    STEEP = auto()  # it is infinite, as under a square root at 0


def of_buffers(program: Program) -> dict[str, Hazard]:
    """The hazards of each statement that a gradient reaches. An update has those of its state."""
    reads = _pulled_reads(program)
    writers = {s.name: s for s in program.statements if s.name in reads}
    found = {name: _of_unread(program, name, reads) for name in writers}
    pending = dict(writers)
    while pending:
        name, statement = pending.popitem()
        for expr, hazard in of_parts(statement, found[name]).items():
            source = program.updates.get(expr.tensor, expr.tensor) if isinstance(expr, Read) else ""
            if source in found and hazard & ~Hazard.SATURATED not in found[source]:
                found[source] |= hazard & ~Hazard.SATURATED
                pending[source] = writers[source]
    return found


def of_parts(statement: Statement, hazard: Hazard) -> dict[Expr, Hazard]:
    """The hazards of each part of the body that a gradient reaches, given those of the target."""
    if statement.kind is Kind.CARRY:
        return dict.fromkeys(statement.reads, hazard)
    picks = statement.kind in (Kind.MAX, Kind.MIN)
    found = {statement.body: hazard | Hazard.UNPICKED if picks else hazard}
    for expr in reversed(statement.exprs):
        if expr in found and isinstance(expr, Op) and not _stops(expr):
            passed = _passed_on(expr, found[expr])
            for arg in expr.args:
                found[arg] = found.get(arg, Hazard.NONE) | passed
    return found


def _stops(expr: Expr) -> bool:
    return not isinstance(expr, Op) or expr.name in STOPS


def _pulled_reads(program: Program) -> dict[str, set[Read]]:
    """For each buffer that a gradient reaches, the reads through which it does."""
    outputs = (name for name, buffer in program.buffers.items() if buffer.role is Role.OUTPUT)
    pending = [*outputs, *program.updates.values()]
    found: dict[str, set[Read]] = {name: set() for name in pending}
    while pending:
        writer = program.writers.get(pending.pop())
        for expr in postorder(writer.body, stop=_stops) if writer else ():
            if isinstance(expr, Read):
                name = program.updates.get(expr.tensor, expr.tensor)
                pending += [name] * (name not in found)
                found.setdefault(name, set()).add(expr)
    return found


def _passed_on(op: Op, hazard: Hazard) -> Hazard:
    first, last = op.args[0], op.args[-1]
    square = (op.name == "mul" and first is last) or (op.name == "pow" and last is _TWO)
    if square or op.name in ("relu", "abs"):  # these have the slope 0 wherever they are 0
        hazard &= ~Hazard.STEEP
    elif op.name in ("sqrt", "pow") and not _has_epsilon(first):
        hazard |= Hazard.STEEP
    # A reset only ends one sequence and begins another, so it hides no NaN.
    is_reset = isinstance(first, Read) and first.tensor == RESET_INPUT
    if op.name in SELECTIONS and not is_reset:
        return hazard | Hazard.UNPICKED
    return hazard | Hazard.SATURATED if op.name in _SATURATING else hazard


def _has_epsilon(expr: Expr) -> bool:
    added = expr.args if isinstance(expr, Op) and expr.name == "add" else ()
    return any(isinstance(arg, Const) and arg.value > 0 for arg in added)


def _of_unread(program: Program, name: str, reads: dict[str, set[Read]]) -> Hazard:
    """UNPICKED if the reads of a buffer leave some of its elements out."""
    buffer = program.buffers[name]
    whole = buffer.role is Role.OUTPUT or _cover(reads[name], buffer.shape)
    return Hazard.NONE if whole else Hazard.UNPICKED


def _cover(reads: set[Read], shape: tuple[int, ...]) -> bool:
    """Whether each element lies between the bounds of some read. A diagonal counts for nothing."""
    boxes = []
    for read in reads:
        along = [index for subscript in read.subscripts for index in indices_in(subscript)]
        if len(along) == len(set(along)) and all(map(_is_dense, read.subscripts)):
            boxes.append([range(s.first, s.last + 1) for s in read.subscripts])
    # Of the elements that are left out, the first has each coordinate at 0 or at a box's end.
    corners = [
        {0, *(box[dimension].stop for box in boxes if 0 < box[dimension].stop < size)}
        for dimension, size in enumerate(shape)
    ]
    return math.prod(map(len, corners)) <= _MOST_CELLS and all(
        any(all(at in span for at, span in zip(point, box, strict=True)) for box in boxes)
        for point in itertools.product(*corners)
    )


def _is_dense(subscript: Subscript) -> bool:
    """Whether it surely takes every coordinate between its bounds."""
    span = 1
    for atom, factor in reversed(subscript.summands):
        if not isinstance(atom, Index) or abs(factor) > span:
            return False
        span += abs(factor) * (atom.size - 1)
    return True
