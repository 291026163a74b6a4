"""What the tests of the command line share."""

import contextlib
import io
import json
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recir.cli import main

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ("--backend", "reference")

# Its rows are w times the running sum of x.
SUMS = {
    "op": "recurrence",
    "in": ["xs"],
    "state": "mem",
    "out": "ys",
    "index": {"i": 3},
    "inputs": ["x[i]"],
    "weights": {"w[i]": "blk.{i}.w"},
    "let": ["p[i] = w[i] * x[i]"],
    "update": ["s[i] = s[i] + p[i]"],
    "readout": "y[i] = s[i]",
}
X = np.arange(12, dtype=np.float32).reshape(4, 3)
W = np.float32([1, 2, -3])
ROWS = np.cumsum(W * X, axis=0)
SLOT = {
    "name": "mem",
    "kind": "recurrent",
    "op": "recurrence",
    "dtype": "f32",
    "tensors": [{"name": "s", "shape": [3], "init": 0}],
}


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(argument) for argument in arguments])
    return Result(code, out.getvalue(), err.getvalue())


def process(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "recir", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, **(pipes | options))


def saved(path, content):
    Path(path).write_text(json.dumps(content))
    return path


def document(*nodes, **block):
    slots = [SLOT | {"name": node["state"]} for node in nodes]
    return {"ir_version": 1, "block": {"repeat": 2, "nodes": list(nodes), "state": slots, **block}}


def tensor(values):
    flat = np.ravel(values).tolist()
    return {"shape": list(np.shape(values)), "f32": struct.pack(f">{len(flat)}f", *flat).hex()}


def request(**more):
    """The data of a case, or the params of an adapter request."""
    return {"node": SUMS, "inputs": {"xs": tensor(X)}, "weights": {"blk.0.w": tensor(W)}, **more}
