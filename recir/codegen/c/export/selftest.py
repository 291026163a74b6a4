"""What an export's self-test expects, from the reference interpreter. `layer.c` has the test."""

from __future__ import annotations

from typing import Any

import numpy as np

from recir import reference
from recir.errors import CompilerError, report_request
from recir.ir import Node
from recir.runtime.base import Arrays, Workspace
from recir.runtime.check import expected
from recir.runtime.compiled import CompiledBound

TOKENS = 4

_MULTIPLIER = 2654435761  # its multiples modulo 2^32 spread evenly
# Zero, one, a subnormal, infinity and NaN, each with both signs.
_SPECIAL = np.array(
    [bits | sign for bits in (0, 0x3F800000, 1, 0x7F800000, 0x7FC00000) for sign in (0, 1 << 31)],
    np.uint32,
)
# How many of those a trial uses. A NaN soon fills a state, so it has trials of its own.
_KINDS = (0, 2, 6, 10)
_FEW = 16  # inputs of a token, below which each kind of trial is repeated
_LARGE = 2**24  # weights, beyond which the interpreter has time for one trial


def fields(bound: CompiledBound) -> dict[str, Any]:
    """The fields of `rc_trial` and of the self-test, with the checksum of each trial's rows."""
    node, weights, trials = bound.engine.node, bound.weights.sliceable(), list[str]()
    width = sum(tensor.numel for tensor in node.inputs)
    first = reference.init(node, weights, functions=expected.FUNCTIONS)
    is_large = sum(weight.numel for weight in node.weights) > _LARGE
    for number, kinds in enumerate(_KINDS[:1] if is_large else _KINDS * (4 if width < _FEW else 1)):
        seed = number * TOKENS * width % 2**32
        inputs = _inputs(node, seed, kinds)
        checksum = expected.checksum(_compiled(bound, inputs))
        agrees = checksum == expected.checksum(_interpreted(node, weights, first, inputs))
        if not (agrees or bound.kernels.flush_subnormals):
            raise CompilerError(
                "the layer's rows differ from the reference interpreter's, so it was not exported. "
                + report_request()
            )
        # The interpreter cannot flush subnormals, and processors do so in slightly different ways.
        # So a trial that flushing changes is left out, unless that could leave none.
        if agrees or not trials:
            trials.append(f"{{{seed}u, {kinds}, {checksum:#010x}u}}")
    special = ", ".join(f"{bits:#x}u" for bits in _SPECIAL.tolist())
    return {
        "tokens": TOKENS,
        "multiplier": _MULTIPLIER,
        "special": special,
        "trials": ", ".join(trials),
    }


def _inputs(node: Node, seed: int, kinds: int) -> list[np.ndarray]:
    """The inputs that the C function `rc_trial` generates from this seed."""
    sizes = [TOKENS * tensor.numel for tensor in node.inputs]
    drawn = (np.arange(1, sum(sizes) + 1, dtype=np.uint32) + np.uint32(seed)) * np.uint32(
        _MULTIPLIER
    )
    values = (drawn >> 8).astype(np.float32) / np.float32(2**24)
    if kinds:
        picks = drawn * (drawn >> 15 | 1) >> 16
        values = np.where(picks & 3, _SPECIAL[(picks >> 2) * kinds >> 14].view(np.float32), values)
    return [part.reshape(TOKENS, -1) for part in np.split(values, np.cumsum(sizes)[:-1])]


def _interpreted(
    node: Node, weights: dict[str, Any], state: Arrays, inputs: list[np.ndarray]
) -> np.ndarray:
    rows = []
    for token in zip(*inputs, strict=True):
        state = reference.step(node, weights, state, token, functions=expected.FUNCTIONS)
        rows.append(state[node.readout.target.name])
    return np.array(rows)


def _compiled(bound: CompiledBound, inputs: list[np.ndarray]) -> np.ndarray:
    rows = np.empty((TOKENS, bound.engine.node.readout.target.numel), np.float32)
    step = bound.stepper(bound.initial(), None, Workspace())
    for row, *token in zip(rows, *inputs, strict=True):
        accepted = step(tuple(token), row)
        assert accepted
    return rows
