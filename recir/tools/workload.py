"""A layer with inputs to run it on, given or generated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from recir.api import arguments
from recir.api.entry import compile
from recir.api.internal import core_of, node_of, stored_weights
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.api.state import State
from recir.errors import LimitError, UsageError
from recir.formats.arrays import FLOAT32, as_float32
from recir.formats.tensors import fill
from recir.ir import Lookup, Node, Read, Tensor, postorder

MAX_GENERATED_ELEMENTS = 2**30
_USUAL_TOKENS, _USUAL_ELEMENTS = 512, 2**25
_MOST_CHECKS = 64  # of the state, for NaN, infinity and subnormals
_RANGES = ((-1.0, 1.0), (0.1, 0.9), (-0.9, -0.1))
_WHOLE_RANGES = ((0, 2), (1, 2))  # for inputs that a guard requires to be ids or counts


class Feed(Protocol):
    """Tokens for a layer, which need not all be in memory."""

    @property
    def layer(self) -> Layer: ...

    @property
    def batch(self) -> int | None: ...

    @property
    def tokens(self) -> int: ...

    def between(self, start: int, stop: int) -> Workload: ...


def rows_shape(feed: Feed) -> tuple[int, ...]:
    streams = () if feed.batch is None else (feed.batch,)
    return (*streams, feed.tokens, feed.layer.recurrence.out_width)


@dataclass(frozen=True)
class Workload:
    layer: Layer
    inputs: Sequence[np.ndarray]  # [T, w] each, or [B, T, w]

    @classmethod
    def of(cls, layer: Layer, inputs: Sequence[Any]) -> Workload:
        """Checks the inputs, and tells a batch from one stream by their shapes."""
        node = node_of(layer)
        arrays = [as_float32(value, f"input {n}") for n, value in enumerate(inputs)]
        arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
        batch = batch_of(list(zip(node.inputs, arrays, strict=False)))
        rows = arguments.input_rows(node, arrays, FLOAT32, batch, timed=True)
        return cls(layer, [streams[0] if batch is None else streams for streams in rows])

    @property
    def batch(self) -> int | None:
        return len(self.inputs[0]) if self.inputs[0].ndim == 3 else None

    @property
    def tokens(self) -> int:
        return self.inputs[0].shape[-2]

    def new_state(self) -> State:
        return self.layer.init(batch=self.batch)

    def new_rows(self) -> np.ndarray:
        return np.zeros(rows_shape(self), FLOAT32)

    def token(self, number: int) -> list[np.ndarray]:
        return [np.ascontiguousarray(rows[..., number, :]) for rows in self.inputs]

    def between(self, start: int, stop: int) -> Workload:
        return Workload(self.layer, [rows[..., start:stop, :] for rows in self.inputs])

    def recompiled(self, **options: Any) -> Workload:
        """This workload with its node compiled again with `options`."""
        layer = self.layer
        rec = compile(core_of(layer).written, **options)
        return Workload(Layer(rec, stored_weights(layer), layer.application), self.inputs)

    def hazards(self) -> Iterator[str]:
        """Names NaN, infinity or subnormals as the state reaches them, since they distort times."""
        state = self.new_state()
        # A running maximum may start at minus infinity, which is not the data's doing.
        started_finite = {name: np.isfinite(start) for name, start in state.to_dict().items()}
        stride = max(1, self.tokens // _MOST_CHECKS)
        for start, stop in itertools.pairwise([0, *range(1, self.tokens, stride), self.tokens]):
            self.layer.run(state, *self.between(start, stop).inputs)
            floats = ((n, x) for n, x in state.to_dict().items() if x.dtype.kind == "f")
            for name, values in floats:
                magnitude = values.view(np.uint32) & 0x7FFFFFFF
                found = {
                    "NaN": np.isnan(values),
                    "infinity": np.isinf(values) & started_finite[name],
                    "subnormals": (magnitude > 0) & (magnitude < 0x800000),
                }
                yield from (hazard for hazard, where in found.items() if where.any())


def token_count(rec: Recurrence, tokens: int | None, batch: int | None) -> int:
    """How many tokens to generate: `tokens` if that many may be, or else as many as is usual."""
    per_token = (batch or 1) * (sum(rec.input_widths) + rec.out_width)
    count = max(1, min(_USUAL_TOKENS, _USUAL_ELEMENTS // per_token)) if tokens is None else tokens
    if count * per_token > MAX_GENERATED_ELEMENTS:
        raise LimitError(
            f"{count} tokens of {per_token} values are too many to generate; "
            f"the limit is {MAX_GENERATED_ELEMENTS} values"
        )
    return count


def generated(
    rec: Recurrence,
    layer: Layer | None = None,
    inputs: Sequence[Any] | None = None,
    *,
    tokens: int | None = None,
    batch: int | None = None,
    seed: int = 0,
) -> Workload:
    """Draws the weights, the inputs or both, whichever are not given.

    A node does not say which values keep it stable, so a few ranges are tried in turn.
    """
    count = token_count(rec, tokens, batch)
    leading = (count,) if batch is None else (batch, count)
    random = np.random.default_rng(seed)
    first, refusal = None, None
    input_ranges = _RANGES + _WHOLE_RANGES * bool(node_of(rec).guards)
    for input_range, weight_range in itertools.product(
        input_ranges if inputs is None else _RANGES[:1],
        _RANGES if layer is None and rec.weights else _RANGES[:1],
    ):
        workload = Workload.of(
            layer or Layer(rec, _drawn_weights(rec, weight_range, random), 0),
            _drawn_inputs(rec, leading, input_range, random) if inputs is None else inputs,
        )
        try:
            if not any(workload.between(0, _USUAL_TOKENS).hazards()):
                return workload
            first = first or workload
        except UsageError as error:  # a guard has failed
            refusal = error
    if first is None:
        assert refusal is not None
        raise refusal
    return first


def _drawn_weights(
    rec: Recurrence, bounds: tuple[float, float], random: np.random.Generator
) -> dict[str, np.ndarray]:
    weights = {}
    for weight in rec.weights:
        fan_in = weight.shape[-1] if len(weight.shape) > 1 else 1
        weights[fill(weight.tensor, 0)] = _drawn(weight.shape, bounds, random) / math.sqrt(fan_in)
    return weights


def _drawn_inputs(
    rec: Recurrence,
    leading: tuple[int, ...],
    bounds: tuple[float, float],
    random: np.random.Generator,
) -> list[np.ndarray]:
    values, tables = {}, _table_lengths(node_of(rec))
    for tensor in node_of(rec).inputs:
        if tensor.name in tables or bounds in _WHOLE_RANGES:
            low, high = (0, tables[tensor.name]) if tensor.name in tables else map(int, bounds)
            ids = random.integers(low, high, (*leading, tensor.numel))
            values[tensor.value, tensor.numel] = ids.astype(FLOAT32)
            continue
        norm = math.sqrt(tensor.shape[-1]) if len(tensor.shape) > 1 else 1
        values[tensor.value, tensor.numel] = _drawn((*leading, tensor.numel), bounds, random) / norm
    drawn = [values[tensor.value, tensor.numel] for tensor in rec.inputs]
    for allowed in core_of(rec).input_ranges:
        rows = drawn[allowed.position]
        # Mirrored where that is enough, since values that all lie on a bound are not typical.
        is_outside = (rows < allowed.low) | (rows > allowed.high)
        np.clip(np.where(is_outside, -rows, rows), allowed.low, allowed.high, out=rows)
    return drawn


def _table_lengths(node: Node) -> dict[str, int]:
    """For each tensor whose values are looked up as they are, how many entries they can pick."""
    lengths: dict[str, int] = {}
    for read in postorder(*(assignment.body for assignment in node.assignments)):
        if not isinstance(read, Read) or not read.args:
            continue
        for subscript, size in zip(read.subscripts, node.tensors[read.tensor].shape, strict=True):
            for atom, factor in subscript.terms:
                if isinstance(atom, Lookup) and isinstance(atom.value, Read):
                    most = max(1, size // abs(factor))
                    lengths[atom.value.tensor] = min(most, lengths.get(atom.value.tensor, most))
    return lengths


def _drawn(
    shape: tuple[int, ...], bounds: tuple[float, float], random: np.random.Generator
) -> np.ndarray:
    low, high = bounds
    return random.random(shape, np.float32) * (high - low) + low


def batch_of(pairs: Sequence[tuple[Tensor, np.ndarray]]) -> int | None:
    """The number of streams in these inputs, or None if they are one without an axis for it."""
    if any(array.ndim > 1 and array.shape[1:] not in ((t.numel,), t.shape) for t, array in pairs):
        for tensor, array in pairs:
            if array.ndim > 1 and array.shape[2:] in ((tensor.numel,), tensor.shape):
                return len(array)
    return None
