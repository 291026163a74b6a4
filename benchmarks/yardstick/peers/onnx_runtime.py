"""ONNX Runtime's fused ops, one a model, with inputs, outputs and state bound in advance."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from ...measuring import aligned
from ..runner import Runner, loader
from ..workloads import Arrays, Workload


def version() -> str:
    return f"ONNX Runtime {onnxruntime.__version__}"


def _batch_of_one(arrays: Arrays) -> Arrays:
    return {name: array[None] for name, array in arrays.items()}


@dataclass
class Op:
    """An op, and the untimed conversions between its tensors and the workload's."""

    name: str
    operands: list[str]  # "" leaves an optional one out
    state: Arrays
    out_shape: tuple[int, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    constants: Arrays = field(default_factory=dict)
    feed: Callable[[Arrays], Arrays] = _batch_of_one
    finish: Callable[[np.ndarray, Arrays], np.ndarray] = lambda y, inputs: y
    domain: str = "com.microsoft"


def _rnn(workload: Workload, tokens: int) -> Op:
    weights, size, lstm = workload.weights, workload.width, workload.name == "lstm"
    order = [0, 3, 1, 2] if lstm else [1, 0, 2]  # ONNX has i o f c, and z r h

    def gates(array: np.ndarray) -> np.ndarray:
        return array.T.reshape(len(order), size, -1)[order].reshape(1, len(order) * size, -1)

    biases = [weights["b"], 0 * weights["b"]] if lstm else [weights["bx"], weights["bh"]]
    return Op(
        workload.name.upper(),
        ["x", "W", "R", "B", "", *workload.state],
        {name: array[None, None] for name, array in workload.state.items()},
        (tokens, 1, 1, size),
        attributes={"hidden_size": size} | ({} if lstm else {"linear_before_reset": 1}),
        constants={
            "W": gates(weights["Wx"]),
            "R": gates(weights["Wh"]),
            "B": np.concatenate([gates(bias)[..., 0] for bias in biases], axis=1),
        },
        feed=lambda inputs: {"x": inputs["x"][:, None]},
        domain="",
    )


def _convolution(workload: Workload, tokens: int) -> Op:
    return Op(
        "CausalConvWithState",
        ["x", "w", "b", "s"],
        {"s": workload.state["s"].T[None]},
        (1, workload.width, tokens),
        constants={"w": workload.weights["w"].T[:, None], "b": workload.weights["b"]},
        feed=lambda inputs: {"x": inputs["x"].T[None]},
        finish=lambda y, inputs: y[0].T,
    )


def _gated_delta_net(workload: Workload, tokens: int) -> Op:
    return Op(
        "GatedDeltaNet",
        ["q", "k", "v", "", "g", "beta", "S"],
        {"S": workload.state["S"].mT[None]},
        (tokens, workload.heads, workload.width // workload.heads),
        attributes={"scale": 1.0},
        feed=lambda inputs: dict(zip(inputs, workload.by_head(inputs), strict=True)),
    )


def _linear_attention(workload: Workload, tokens: int, rule: str, state: np.ndarray) -> Op:
    heads = workload.heads
    return Op(
        "LinearAttention",
        ["q", "k", "v", "S", "g"],
        {"S": state[None]},
        (1, tokens, workload.width),
        {"q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0, "update_rule": rule},
    )


def _gated_delta(workload: Workload, tokens: int) -> Op:
    op = _linear_attention(workload, tokens, "gated_delta", workload.state["S"])
    op.operands.append("beta")
    return op


def _gla(workload: Workload, tokens: int) -> Op:
    op = _linear_attention(workload, tokens, "gated", workload.state["S"])
    op.feed = lambda inputs: _batch_of_one(inputs | {"g": np.log(inputs["g"])})
    return op


def _mamba2(workload: Workload, tokens: int) -> Op:
    """Mamba-2 is gated linear attention with q = C, k = B and v = x * delta."""
    heads, weights = workload.heads, workload.weights
    channels = workload.width // heads

    def feed(inputs: Arrays) -> Arrays:
        delta = np.log1p(np.exp(inputs["dt"]))
        q, k = np.tile(inputs["C"], heads), np.tile(inputs["B"], heads)
        v = inputs["x"] * delta.repeat(channels, axis=1)
        return _batch_of_one({"q": q, "k": k, "v": v, "g": delta * weights["A"]})

    op = _linear_attention(workload, tokens, "gated", workload.state["s"].mT)
    op.feed = feed
    op.finish = lambda y, inputs: y + weights["Dk"].repeat(channels) * inputs["x"]
    return op


_OPS = {
    "conv1d": _convolution,
    "mamba2": _mamba2,
    "gla": _gla,
    "gated_delta": _gated_delta,
    "lstm": _rnn,
    "gru": _rnn,
}


def _session(op: Op, inputs: Arrays, outputs: Arrays) -> onnxruntime.InferenceSession:
    def declare(arrays: Arrays) -> list:
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
            for name, array in arrays.items()
        ]

    node = helper.make_node(op.name, op.operands, list(outputs), domain=op.domain, **op.attributes)
    constants = [numpy_helper.from_array(aligned(a), name) for name, a in op.constants.items()]
    graph = helper.make_graph([node], op.name, declare(inputs), declare(outputs), constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def build(workload: Workload, tokens: int, gated_delta_net: bool = False) -> Runner | None:
    describe = ({"gated_delta": _gated_delta_net} if gated_delta_net else _OPS).get(workload.name)
    if describe is None:
        return None
    op, loaded = describe(workload, tokens), workload.input_buffers(tokens)
    buffers = {name: aligned(array) for name, array in op.feed(loaded).items()}
    state = {name: aligned(array) for name, array in op.state.items()}
    y = aligned(np.zeros(op.out_shape))

    # The state is bound in place, which passes the check and saves a copy on each step.
    inputs = buffers | state
    outputs = {"y": y} | {f"{name}_next": array for name, array in state.items()}
    session = _session(op, inputs, outputs)
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)

    def load(new: Arrays) -> None:
        loaded.update(new)
        loader(buffers)(op.feed(new))

    # No RunOptions: passing one costs 40 us a call, as the wrapper catches a C++ exception.
    run = partial(session.run_with_iobinding, binding)
    return Runner(run, load, lambda _: np.array(op.finish(y, loaded)), state.values)
