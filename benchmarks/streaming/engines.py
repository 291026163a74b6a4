"""A model's step on each engine: flat inputs in, the outputs that are not states out."""

import os
from collections.abc import Callable, Sequence

import numpy as np

import recir.onnx
from benchmarks.streaming.models import Model

Step = Callable[..., Sequence[np.ndarray]]


def _session(model: Model):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.peer_path, options)


class Graph:
    """The inputs and outputs of a model, and the carrying of its state for a peer."""

    def __init__(self, model: Model) -> None:
        self.model, session, given = model, _session(model), model.options.get("shapes", {})
        self.shapes = {v.name: given.get(v.name, v.shape) for v in session.get_inputs()}
        self.outputs = [value.name for value in session.get_outputs()]
        self.state = model.options["state"]
        self.constants = {n: np.array(v) for n, v in model.options.get("constants", {}).items()}
        self.fed = [n for n in self.shapes if n not in self.state and n not in self.constants]

    def tokens(self, count: int) -> list[list[np.ndarray]]:
        rng, shapes = np.random.default_rng(0), [self.shapes[name] for name in self.fed]
        return [
            [np.asarray(0.3 * rng.standard_normal(shape), np.float32) for shape in shapes]
            for _ in range(count)
        ]

    def carried(self, call: Callable[[dict], Sequence[np.ndarray]]) -> Step:
        """`call` maps all inputs by name to all outputs in order."""
        feed = {n: np.zeros(self.shapes[n], np.float32) for n in self.state} | self.constants
        back = [(name, self.outputs.index(output)) for name, output in self.state.items()]
        kept = [k for k, output in enumerate(self.outputs) if output not in self.state.values()]

        def step(*inputs):
            feed.update(zip(self.fed, inputs))  # noqa: B905, since the check would be timed
            results = call(feed)
            feed.update((name, results[k]) for name, k in back)
            return [results[k] for k in kept]

        return step


def on_ort(graph: Graph) -> Step:
    session = _session(graph.model)
    return graph.carried(lambda feed: session.run(None, feed))


def on_openvino(graph: Graph) -> Step:
    import openvino

    core = openvino.Core()
    model = core.read_model(graph.model.peer_path)
    model.reshape({n: shape for n, shape in graph.shapes.items() if n not in graph.constants})
    config = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return graph.carried(lambda feed: request.infer(feed, share_inputs=True).to_tuple())


def on_tract(graph: Graph) -> Step:
    import tract

    model = tract.onnx().load(str(graph.model.peer_path))
    for place, (name, shape) in enumerate(graph.shapes.items()):
        if name not in graph.constants:
            model.set_input_fact(place, ",".join([*map(str, shape), "f32"]))
    for place in range(len(graph.outputs)):
        model.set_output_fact(place, None)
    runner = model.into_model().into_runnable()
    return graph.carried(
        lambda feed: [result.to_numpy() for result in runner.run([feed[n] for n in graph.shapes])]
    )


def on_recir(graph: Graph, **options) -> Step:
    layer = recir.onnx.load(graph.model.path, **graph.model.options, **options)
    state, out = layer.init(), np.empty(layer.recurrence.out_width, np.float32)
    return lambda *inputs: [layer.step(state, *(x.reshape(-1) for x in inputs), out=out)]


PEERS = {"ort": on_ort, "openvino": on_openvino, "tract": on_tract}


def rows_of(step: Step, tokens: list[list[np.ndarray]]) -> np.ndarray:
    return np.array([np.concatenate([y.ravel() for y in step(*inputs)]) for inputs in tokens])


def error_of(rows: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, relative to the largest result if that is over 1."""
    return float(np.abs(rows - wanted).max() / max(1, np.abs(wanted).max()))
