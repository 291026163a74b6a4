"""Graphs from ONNX's text form, and their results on ONNX Runtime."""

import os

import numpy as np
import onnx
import onnx.parser
from nodes import assert_prints_back
from onnx import numpy_helper

import recir.onnx
from recir.api.internal import core_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def graph(text, opset=17, **stored):
    """A tuple among `stored` is the shape of random weights, and anything else is the value."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "vendor" : 1]>'
    model, rng = onnx.parser.parse_model(f"{header} model {text}"), np.random.default_rng(0)
    for name, given in stored.items():
        value = noise(rng, given) if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    return model


def noise(rng, shape):
    return np.asarray(0.5 * rng.standard_normal(shape), np.float32)


def shape_of(value, length=1):
    return tuple(dim.dim_value or length for dim in value.type.tensor_type.shape.dim)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def stepped(model, state, tokens=5):
    """Random `[tokens, width]` inputs, and the rows that ONNX Runtime steps through."""
    session, rng = session_of(model), np.random.default_rng(1)
    shapes = {value.name: shape_of(value) for value in model.graph.input}
    inputs = {n: noise(rng, (tokens, *shape)) for n, shape in shapes.items() if n not in state}
    held, rows = {name: np.zeros(shapes[name], np.float32) for name in state}, []
    for token in range(tokens):
        results = session.run(None, held | {n: np.asarray(x[token]) for n, x in inputs.items()})
        named = dict(zip((value.name for value in model.graph.output), results, strict=True))
        held = {name: named[output] for name, output in state.items()}
        rows.append(np.hstack([y.ravel() for n, y in named.items() if n not in state.values()]))
    return [x.reshape(tokens, -1) for x in inputs.values()], np.array(rows, np.float32)


def by_token(array, axis):
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def is_close(rows, wanted):
    scale = max(1, np.abs(wanted).max())
    return rows.shape == wanted.shape and np.abs(rows - wanted).max() <= 1e-4 * scale


def check_steps(model, state, backend="reference", tokens=5):
    inputs, wanted = stepped(model, state, tokens)
    layer = recir.onnx.load(model, state=state, backend=backend)
    assert is_close(layer.run(layer.init(), *inputs), wanted)
    assert_prints_back(core_of(layer).written)
    return layer


def check_stream(model, axis, backend="reference", length=23):
    """The graph has one input and one output, which has time as any axis, or is the last step."""
    (given,) = model.graph.input
    x = noise(np.random.default_rng(1), shape_of(given, length))
    layer = recir.onnx.load(model, time={given.name: axis}, backend=backend)
    (y,) = session_of(model).run(None, {given.name: x})
    (width,) = layer.recurrence.input_widths  # a token may be several positions
    if x.size % width:
        return layer
    rows = layer.run(layer.init(), by_token(x, axis).reshape(-1, width))
    is_last_step = is_close(rows[-1], y.ravel())
    assert is_last_step or any(
        is_close(rows.ravel(), wanted.ravel()) for wanted in _readings(y, *rows.shape)
    )
    assert_prints_back(core_of(layer).written)
    return layer


def _readings(y, length, width):
    """A reshape may have joined time with slower and faster axes."""
    for axis, size in enumerate(y.shape):
        rate = width * size // y.size
        if rate > 1:  # the rows of a faster output are its first positions
            yield by_token(y, axis)[: rate * length]
        rest = size // length if size % length == 0 else 0
        for outer in (n for n in range(1, rest + 1) if rest % n == 0):
            split = y.reshape(*y.shape[:axis], outer, size // outer, -1)
            yield by_token(split, axis + 1).reshape(length, -1)
