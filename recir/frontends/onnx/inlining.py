"""Drops what no output needs, and moves element-wise lets into the statements that read them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from recir.frontends.onnx import reads
from recir.frontends.onnx.program import Program, Statement, Tensor, Value, compact, is_constant

_LONGEST = 240  # characters of a formula
_LONGEST_REPEATED = len("{0} + {1}")
_DEEPEST = 10  # brackets; the joins of its operands need room too
_OPERAND = re.compile(r"\{(\d+)\}")


def statements_of(tensor: Tensor) -> Iterator[Statement]:
    yield from (found for found in (tensor.start, tensor.definition) if found is not None)


def needed(program: Program) -> set[Tensor]:
    found: set[Tensor] = set()
    waiting = [*program.outputs, *program.kept]
    while waiting:
        tensor = waiting.pop()
        if tensor not in found:
            found.add(tensor)
            waiting += [tensor.inner] if tensor.inner else []
            for statement in statements_of(tensor):
                waiting += (s for operand in statement.operands for s in program.sources(operand))
    return found


def inline(program: Program) -> None:
    live = needed(program)
    recorded = {tensor.inner for tensor in live}
    readers: dict[Tensor, set[Statement]] = defaultdict(set)
    for statement in (s for tensor in live for s in statements_of(tensor)):
        for source in (s for operand in statement.operands for s in program.sources(operand)):
            readers[source].add(statement)
    for tensor in program.tensors:
        definition = tensor.definition
        if tensor.role != "let" or tensor not in live or tensor in recorded or not definition:
            continue
        uses = [
            (reader, place)
            for reader in readers[tensor]
            for place, operand in enumerate(reader.operands)
            if tensor in program.sources(operand)
        ]
        if not _can_move(program, definition, uses):
            continue
        for reader in readers[tensor]:
            _substitute(definition, reader, [place for user, place in uses if user is reader])
        for source in {s for operand in definition.operands for s in program.sources(operand)}:
            readers[source] = readers[source] - {definition} | readers[tensor]


def _can_move(program: Program, let: Statement, uses: list[tuple[Statement, int]]) -> bool:
    """Whether the let can go into its readers without any element being computed twice."""
    if let.reducer:
        return False
    counts = np.zeros(let.target.size, np.int64)
    roles = {source.role for operand in let.operands for source in program.sources(operand)}
    lengths = {reader: len(reader.formula) for reader, _ in uses}
    for reader, place in uses:
        ids = reader.operands[place]
        mentions = reader.formula.count(f"{{{place}}}")
        lengths[reader] += mentions * len(let.formula)
        if (
            reader.scope is not let.scope
            or reader.reducer == "at"
            or (reader.target.role == "output" and "state" in roles)  # it would see the new state
            or program.sources(ids) != [let.target]
            or ids.size != math.prod(reader.loops[len(let.scope.lengths) :])
            or max(ids.shape[: len(let.scope.lengths)], default=1) > 1
            or lengths[reader] > _LONGEST
            or (mentions > 1 and len(let.formula) > _LONGEST_REPEATED)
            or _depth(reader.formula) + _depth(let.formula) >= _DEEPEST
            or (reader.reducer and "(" in let.formula)
        ):
            return False
        counts += np.bincount(ids.ravel() - let.target.base, minlength=counts.size)
    if counts.max() > 1:
        return False
    return all(
        _suits(reader, reads.fit(program, operand))
        for reader, place in uses
        for operand in _operands_at(let, reader.operands[place])
        if not is_constant(operand)
    )


def _suits(reader: Statement, piece: reads.Piece) -> bool:
    """A sum takes on no joins, and nothing takes on a table or an interleaving."""
    if isinstance(piece, reads.Join):
        return not reader.reducer and not reads.interleaves(piece)
    return not isinstance(piece, reads.Overlay)


def _depth(formula: str) -> int:
    return max(accumulate((letter == "(") - (letter == ")") for letter in formula))


def _operands_at(let: Statement, ids: Value) -> Iterator[Value]:
    """The operands of the let, for a reader of its elements `ids`."""
    depth = len(let.scope.lengths)
    flat = ids.reshape(ids.shape[depth:]) - let.target.base
    for operand in let.operands:
        steps = operand.shape[:depth]
        spread = np.broadcast_to(operand, (*steps, *let.target.dims)).reshape(*steps, -1)
        yield compact(np.asarray(np.take(spread, flat, -1)))


def _substitute(let: Statement, reader: Statement, places: list[int]) -> None:
    operands: list[Value] = []
    texts = []
    for place, operand in enumerate(reader.operands):
        moved = list(_operands_at(let, operand)) if place in places else [operand]
        slots = [f"{{{len(operands) + k}}}" for k in range(len(moved))]
        text = let.formula.format(*slots) if place in places else slots[0]
        texts.append(text if _is_term(text) or reader.formula == "{0}" else f"({text})")
        operands += moved
    reader.formula, reader.operands = reader.formula.format(*texts), operands


def _is_term(formula: str) -> bool:
    """Whether it is one operand or one call, and so needs no brackets."""
    if _OPERAND.fullmatch(formula):
        return True
    call = re.fullmatch(r"\w+\((.*)\)", formula)
    return bool(call and min(accumulate((c == "(") - (c == ")") for c in call[1])) >= 0)
