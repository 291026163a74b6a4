"""What a graph's inputs and outputs are to the layer: rows, states or constants."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from recir.api.arguments import unknown_name, whole_number
from recir.errors import UsageError, worded
from recir.formats.arrays import as_float32
from recir.frontends.onnx.library import dtype_of
from recir.frontends.onnx.model import constant_of
from recir.frontends.onnx.program import Shape
from recir.frontends.onnx.sequences.timing import Timing

Dims = list[int | str]  # a name stands for an open size, and may be empty


class OpenSize(UsageError):
    """An input has a size that neither the file nor `shapes=` gives."""


@dataclass(frozen=True)
class GraphInput:
    name: str
    dtype: np.dtype
    shape: Shape  # with 1 for time
    time: int | None
    start: np.ndarray | None = None  # of a state, from its initializer


@dataclass(frozen=True)
class GraphInterface:
    inputs: list[GraphInput]  # states included
    outputs: list[str]  # the parts of a row
    state: dict[str, str]
    constants: dict[str, np.ndarray]
    timing: Timing
    latency: int


def interface_of(
    graph: onnx.GraphProto,
    state: Any = None,
    time: Any = None,
    shapes: Any = None,
    constants: Any = None,
    outputs: Any = None,
    latency: Any = 0,
) -> GraphInterface:
    declared = {value.name: value for value in graph.input}
    pairs, axes, sizes, values = (
        _by_input(option, given, declared)
        for option, given in (
            ("state", state),
            ("time", time),
            ("shapes", shapes),
            ("constants", constants),
        )
    )
    if (latency := whole_number(latency, "latency", 0)) and not axes:
        needs = worded("latency= needs time=", "--latency needs --time")
        raise UsageError(f"{needs}: only a sequence graph can look ahead")
    results = [output.name for output in graph.output]
    for name, output in pairs.items():
        if output not in results:
            raise unknown_name(output, "an output of the graph", results)
        if name in axes or name in values:
            options = worded("time= or constants=", "--time or --constant")
            raise UsageError(f"{name!r} is a state, so it cannot be in {options} too")
    if both := axes.keys() & values.keys():
        raise UsageError(f"{min(both)!r} is a constant, so it cannot have a time axis")
    # Old exporters list the weights among the inputs.
    stored = {tensor.name for tensor in graph.initializer} - {*pairs, *axes, *sizes}
    fed = [value for name, value in declared.items() if name not in values and name not in stored]
    if not {value.name for value in fed} - set(pairs):
        raise UsageError("the graph has no input that is neither a state nor a constant")
    row = (
        [n for n in results if n not in pairs.values()]
        if outputs is None
        else _chosen(outputs, results)
    )
    if not row:
        raise UsageError("the graph has no output that is not a state")
    fixed = {name: _constant(declared[name], value) for name, value in values.items()}
    inputs, timing = _sized(fed, axes, sizes)
    starts = {tensor.name: tensor for tensor in graph.initializer if tensor.name in pairs}
    inputs = [_started(each, starts[each.name]) if each.name in starts else each for each in inputs]
    return GraphInterface(inputs, row, pairs, fixed, timing, latency)


def _chosen(outputs: Any, results: list[str]) -> list[str]:
    if not isinstance(outputs, list | tuple) or not outputs:
        raise UsageError(f"outputs must list one or more names of outputs, not {outputs!r}")
    for name in outputs:
        if name not in results:
            raise unknown_name(name, "an output of the graph", results)
    return list(outputs)


def _started(state: GraphInput, initializer: onnx.TensorProto) -> GraphInput:
    stored, about = constant_of(initializer), f"the initializer of the state {state.name!r}"
    if stored.dtype.kind == "f":
        as_float32(stored, about)  # refuses what the layer cannot hold
    try:
        np.broadcast_to(stored, state.shape)
        return replace(state, start=stored)
    except ValueError:
        shapes = f"{list(stored.shape)}, and the state has {list(state.shape)}"
        raise UsageError(f"{about} has the shape {shapes}") from None


def _by_input(option: str, given: Any, declared: Iterable[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise UsageError(f"{option} must map the names of inputs, and not be {given!r}")
    for name in given or ():
        if name not in declared:
            raise unknown_name(name, "an input of the graph", list(declared))
    return dict(given or {})


def declared_shape(value: onnx.ValueInfoProto) -> Dims | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    dims = tensor.shape.dim
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dims
    ]


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    dtype = dtype_of(value.type.tensor_type)
    if dtype is None:
        raise UsageError(f"the input {value.name!r} is not a tensor of a known type")
    return dtype


def shapes_agree(first: Iterable[Any] | None, second: Iterable[Any] | None) -> bool:
    if first is None or second is None or len(first := list(first)) != len(second := list(second)):
        return False
    pairs = zip(first, second, strict=True)
    return all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs)


def _shown(dims: Dims) -> str:
    return f"[{', '.join(str(size) or '?' for size in dims)}]"


def _sized(
    fed: list[onnx.ValueInfoProto], axes: dict[str, Any], sizes: dict[str, Any]
) -> tuple[list[GraphInput], Timing]:
    """A size that `shapes=` gives to a name holds wherever that name stands."""
    named: dict[int | str, int | str] = {}
    found, lengths = [], set()
    for value in fed:
        _dtype(value)  # before its shape is missed
        dims = given = declared_shape(value)
        if value.name in sizes:
            given = _given_shape(value.name, sizes[value.name])
            if dims is not None and not shapes_agree(dims, given):
                shown = f"{_shown(dims)}, which {_shown(given)} does not fit"
                raise UsageError(f"the input {value.name!r} has the shape {shown}")
            named |= {
                a: b
                for a, b in zip(dims or [], given, strict=False)
                if a and isinstance(a, str) and b != ""
            }
        if given is None:
            option = worded("in shapes=", "with --shape")
            raise UsageError(f"the input {value.name!r} has no shape: give it {option}")
        dims = dims or [""] * len(given)
        axis = _time_axis(value.name, axes[value.name], len(dims)) if value.name in axes else None
        lengths |= {dims[axis]} if axis is not None else set()
        found.append((value, [a if b == "" else b for a, b in zip(dims, given, strict=True)], axis))
    inputs = []
    for value, dims, axis in found:
        shape = [1 if k == axis else named.get(size, size) for k, size in enumerate(dims)]
        if not all(isinstance(size, int) for size in shape):
            shown = _shown(dims)
            raise OpenSize(f"the input {value.name!r} has a size that is left open, in {shown}")
        if 0 in shape:
            raise UsageError(f"the input {value.name!r} is empty")
        inputs.append(GraphInput(value.name, _dtype(value), tuple(map(int, shape)), axis))
    return inputs, _timing(lengths)


def _timing(declared: set[int | str]) -> Timing:
    fixed = sorted(length for length in declared if isinstance(length, int))
    if len(fixed) > 1:
        raise UsageError(f"the time axes have different lengths in the file: {fixed}")
    if fixed and fixed[0] > 1:
        return Timing(fixed[0], is_stated=True)
    return Timing(None if declared else 0, is_one_position=fixed == [1])


def _given_shape(name: str, given: Any) -> Dims:
    try:
        dims: Dims = ["" if size in (None, -1) else operator.index(size) for size in given]
    except (TypeError, ValueError):
        dims = [0]
    if any(isinstance(size, int) and size < 1 for size in dims):
        raise UsageError(
            f"the shape of {name!r} must be a list of positive integers, not {given!r}"
        )
    return dims


def _time_axis(name: str, axis: Any, rank: int) -> int:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise UsageError(f"{name!r} has {rank} axes, so its time axis cannot be {axis!r}")
    return int(axis) % rank


def _constant(value: onnx.ValueInfoProto, given: Any) -> np.ndarray:
    dtype, dims = _dtype(value), declared_shape(value)
    try:
        array = np.asarray(given)
        with np.errstate(all="ignore"):
            found = array.astype(dtype)
        fits = array.dtype.kind in "biufV" and (dtype.kind not in "biu" or (found == array).all())
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise UsageError(f"the constant {value.name!r} must be of the type {dtype}, not {given!r}")
    if dtype.kind == "f" and array.dtype.kind in "iuf":
        as_float32(array, f"the constant {value.name!r}")  # refuses what the layer cannot hold
        if (np.isinf(found) != np.isinf(array)).any():
            raise UsageError(f"the constant {value.name!r} is too large for the type {dtype}")
    if dims is not None and found.size == 1:
        found = found.reshape([1] * len(dims))
    if dims is not None and not shapes_agree(dims, found.shape):
        shown = f"{_shown(dims)}, not {list(found.shape)}"
        raise UsageError(f"the constant {value.name!r} must have the shape {shown}")
    return found
