"""One step of published streaming models on recir, ONNX Runtime, OpenVINO and tract.

    pip install onnx onnxruntime tract && pip install --no-deps openvino silero-vad
    python -m benchmarks.streaming FOLDER [NAME ...] [--models LIST] [--no-load] [--json OUT]

FOLDER has gtcrn.onnx and gtcrn_simple.onnx of github.com/Xiaobin-Rong/gtcrn, and model_1.onnx and
model_2.onnx of github.com/breizhn/DTLN as dtln_1.onnx and dtln_2.onnx. What is absent is skipped.

Each engine runs 40 steps with its state carried, and is timed only if it is within 1e-4 of ONNX
Runtime. A time is the best of interleaved rounds on one core, with the call from Python. Loading is
timed in a new process, from `recir.onnx.load` to the end of the first step.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import pin, summarise
from benchmarks.streaming.engines import PEERS, Graph, error_of, on_recir, rows_of
from benchmarks.streaming.models import LIST, Model, listed

TOKENS, ROUNDS, TOLERANCE = 40, 15, 1e-4
COLUMNS = (*PEERS, "recir", "speed-up", "cold, s", "cached, s")

_LOAD = """
import json, sys, time
import numpy as np
import recir.onnx
began = time.perf_counter()
layer = recir.onnx.load(sys.argv[1], **json.loads(sys.argv[2]))
layer.step(layer.init(), *(np.zeros(n, np.float32) for n in layer.recurrence.input_widths))
print(time.perf_counter() - began)
"""


def checked_steps(graph: Graph, tokens: list) -> dict:
    wanted, steps = rows_of(PEERS["ort"](graph), tokens), {}
    for engine, make in {**PEERS, "recir": on_recir}.items():
        try:
            step = make(graph)
            error = error_of(rows_of(step, tokens), wanted)
        except Exception as fault:  # each engine has errors of its own
            cause = f"{type(fault).__name__}: {fault}".splitlines()[0][:160]
            print(f"{graph.model.name}: {engine} is skipped: {cause}")
            continue
        if error <= TOLERANCE:
            steps[engine] = step
        else:
            print(f"{graph.model.name}: {engine} is off by {error:.1e}, and is not timed")
    return steps


def step_times(model: Model) -> dict[str, float]:
    """In microseconds."""
    graph = Graph(model)
    tokens = graph.tokens(TOKENS)
    steps, row = checked_steps(graph, tokens), {}
    for _ in range(ROUNDS):
        for engine, step in steps.items():
            began = time.perf_counter()
            for inputs in tokens:
                step(*inputs)
            spent = (time.perf_counter() - began) / TOKENS * 1e6
            row[engine] = min(spent, row.get(engine, spent))
    if "recir" in row:
        row["speed-up"] = min(row[peer] for peer in PEERS if peer in row) / row["recir"]
    return row


def load_times(model: Model) -> dict[str, float]:
    command = [sys.executable, "-c", _LOAD, model.path, json.dumps(model.options)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"RECIR_CACHE_DIR": cache}
        return {
            key: float(subprocess.check_output(command, env=environment)) for key in COLUMNS[-2:]
        }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--models", type=Path, default=LIST, help="a list like models.json")
    parser.add_argument("--no-load", action="store_true", help="do not time loading")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    models, rows = listed(args.folder, args.models), {}
    if unknown := set(args.names) - set(models):
        parser.error(f"{min(unknown)} is none of {', '.join(models)}")
    pin()
    for model in (models[name] for name in args.names or models):
        if not model.is_present:
            print(f"{model.name} is skipped: it needs {model.path} and {model.peer_path.name}")
            continue
        rows[model.name] = row = step_times(model)
        if "recir" in row and not args.no_load:
            row |= load_times(model)
    print(f"{'us/step':16}", *(f"{column:>9}" for column in COLUMNS))
    for name, row in rows.items():
        print(f"{name:16}", *(f"{row[c]:9.2f}" if c in row else f"{'-':>9}" for c in COLUMNS))
    return summarise(rows, args.json)


if __name__ == "__main__":
    sys.exit(main())
