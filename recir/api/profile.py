"""Where a step's time goes, from the processor's counter between its loop nests."""

from __future__ import annotations

from typing import Any

import numpy as np

from recir.api.internal import bound_of, check_state, memory_of, node_of, tokens_for
from recir.api.layer import Layer
from recir.api.state import State
from recir.compiler.plan import Loop
from recir.compiler.program import Statement
from recir.errors import UsageError
from recir.runtime.compiled import CompiledBound


def nest_shares(
    layer: Layer, state: State, *rows: Any, repeats: int = 200
) -> list[tuple[Loop | Statement, float]]:
    """Each loop nest with its median share of `repeats` steps, which advance `state`."""
    bound = bound_of(layer)
    if not isinstance(bound, CompiledBound):
        raise UsageError('a profile needs backend="numba"')
    check_state(layer, state)
    leading, memory = () if state.batch is None else (state.batch,), memory_of(state)
    inputs = tuple(row.reshape(*leading, -1) for row in tokens_for(state, rows, False).rows)
    out = np.empty((*leading, node_of(layer).readout.target.numel), np.float32)
    kernel = bound.passed(bound.passed(bound.kernels.step).clocked())
    clock = np.zeros(len(kernel.plan.phases), np.int64)
    scratch = memory.workspace.piece(0, kernel.signature.scratch_size)
    step = bound.table_of(kernel, state.batch, timed=False).launch(scratch, memory.block, clock)
    laps = []
    for _ in range(repeats):
        clock[:] = 0
        step(inputs, out)
        laps.append(clock.copy())
    ticks = np.maximum(np.median(laps, axis=0), 1)
    return list(zip(kernel.plan.phases, (ticks / ticks.sum()).tolist(), strict=True))
