"""ggml: its fused op alone, or the whole cell as a graph that copies its state back."""

import ctypes

import numpy as np

from ...measuring import aligned
from ..runner import Runner, loader
from ..workloads import Arrays, Workload
from .ggml_binding import Graph, library


def version() -> str:
    return f"ggml {library().ggml_version().decode()}"


def _scan_op(graph: Graph, workload: Workload, inputs: Arrays, state: np.ndarray) -> tuple:
    """The op, whose result is the output rows and then the new state, and its state operand."""
    heads, tokens = workload.heads, len(next(iter(inputs.values())))
    if workload.name.startswith("mamba"):  # Mamba-1 has one channel a head
        size = state.shape[-1]
        s = graph.wrap(state.reshape(1, heads, -1, size))
        x, dt = graph.wrap(inputs["x"].reshape(1, tokens, heads, -1)), graph.wrap(inputs["dt"])
        A = graph.constant(workload.weights["A"].reshape(heads, -1))
        B, C = (graph.wrap(inputs[name].reshape(1, tokens, 1, size)) for name in "BC")
        return graph.ssm_scan(s, x, dt, A, B, C, graph.wrap(np.zeros(1, np.int32))), s
    rows = {name: graph.wrap(array.reshape(tokens, heads, -1)) for name, array in inputs.items()}
    if workload.name == "gated_delta" and library().ggml_version() != b"0.12.0":
        s, snapshots = graph.wrap(state), 1
        return graph.gated_delta_net(*rows.values(), s, snapshots), s
    s = graph.wrap(state.reshape(1, -1))
    if workload.name == "gla":
        return graph.gated_linear_attn(*(rows[name] for name in "kvqg"), s, ctypes.c_float(1)), s
    op = graph.rwkv_wkv7 if workload.name == "rwkv7" else graph.gated_delta_net
    return op(*rows.values(), s), s


def _scan(workload: Workload, tokens: int, whole_cell: bool) -> Runner:
    graph, inputs, (initial,) = Graph(), workload.input_buffers(tokens), workload.state.values()
    channels = workload.width // workload.heads
    result = aligned(np.zeros(tokens * workload.width + initial.size))
    y = result[: -initial.size].reshape(tokens, -1)
    state = aligned(initial) if whole_cell else result[y.size :].reshape(initial.shape)
    state[...] = initial.mT if workload.name == "gated_delta" else initial

    op, state_operand = _scan_op(graph, workload, inputs, state)
    roots = [graph.point(op, result)]
    skip = workload.weights["Dk"].repeat(channels) if "Dk" in workload.weights else None
    if whole_cell:
        roots.append(graph.cpy(graph.part(op, y.size, state.size), state_operand))
        if skip is not None:
            rows = graph.reshape_2d(graph.part(op, 0, y.size), workload.width, tokens)
            skipped = graph.mul(graph.wrap(inputs["x"]), graph.constant(skip))
            roots.append(graph.add_inplace(rows, skipped))

    def load(new: Arrays) -> None:
        loader(inputs)(new)
        if workload.name == "gated_delta":  # the op divides y by this
            inputs["q"] *= channels**0.5

    def output(_: object) -> np.ndarray:
        return y.copy() if whole_cell or skip is None else y + skip * inputs["x"]

    return Runner(graph.finish(*roots), load, output, lambda: [state], graph)


def _convolution_op(workload: Workload, tokens: int) -> Runner:
    graph, weights, history = Graph(), workload.weights, workload.state["s"].T
    window = aligned(np.pad(history, ((0, 0), (tokens, 0))))
    y = graph.ssm_conv(graph.wrap(window), graph.constant(weights["w"].T))

    def load(new: Arrays) -> None:
        window[:] = np.concatenate([window[:, tokens:], new["x"].T], axis=1)

    return Runner(
        graph.finish(y), load, lambda _: graph.array(y) + weights["b"], lambda: [window], graph
    )


def _convolution_cell(workload: Workload, tokens: int) -> Runner:
    graph, inputs, state = Graph(), workload.input_buffers(tokens), aligned(workload.state["s"].T)
    taps, bias = (graph.constant(array.T) for array in workload.weights.values())
    s, (channels, kept) = graph.wrap(state), state.shape
    window = graph.concat(s, graph.transpose(graph.wrap(inputs["x"])), 0)
    y = graph.add_inplace(graph.ssm_conv(window, taps), bias)
    newest = graph.view_2d(window, kept, channels, 4 * (tokens + kept), 4 * tokens)
    run = graph.finish(y, graph.cpy(newest, s))
    return Runner(run, loader(inputs), lambda _: graph.array(y).copy(), lambda: [state], graph)


def _composed_step(workload: Workload) -> Runner:
    """ema, lstm and gru, which have no op, out of ggml's general ones."""
    g, inputs, state = Graph(), workload.input_buffers(1), workload.state_buffers()
    x, (h, *others) = g.wrap(inputs["x"][0]), map(g.wrap, state)
    w = {name: g.constant(array.T) for name, array in workload.weights.items()}

    def gate(z: ctypes.c_void_p, first: int, count: int = 1) -> ctypes.c_void_p:
        return g.part(z, first * workload.width, count * workload.width)

    if workload.name == "ema":
        fresh = g.mul(x, g.constant(1 - workload.weights["a"]))
        root = g.add_inplace(g.mul_inplace(h, w["a"]), fresh)
    elif workload.name == "lstm":
        z = g.add(g.add(g.mul_mat(w["Wx"], x), g.mul_mat(w["Wh"], h)), w["b"])
        i, f, o = (g.sigmoid(gate(z, k)) for k in (0, 1, 3))
        c = g.add_inplace(g.mul_inplace(others[0], f), g.mul(i, g.tanh(gate(z, 2))))
        root = g.cpy(g.mul(o, g.tanh(c)), h)
    else:
        u, v = g.add(g.mul_mat(w["Wx"], x), w["bx"]), g.add(g.mul_mat(w["Wh"], h), w["bh"])
        rz = g.sigmoid(g.add(gate(u, 0, 2), gate(v, 0, 2)))
        n = g.tanh(g.add(gate(u, 2), g.mul(gate(rz, 0), gate(v, 2))))
        root = g.cpy(g.add(n, g.mul(gate(rz, 1), g.sub(h, n))), h)
    return Runner(g.finish(root), loader(inputs), lambda _: state[0].copy(), lambda: state, g)


def build(workload: Workload, tokens: int, whole_cell: bool = False) -> Runner | None:
    if workload.name in ("ema", "lstm", "gru"):
        return _composed_step(workload) if whole_cell and tokens == 1 else None
    if workload.name == "conv1d":
        return (_convolution_cell if whole_cell else _convolution_op)(workload, tokens)
    return _scan(workload, tokens, whole_cell)
