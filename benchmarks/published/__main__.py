"""ONNX models on recir and ONNX Runtime: the same results, the right advice, and the time.

    python -m benchmarks.published FOLDER [NAME ...] [--models LIST] [--speech WAV] [--json OUT]

models.json says where each file of FOLDER was published, and under which licence. What is absent is
skipped. An entry has the keywords of `recir.onnx.load`, and `feed`, `steps` and `tolerance`.

A step graph is timed by the step, with the call from Python. A sequence graph is run whole by both
engines, and timed by the token. A time is the least processor time of interleaved rounds on one
thread. ONNX Runtime is timed on the file as it is. Its results are taken with signed 8-bit weights
stored as unsigned ones, which means the same, since without VNNI its sums of the former saturate.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx

import recir.onnx
from benchmarks.measuring import least_times, summarise
from benchmarks.published.feeds import Feeds

KEYWORDS = ("state", "time", "shapes", "constants", "outputs", "latency")
COLUMNS = {"error": "9.0e", "load, s": "9.1f", "ort, us": "9.2f", "recir, us": "9.2f"}
COLUMNS["speed-up"] = "9.2f"
SECONDS, LEAST_ROUNDS = 1.0, 5


def unsigned(model: onnx.ModelProto) -> onnx.ModelProto:
    """The weights of dynamic quantisation, and their zero points, moved up by 128."""
    is_static = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8 and not is_static:
            values = (onnx.numpy_helper.to_array(tensor).astype(int) + 128).astype(np.uint8)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model


class Runtime:
    """A model on ONNX Runtime, with its state carried."""

    def __init__(self, model: onnx.ModelProto, entry: dict, feeds: Feeds) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self.state, self.axes = entry["state"], entry.get("time", {})
        self.count, self.start, self.data = entry.get("steps", 40), {}, {}
        declared = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        for place, value in enumerate(self.session.get_inputs()):
            name, dtype = value.name, onnx.helper.tensor_dtype_to_np_dtype(declared[value.name])
            sizes = enumerate(entry.get("shapes", {}).get(name, value.shape))
            shape = [n if isinstance(n, int) and k != self.axes.get(name) else 1 for k, n in sizes]
            if name in self.state:
                self.start[name] = np.zeros(shape, dtype)
            elif name in entry.get("constants", ()):
                self.start[name] = np.array(entry["constants"][name], dtype)
            else:
                kind = entry.get("feed", {}).get(name, "smooth")
                self.data[name] = feeds.make(kind, shape, self.count, place).astype(dtype)
        others = [v.name for v in self.session.get_outputs() if v.name not in self.state.values()]
        self.kept = entry.get("outputs", others)
        self.asked = list(dict.fromkeys([*self.kept, *self.state.values()]))
        self.whole = {name: np.concatenate(self.data[name], at) for name, at in self.axes.items()}

    def run(self) -> list[dict]:
        """The results of each call."""
        if self.axes:
            return [self.call(self.start | self.whole)]
        feed, found = dict(self.start), []
        for token in range(self.count):
            feed.update((name, rows[token, ...]) for name, rows in self.data.items())
            found.append(results := self.call(feed))
            feed.update((name, results[output]) for name, output in self.state.items())
        return found

    def call(self, feed: dict) -> dict:
        return dict(zip(self.asked, self.session.run(self.asked, feed), strict=True))

    def outputs(self, rows: int) -> list[np.ndarray]:
        """Each as `[rows, width]`."""
        found = self.run()
        if not self.axes:
            return [
                np.array([each[name] for each in found]).reshape(rows, -1) for name in self.kept
            ]
        parts = (found[0][name] for name in self.kept)
        return [np.moveaxis(part, part.shape.index(rows), 0).reshape(rows, -1) for part in parts]


def measured(path: Path, entry: dict, feeds: Feeds) -> dict:
    """It has no times if the results differ."""
    peer, advice = Runtime(onnx.load(path), entry, feeds), recir.onnx.suggest(path)
    row = {"advice": (advice.get("state", {}), advice.get("time", {})) == (peer.state, peer.axes)}
    began = time.process_time()
    layer = recir.onnx.load(path, **{key: entry[key] for key in KEYWORDS if key in entry})
    inputs = [rows.reshape(peer.count, -1).astype(np.float32) for rows in peer.data.values()]
    out = np.empty((peer.count, layer.recurrence.out_width), np.float32)
    tokens = list(zip(out, *inputs, strict=True))

    def run() -> None:
        state = layer.init()
        if peer.axes:
            layer.run(state, *inputs, out=out)
        for own, *token in () if peer.axes else tokens:
            layer.step(state, *token, out=own)

    run()
    row["load, s"], rows = time.process_time() - began, out[entry.get("latency", 0) :]
    wanted = Runtime(unsigned(onnx.load(path)), entry, feeds).outputs(len(rows))
    found = np.split(rows, np.cumsum([part.shape[1] for part in wanted])[:-1], axis=1)
    pairs = zip(found, wanted, strict=True)
    row["error"] = float(np.max([np.abs(a - b).max() / max(1, np.abs(b).max()) for a, b in pairs]))
    if row["error"] <= entry.get("tolerance", 1e-4):
        times = least_times(peer.run, run, rounds=LEAST_ROUNDS, seconds=SECONDS)
        row["ort, us"], row["recir, us"] = (times / peer.count * 1e6).tolist()
        row["speed-up"] = row["ort, us"] / row["recir, us"]
    return row


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--models", type=Path, default=Path(__file__).with_name("models.json"))
    parser.add_argument("--speech", type=Path, help="a mono recording at 16 kHz, in place of noise")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    entries, feeds, rows = json.loads(args.models.read_text("utf-8")), Feeds(args.speech), {}
    if unknown := set(args.names) - set(entries):
        parser.error(f"{min(unknown)} is none of {', '.join(entries)}")
    print(f"{'':24}", *(f"{column:>9}" for column in COLUMNS))
    for name in args.names or entries:
        if not (path := args.folder / entries[name]["file"]).is_file():
            print(f"{name} is skipped: it needs {path}")
            continue
        rows[name] = row = measured(path, entries[name], feeds)
        cells = (format(row[c], form) if c in row else f"{'-':>9}" for c, form in COLUMNS.items())
        print(f"{name:24}", *cells, "" if row["advice"] else "suggest differs", flush=True)
    return summarise(rows, args.json)


if __name__ == "__main__":
    sys.exit(main())
