"""The graph of a run: a chain of tasks through time for each chunk of streams."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from recir.api import arguments
from recir.api.internal import check_node, core_of, node_of, stored_weights
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.api.state import State
from recir.dask._pacing import Pacer
from recir.errors import UsageError
from recir.formats.arrays import as_floats
from recir.ir import Tensor
from recir.runtime.base import Arrays

_READ_AHEAD = 3  # chunks of time that may be in memory for one chunk of streams


def run(layer: Layer, *arrays: Any, state: Any = None, lengths: Any = None) -> da.Array:
    """The rows of `layer.run` for `[B, T, w]` Dask arrays, as a lazy array with the same bits.

    `state` is where the streams start, as a `State` or as values by name; it is left alone.
    """
    if not isinstance(layer, Layer):
        raise UsageError(f"expected a Layer from `rec.bind()`, not {type(layer).__name__}")
    rec, dtype = layer.recurrence, core_of(layer).dtype
    inputs, lengths = _checked(layer, arrays, lengths)
    streams, tokens = inputs[0].shape[:2]
    start = _start(layer, state, streams)
    if not streams or not tokens:
        return da.zeros((streams, tokens, rec.out_width), dtype=dtype, chunks=-1)
    stream_spans, time_spans = (_common_spans(inputs, axis) for axis in (0, 1))
    chunks = [tuple(s.stop - s.start for s in spans) for spans in (stream_spans, time_spans)]
    inputs = [x.rechunk((*chunks, *x.shape[2:])) for x in inputs]

    # Plain data, not a Layer: only the workers should compile, each for its own CPU.
    parts = rec.node, core_of(rec).options, stored_weights(layer), layer.application
    layer_key = f"recir-layer-{tokenize(parts)}"
    token = tokenize(layer_key, [x.name for x in inputs], start, lengths)
    advanced, carried, done = (f"recir-{w}-{token}" for w in ("run", "state", "done"))
    result = _placeholder((*chunks, (rec.out_width,)), dtype, token)
    results, keys = result.__dask_keys__(), [x.__dask_keys__() for x in inputs]
    sources = HighLevelGraph.merge(*(x.__dask_graph__() for x in inputs))
    pacer = Pacer(sources, token)
    tasks = [Task(layer_key, _bind, DataNode(None, parts))]
    for (t, time), (b, some) in itertools.product(enumerate(time_spans), enumerate(stream_spans)):
        gate = (done, b, t - _READ_AHEAD) if t >= _READ_AHEAD else None
        blocks = [pacer.after(gate, next(flatten(its[b][t]))) for its in keys]
        before = (
            TaskRef((carried, b, t - 1))
            if t
            else DataNode(None, {n: a if len(a) == 1 else a[some] for n, a in start.items()})
        )
        left = np.clip(lengths[some] - time.start, 0, time.stop - time.start)
        key = advanced, b, t
        tasks += [
            Task(key, _advance, TaskRef(layer_key), before, List(*map(TaskRef, blocks)), left),
            Task(results[b][t][0], operator.getitem, TaskRef(key), 0),
            Task((carried, b, t), operator.getitem, TaskRef(key), 1),
            Task((done, b, t), len, TaskRef(key)),
        ]
    # The pacer's tasks may read from any layer, so none of them may be fused away.
    graph = HighLevelGraph(
        {**sources.layers, result.name: {task.key: task for task in tasks} | pacer.tasks},
        {**sources.dependencies, result.name: set(sources.layers)},
    )
    rebuild, parts_of_result = result.__dask_postpersist__()
    return rebuild(graph, *parts_of_result)


def _placeholder(chunks: tuple[tuple[int, ...], ...], dtype: np.dtype, token: str) -> da.Array:
    """An array with the result's keys, to be rebuilt on the real graph.

    Under query planning, that is the only public way from a graph to an array.
    """
    empty = da.empty(tuple(map(sum, chunks)), dtype=dtype, chunks=chunks)
    return empty.map_blocks(recir_rows, token, meta=np.empty((0, 0, 0), dtype), dtype=dtype)


def recir_rows(block: np.ndarray, token: str) -> np.ndarray:
    """Returns the block as it is. The function only lends its name to the result's tasks."""
    return block


def _bind(parts: tuple[Any, ...]) -> Layer:
    node, options, weights, application = parts
    return Layer(Recurrence(node, options), weights, application)


def _advance(
    layer: Layer, before: Arrays, blocks: list[np.ndarray], lengths: np.ndarray
) -> tuple[np.ndarray, Arrays]:
    """Works on a copy of the state, because the scheduler may run a task again."""
    state = layer.init(before, batch=len(lengths))
    return layer.run(state, *blocks, lengths=lengths), state.to_dict()


def _checked(layer: Layer, arrays: Sequence[Any], lengths: Any) -> tuple[list[da.Array], Any]:
    node = node_of(layer)
    if len(arrays) != len(node.inputs):
        arguments.input_rows(node, arrays, core_of(layer).dtype, None, timed=True)  # refuses them
    inputs = [_lazy(x, t, core_of(layer).dtype) for x, t in zip(arrays, node.inputs, strict=True)]
    # The checks of a local run, on arrays of the same shapes that take no memory.
    stand_ins = [
        arguments.token_rows(np.broadcast_to(False, x.shape), tensor, len(x), True, position)
        for position, (x, tensor) in enumerate(zip(inputs, node.inputs, strict=True))
    ]
    if len({x.shape[:2] for x in inputs}) > 1:
        found = (f"{t} has {list(x.shape[:2])}" for t, x in zip(node.inputs, inputs, strict=True))
        raise UsageError(f"the inputs differ in [B, T]: {', '.join(found)}")
    return inputs, np.array(arguments.tokens_of(stand_ins, lengths, 1).lengths, np.int64)


def _lazy(value: Any, tensor: Tensor, dtype: np.dtype) -> da.Array:
    what = f"input {tensor}"
    array = value if isinstance(value, da.Array) else da.from_array(as_floats(value, what, dtype))
    as_floats(np.empty(0, array.dtype), what, dtype)
    if any(map(math.isnan, array.shape)):
        raise UsageError(f"{what} has unknown chunk sizes; call its compute_chunk_sizes() first")
    if tensor.numel == 1 and array.ndim == 2 and array.shape[1] != 1:
        array = array[:, :, None]
    if array.ndim < 3:
        raise UsageError(
            f"{what} must have the shape [B, T, {tensor.numel}], not {list(array.shape)}; "
            "for a single stream, pass x[None]"
        )
    return array


def _start(layer: Layer, state: Any, streams: int) -> Arrays:
    if isinstance(state, State):
        check_node(layer, state)
        state = state.to_dict()
    values = {} if state is None else state
    arrays = arguments.state_values(node_of(layer), values, streams, core_of(layer).dtype)
    return {name: array.copy() for name, array in arrays.items()}


def _common_spans(inputs: list[da.Array], axis: int) -> list[slice]:
    """The axis, cut wherever one of the inputs is."""
    cuts = {cut for x in inputs for cut in itertools.accumulate(x.chunks[axis], initial=0)}
    return list(itertools.starmap(slice, itertools.pairwise(sorted(cuts))))
