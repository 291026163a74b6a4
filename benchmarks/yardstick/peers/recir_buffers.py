"""recir for an engine that owns its buffers: nothing is packed, and there is no prefill."""

from functools import partial

import numpy as np

import recir

from ...measuring import aligned
from ..runner import Runner, loader
from ..workloads import Workload
from .recir_layer import version

__all__ = ["build", "version"]


def build(workload: Workload, tokens: int) -> Runner | None:
    if tokens > 1:
        return None
    recurrence = recir.compile(workload.node)
    inputs, out = workload.input_buffers(1), workload.output_buffer(1)[0]
    weights = [workload.weights[w.tensor].reshape(w.shape) for w in recurrence.weights]
    state = [aligned(workload.state[s.name]) for s in recurrence.state]
    run = partial(recurrence.step, [rows[0] for rows in inputs.values()], weights, state, out)
    return Runner(run, loader(inputs), lambda _: np.array(out), lambda: state)
