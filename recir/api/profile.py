"""Where a step's time goes, from the processor's counter between its loop nests."""

from __future__ import annotations

from typing import Any

import numpy as np

from recir.api.explain import nest_title
from recir.api.layer import Layer
from recir.api.state import State
from recir.engine.compiled import CompiledBound
from recir.errors import UsageError


def profile(layer: Layer, state: State, *rows: Any, repeats: int = 200) -> list[tuple[str, float]]:
    """Each loop nest with its median share of `repeats` steps, which advance `state`."""
    bound = layer._bound
    if not isinstance(bound, CompiledBound):
        raise UsageError('a profile needs backend="numba"')
    layer._check(state)
    tokens = layer._tokens(state, rows, None, 1, timed=False)
    inputs = tuple(row.reshape(*state._leading, -1) for row in tokens.rows)
    out = np.empty(state._row_shape, np.float32)
    kernel = bound.engine.kernels.clocked_step()
    clock = np.zeros(len(kernel.plan.nests) + 1, np.int64)
    scratch = state._workspace.piece(0, kernel.plan.scratch_size)
    step = bound.table_of(kernel, state.batch, timed=False).launch(scratch, state._block, clock)
    laps = []
    for _ in range(repeats):
        clock[:] = 0
        step(inputs, out)
        laps.append(np.diff(clock))
    ticks = np.maximum(np.median(laps, axis=0), 1)
    titles = (nest_title(nest) for nest in kernel.plan.nests)
    return list(zip(titles, (ticks / ticks.sum()).tolist(), strict=True))
