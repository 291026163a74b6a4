"""NumPy: the reference's cells in float32, with whole-sequence operations where there are any."""

from functools import partial

import numpy as np

from ..cells import CELLS
from ..runner import Runner, loader, token_loop
from ..workloads import Workload


def version() -> str:
    return f"NumPy {np.__version__}"


def _convolve(taps, bias, state, x, out):
    padded = np.concatenate([state, x])
    state[:] = padded[len(x) :]
    out[:] = bias
    for k, tap in enumerate(taps):
        out += tap * padded[k : k + len(x)]
    return out


def build(workload: Workload, tokens: int) -> Runner:
    buffers, out = workload.input_buffers(tokens), workload.output_buffer(tokens)
    inputs, state = workload.by_head(buffers), workload.state_buffers()
    cell, weights = CELLS[workload.name], list(workload.weights.values())

    def project_then_loop():
        return token_loop(partial(cell, None, *weights[1:], *state), [inputs[0] @ weights[0]], out)

    if tokens == 1:
        run = partial(cell, *weights, *state, *(rows[0] for rows in inputs))
    elif workload.name == "conv1d":
        run = partial(_convolve, *weights, *state, *inputs, out)
    elif workload.name in ("lstm", "gru"):
        run = project_then_loop
    else:
        run = partial(token_loop, partial(cell, *weights, *state), inputs, out)
    return Runner(run, loader(buffers), np.array, lambda: state)
