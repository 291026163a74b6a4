"""What a kernel has to give, from NumPy alone, with recir's own math functions."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from recir import ir, reference
from recir.compiler.analysis import dependence
from recir.compiler.kernel.math import wide, words
from recir.compiler.kernel.math.evaluate import evaluate
from recir.compiler.program import PARTIALS, Kind, Program, Statement
from recir.reference.blocks import Block, cover
from recir.reference.forward import Functions, Scope, added, quiet_ieee
from recir.reference.primitives import VALUES
from recir.runtime.base import Arrays

FUNCTIONS: Functions = {
    **VALUES,
    **{name: partial(evaluate, name) for name in ir.ROUNDING_OPS},
    **{name: partial(evaluate, name) for name in ("distance", *wide.FUNCTIONS, *words.FUNCTIONS)},
    "gate": lambda test, x: np.where(test == 0, np.float32(0), x),
}


def checksum(values: np.ndarray) -> int:
    """The CRC-32 of float32 values, in which all NaNs are one."""
    bits = values.view(np.uint32)
    return zlib.crc32(np.where(np.isnan(values), np.uint32(0x7FC00000), bits).ravel().data)


def token(node: ir.Node, weights: Mapping[str, Any], given: Arrays) -> Arrays:
    """Every let, new state and output for the inputs and states in `given`."""
    inputs = [given[tensor.name] for tensor in node.inputs]
    return reference.step(node, weights, given, inputs, functions=FUNCTIONS)


def backward(program: Program, given: Mapping[str, Any]) -> Arrays:
    """Every buffer of a backward program, with each state's new value under the state's name.

    The reference interpreter sums a gradient in another order, so it cannot serve for equal bits.
    """
    tensors = {
        name: np.array(given[name], np.float32).reshape(buffer.shape)
        if name in given and name not in program.writers
        else np.zeros(buffer.shape, np.float32)
        for name, buffer in program.buffers.items()
    }
    with quiet_ieee():
        _run(
            program, _ordered(program, program.statements, ()), Scope(tensors, "f4", FUNCTIONS), {}
        )
    return tensors | {state: tensors[after] for state, after in program.updates.items()}


_Order = list[Statement | tuple[ir.Index, range, "_Order"]]


def _ordered(
    program: Program, statements: Sequence[Statement], bound: tuple[ir.Index, ...]
) -> _Order:
    """The statements in order, with a loop for each inner recurrence."""
    order: _Order = []
    for group in dependence.sequential_groups(program, statements, bound):
        if carried_axes := dependence.carried_axes(program, group, bound):
            index, descends = next(iter(carried_axes.items()))
            steps = range(index.size)[:: -1 if descends else 1]
            order.append((index, steps, _ordered(program, group, (*bound, index))))
        else:
            order += group
    return order


def _run(program: Program, order: _Order, scope: Scope, at: dict[ir.Index, int]) -> None:
    for item in order:
        if isinstance(item, Statement):
            indices = (*at, *(index for index in item.free if index not in at))
            for block in cover(indices, item.body, tuple(at.values())):
                _compute(item, scope, block)
        else:
            index, steps, inside = item
            for step in steps:
                _run(program, inside, scope, {**at, index: step})


def _compute(statement: Statement, scope: Scope, block: Block) -> None:
    kind, body, over, tensors = statement.kind, statement.body, statement.over, scope.tensors
    shape = block.shape_of(frozenset(statement.free))
    if kind is Kind.SCATTER:
        base, term = body.args
        assert isinstance(base, ir.Read)
        tensors[statement.name] = tensors[base.tensor]
        values = scope.evaluate(body, block)
        picks = block.picks(statement.target, tensors[base.tensor].shape, values)
        places, inside, terms = (np.broadcast_to(x, shape) for x in (*picks, values[term]))
        np.add.at(tensors[base.tensor].reshape(-1), places[inside], terms[inside])
    elif kind is Kind.FOLD:
        assert over is not None
        sums = [np.full(block.shape_of(body.free - {over}), -0.0, np.float32)] * PARTIALS
        for span, terms in scope.terms(ir.Sum(over, body), block):
            for first, k in enumerate(span[:PARTIALS]):
                sums[k % PARTIALS] = added(sums[k % PARTIALS], terms[first::PARTIALS])
        for number, value in enumerate(sums):
            _elements(_partial(statement.target, number), scope, block)[...] = value
    elif kind is Kind.TOTAL:
        assert isinstance(body, ir.Read)
        halves = np.array([_elements(_partial(body, k), scope, block) for k in range(PARTIALS)])
        while len(halves) > 1:
            halves = np.add(*np.split(halves, 2))
        _elements(statement.target, scope, block)[...] = halves[0]
    elif statement.on_words:
        assert over is not None
        runs = (terms.view(np.int32) for _, terms in scope.terms(ir.Sum(over, body), block))
        total = np.sum([run.sum(0, np.int32) for run in runs], 0, np.int32)
        _elements(statement.target, scope, block)[...] = total.view(np.float32)
    else:
        if over is not None:
            body = ir.Sum(over, body) if kind is Kind.SUM else ir.Extreme(kind.value, over, body)
        _elements(statement.target, scope, block)[...] = scope.evaluate(body, block)[body]


def _partial(row: ir.Read, number: int) -> ir.Read:
    return ir.Read(row.tensor, (*row.subscripts[:-1], ir.Subscript(None, number)))


def _elements(access: ir.Read, scope: Scope, block: Block) -> np.ndarray:
    window = block.window(access, scope.tensors[access.tensor])
    assert window is not None
    return window[1]
