"""Finds where a gradient may meet 0 times infinity or NaN, which is to give 0.

A test on every product would slow the large ones, so only those at risk get one.
"""

from __future__ import annotations

import itertools
import math
from enum import Flag, auto

from recir.ir import HIDDEN, Const, Expr, Op, Read, postorder
from recir.passes.buffers import Role
from recir.passes.gradient.derivatives import SELECTIONS
from recir.passes.program import Program, Statement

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
    """By the name of each statement. A state hands its own to its update, a token earlier."""
    writers = {statement.name: statement for statement in program.statements}
    found = {name: _of_unread(program, name) for name in writers}
    pending = dict(writers)
    while pending:
        name, statement = pending.popitem()
        for expr, hazard in of_parts(program, statement, found[name]).items():
            source = program.updates.get(expr.tensor, expr.tensor) if isinstance(expr, Read) else ""
            if source in found and hazard & ~Hazard.SATURATED not in found[source]:
                found[source] |= hazard & ~Hazard.SATURATED
                pending[source] = writers[source]
    return found


def of_parts(program: Program, statement: Statement, hazard: Hazard) -> dict[Expr, Hazard]:
    """For each part of the body, given the target's."""
    found = {statement.body: hazard}
    for expr in reversed(list(postorder(statement.body))):
        passed = _passed_on(program, expr, found[expr]) if isinstance(expr, Op) else Hazard.NONE
        for arg in expr.args:
            found[arg] = found.get(arg, Hazard.NONE) | passed
    return found


def _passed_on(program: Program, op: Op, hazard: Hazard) -> Hazard:
    first, last = op.args[0], op.args[-1]
    square = (op.name == "mul" and first is last) or (op.name == "pow" and last is _TWO)
    if square or op.name in ("relu", "abs"):  # these have the slope 0 wherever they are 0
        hazard &= ~Hazard.STEEP
    elif op.name in ("sqrt", "pow") and not _has_epsilon(first):
        hazard |= Hazard.STEEP
    if op.name in SELECTIONS and not _is_flag(program, first):
        return hazard | Hazard.UNPICKED
    return hazard | Hazard.SATURATED if op.name in _SATURATING else hazard


def _is_flag(program: Program, expr: Expr) -> bool:
    """An input that a call adds for its resets, which only end one sequence and begin another."""
    name = expr.tensor if isinstance(expr, Read) else ""
    return name.endswith(HIDDEN) and program.buffers[name].role is Role.INPUT


def _has_epsilon(expr: Expr) -> bool:
    added = expr.args if isinstance(expr, Op) and expr.name == "add" else ()
    return any(isinstance(arg, Const) and arg.value > 0 for arg in added)


def _of_unread(program: Program, name: str) -> Hazard:
    """UNPICKED if the reads of a buffer leave some of its elements out."""
    buffer, state = program.buffers[name], program.state_of.get(name, name)
    reads = {
        read
        for tensor in {name, state}
        for reader in program.readers[tensor]
        for read in reader.reads
        if read.tensor == tensor and not read.args
    }
    whole = buffer.role is Role.OUTPUT or _cover(reads, buffer.shape)
    return Hazard.NONE if whole else Hazard.UNPICKED


def _cover(reads: set[Read], shape: tuple[int, ...]) -> bool:
    """Whether each element lies between the bounds of some read. A diagonal counts for nothing."""
    boxes = []
    for read in reads:
        along = [s.along for s in read.subscripts if s.along]
        if len(along) == len(set(along)):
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
