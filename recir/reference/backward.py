"""Reverse mode by the rules of IR_SPEC 6.10.5. It keeps the state of every token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from recir import ir
from recir.reference.blocks import Block, cover, in_order, is_computed
from recir.reference.forward import Scope, Tensors, init, quiet_ieee, shaped, step, token_scope
from recir.reference.primitives import SLOPES, Array


def vjp(
    node: ir.Node,
    weights: Mapping[str, Any],
    state: Mapping[str, Any] | None,
    inputs: Sequence[Any],
    dy: Any,
    dstate: Mapping[str, Any] | None = None,
    dtype: DTypeLike = np.float32,
) -> tuple[list[np.ndarray], Tensors, Tensors]:
    """The gradients of `sum(rows * dy) + sum(final state * dstate)`.

    Returns those of the inputs as `[T, w]`, of the weights and of the initial state. With
    `state=None` the run starts from the `init` bodies, and the weights get gradients through them.
    """
    with quiet_ieee():
        weights = shaped(node.weights, weights, dtype)
        tokens = list(zip(*inputs, strict=True))
        states = [init(node, weights, dtype) if state is None else state]
        for token in tokens[:-1]:
            computed = step(node, weights, states[-1], token, dtype)
            states.append({tensor.name: computed[tensor.name] for tensor in node.states})

        input_grads = [np.zeros((len(tokens), tensor.numel), dtype) for tensor in node.inputs]
        weight_grads, state_grads = _zeros(node.weights, dtype), _zeros(node.states, dtype)
        for name, grad in (dstate or {}).items():
            state_grads[name] += np.reshape(grad, state_grads[name].shape)
        for t in reversed(range(len(tokens))):
            grads = weight_grads | state_grads
            for tensor, rows in zip(node.inputs, input_grads, strict=True):
                grads[tensor.name] = rows[t].reshape(tensor.shape)
            scope = token_scope(node, weights, states[t], tokens[t], dtype)
            state_grads = _pull_token(node, scope, np.asarray(dy[t], dtype), grads)
        if state is None:
            for start in node.init:
                _pull(start, Scope(weights, dtype), state_grads[start.target.name], weight_grads)
        return input_grads, weight_grads, state_grads


def _pull_token(node: ir.Node, before: Scope, dy: np.ndarray, grads: Tensors) -> Tensors:
    """Adds to `grads`, which has the new state's gradients, and returns the old state's."""
    before.assign_lets(node.lets)
    after = Scope(dict(before.tensors), before.dtype)
    after.assign_all(node.updates)

    grads = grads | _zeros([let.target for let in node.lets], before.dtype)
    readouts = node.parts or (node.readout,)
    ends = np.cumsum([each.target.numel for each in readouts])
    for readout, share in zip(readouts, np.split(dy.ravel(), ends[:-1]), strict=True):
        _pull(readout, after, share.reshape(readout.target.shape), grads)
    old = _zeros(node.states, before.dtype)
    earlier = grads | old
    for update in node.updates:
        _pull(update, before, grads[update.target.name], earlier)
    for let, at in reversed(list(in_order(node.lets))):
        _pull(let, before, grads[let.target.name], earlier, at)
    return old


def _pull(
    assignment: ir.Assignment,
    scope: Scope,
    grad: np.ndarray,
    grads: Tensors,
    at: tuple[int, ...] = (),
) -> None:
    for block in cover(assignment.target.indices, assignment.body, at):
        _pull_body(assignment.body, block, scope, block.part_of(grad), grads)


def _pull_body(body: ir.Expr, block: Block, scope: Scope, grad: Array, grads: Tensors) -> None:
    values = scope.evaluate(body, block)
    adjoints = {body: _summed_to(grad, block.shape_of(body.free))}
    for expr in reversed(values):
        adjoint = adjoints.pop(expr, None)
        if adjoint is None or values[expr].dtype.kind == "i":  # it is only looked up, or is whole
            continue
        if isinstance(expr, ir.Op):
            slopes = SLOPES[expr.name](values[expr], *(values[arg] for arg in expr.args))
            for arg, slope in zip(expr.args, slopes, strict=True):
                # An unselected branch passes nothing on, even through an infinite slope.
                blocked = (adjoint == 0) | (slope == 0)
                share = _summed_to(np.where(blocked, 0, adjoint * slope), block.shape_of(arg.free))
                adjoints[arg] = adjoints.get(arg, 0) + share
        elif isinstance(expr, ir.Read) and is_computed(expr):
            positions, inside = block.picks(expr, grads[expr.tensor].shape, values)
            np.add.at(grads[expr.tensor].reshape(-1), positions, np.where(inside, adjoint, 0))
        elif isinstance(expr, ir.Read):
            if window := block.window(expr, grads[expr.tensor]):
                points, elements = window
                elements += adjoint[points]
        elif isinstance(expr, ir.Sum):
            for inner in block.terms_of(expr):
                spread = np.broadcast_to(adjoint, inner.shape_of(expr.free | {expr.index}))
                _pull_body(expr.body, inner, scope, spread, grads)
        elif isinstance(expr, ir.Extreme) and expr.name != "argmax":
            _, winner = scope.extreme(expr, block)
            for inner in block.terms_of(expr):
                won = np.where(inner.values_of(expr.index) == winner, adjoint, 0)
                _pull_body(expr.body, inner, scope, won, grads)


def _summed_to(grad: Array, shape: tuple[int, ...]) -> np.ndarray:
    """Undoes broadcasting: sums over the axes along which a value of `shape` is constant."""
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return np.asarray(np.sum(grad, axis=axes, keepdims=True))


def _zeros(tensors: Sequence[ir.Tensor], dtype: DTypeLike) -> Tensors:
    return {tensor.name: np.zeros(tensor.shape, dtype) for tensor in tensors}
