"""The floor under a step: one read and one write of the state, called as the C peers are.

It leaves out weights and inputs. A prefill has no such floor, as it can keep state in L1.
"""

from functools import partial

import numpy as np

from ...measuring import aligned, bounds, pointer
from ..runner import Runner
from ..workloads import Workload
from .c import version

__all__ = ["build", "version"]


def build(workload: Workload, tokens: int) -> Runner | None:
    if tokens > 1:
        return None
    state = aligned(workload.flat_state)
    negate = bounds().negate
    negate.restype = None
    run = partial(negate, pointer(state), state.nbytes)
    return Runner(run, lambda _: None, lambda _: np.array(state), lambda: [state])
