"""Finds where a run first turns NaN or infinite."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from recir.api.internal import node_of
from recir.api.state import State
from recir.ir import HIDDEN, Node, Tensor
from recir.tools.workload import Workload


@dataclass(frozen=True)
class NonFinite:
    token: int
    stream: int | None
    kind: str  # "input", "let", "state" or "readout"
    tensor: str
    element: tuple[int, ...]
    value: str

    def __str__(self) -> str:
        stream = "" if self.stream is None else f" of stream {self.stream}"
        return (
            f"the run turns {'NaN' if self.value == 'nan' else 'infinite'} at token {self.token}"
            f"{stream}: {self.kind} {self.tensor}{list(self.element)} is {self.value}"
        )


def traceable(node: Node) -> list[tuple[str, Tensor]]:
    """The kind and the tensor of all that `Layer.trace` can return, in the order of evaluation."""
    computed = [
        *(("let", let.target) for let in node.lets),
        *(("state", update.target) for update in node.updates),
        *(("readout", part.target) for part in node.parts or (node.readout,)),
    ]
    return [(kind, t) for kind, t in computed if not t.is_integer and HIDDEN not in t.name]


def non_finite_streams(before: State, after: State, rows: np.ndarray) -> np.ndarray:
    """Which streams have a row that is not finite, or a state that has stopped being so."""
    streams = 1 if before.batch is None else before.batch
    new = after.to_dict()
    masks = [
        ~np.isfinite(rows),
        *(turned_non_finite(old, new[n]) for n, old in before.to_dict().items()),
    ]
    return np.any([m.reshape(streams, m.size // max(streams, 1)).any(axis=1) for m in masks], 0)


def locate(piece: Workload, state: State, lengths: np.ndarray, first: int) -> NonFinite:
    """Bisects tokens, numbered from `first`, that make `state` or a row NaN or infinite."""
    layer, start, stop = piece.layer, 0, piece.tokens
    while True:
        middle = (start + stop + 1) // 2
        part, after = piece.between(start, middle), state.copy()
        taken = np.clip(lengths - start, 0, middle - start)
        affected = non_finite_streams(state, after, layer.run(after, *part.inputs, lengths=taken))
        if stop - start == 1:
            return _first_tensor(part, state, first + start, int(affected.argmax()))
        if affected.any():
            stop = middle
        else:
            start, state = middle, after


def _first_tensor(token: Workload, state: State, number: int, stream: int) -> NonFinite:
    node = node_of(token.layer)
    values = token.layer.trace(state.copy(), *token.inputs)
    values |= {t.name: rows for t, rows in zip(node.inputs, token.inputs, strict=True)}
    before = state.to_dict()
    for kind, tensor in [*(("input", tensor) for tensor in node.inputs), *traceable(node)]:
        now = values[tensor.name].reshape(-1, *tensor.shape)[stream]
        if kind == "state":
            wrong = turned_non_finite(before[tensor.name].reshape(-1, *tensor.shape)[stream], now)
        else:
            wrong = ~np.isfinite(now)
        if wrong.any():
            break
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    which = None if state.batch is None else stream
    return NonFinite(number, which, kind, tensor.name, at, str(now[at]))


def turned_non_finite(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Leaves out an infinity that was there before, such as the start of a running maximum."""
    return ~np.isfinite(new) & (new != old)
