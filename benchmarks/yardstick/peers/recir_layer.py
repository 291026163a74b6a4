"""recir's fast form: bound weights, and a state in the kernel's own layout."""

from functools import partial

import numpy as np

import recir

from ..runner import Runner, loader
from ..workloads import Workload


def version() -> str:
    import numba

    return f"recir {recir.__version__} on numba {numba.__version__}"


def build(workload: Workload, tokens: int) -> Runner:
    layer = recir.compile(workload.node).bind(workload.weights)
    state = layer.init(values=workload.state)
    inputs, out = workload.input_buffers(tokens), workload.output_buffer(tokens)
    if tokens == 1:
        run = partial(layer.step, state, *(rows[0] for rows in inputs.values()), out=out[0])
    else:
        run = partial(layer.run, state, *inputs.values(), out=out)
    return Runner(run, loader(inputs), np.array, lambda: state.to_dict().values())
