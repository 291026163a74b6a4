"""What each peer builds for a workload."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..measuring import in_turn
from .workloads import Arrays


class Absent(Exception):
    """The peer cannot run on this machine; the message says why."""


class Runner(NamedTuple):
    """One peer on one workload, for a fixed number of tokens a call.

    It carries its own state from call to call, and rereads the input that was last loaded.
    """

    run: Callable[[], Any]  # the timed call
    load: Callable[[Arrays], None]  # sets the input rows that run() reads
    output: Callable[[Any], np.ndarray]  # from what run() returned to a copy of the output rows
    state: Callable[[], Iterable[np.ndarray]]  # in the peer's own layout
    borrowed: Any = None  # keeps alive what native code holds raw pointers to


def stacked(runners: list[Runner]) -> Runner:
    """All of them in turn on the same input, as the layers of a model share a cache."""

    def load(inputs: Arrays) -> None:
        for runner in runners:
            runner.load(inputs)

    last = runners[-1]
    return Runner(in_turn([r.run for r in runners]), load, last.output, last.state, runners)


def loader(buffers: Arrays) -> Callable[[Arrays], None]:
    """A `load` that copies each input into the buffer of its name."""

    def load(inputs: Arrays) -> None:
        for name, buffer in buffers.items():
            buffer[...] = inputs[name].reshape(buffer.shape)

    return load


def token_loop(cell: Callable, inputs: list, out: Any) -> Any:
    """Prefill for an eager library that has no op for the cell."""
    for token, rows in enumerate(zip(*inputs, strict=True)):
        out[token] = cell(*rows).reshape(-1)
    return out
