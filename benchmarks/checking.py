"""What the verifiers and the kernel check add to a cold load, in new processes with empty caches.

    python -m benchmarks.checking lstm mamba2 models/gtcrn.onnx mamba.gguf

A name is a bundled cell, a GGUF file, or an ONNX file that `streaming/models.json` lists.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3


class Stopwatch:
    """Adds up the processor's time in some functions, less that in others that they call."""

    def __init__(self):
        self.total, self._depth = 0.0, 0

    def watch(self, owner, name, counts=True):
        real = getattr(owner, name)

        def timed(*args, **keywords):
            sign, start = 1 if counts else -self._depth, time.process_time()
            self._depth += counts
            found = real(*args, **keywords)
            self._depth -= counts
            self.total += sign * (time.process_time() - start)
            return found

        setattr(owner, name, timed)


def stages(name):
    """Yields after the first step, and again after the first run."""
    import numpy as np

    import recir
    from benchmarks.streaming.models import listed

    if name.endswith(".gguf"):
        model = recir.load_model(name)
        yield model.step(state := model.init(), 1)
        yield model.prefill(state, [1] * 20)
        return
    if name.endswith(".onnx"):
        import recir.onnx

        layer = recir.onnx.load(name, **listed(Path(name).parent)[Path(name).stem].options)
    else:
        layer = recir.compile(recir.cells.get(name)).bind(recir.cells.example_data(name)[0])
    rows = [np.zeros((9, x.numel), np.float32) for x in layer.recurrence.inputs]
    yield layer.step(state := layer.init(), *(x[0] for x in rows))
    yield layer.run(state, *rows)


def load_here(name):
    from recir.compiler import planner
    from recir.compiler.kernel.lowering import kernel
    from recir.runtime import jit
    from recir.runtime.check import Checker

    checks = Stopwatch()
    checks.watch(Checker, "_try")
    checks.watch(planner, "verify")
    checks.watch(kernel, "check_kernel")
    checks.watch(jit, "address_of", counts=False)  # the launcher, which any first call compiles
    print(json.dumps([(time.process_time(), checks.total) for _ in stages(name)]))


def load_cold(name):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", f"import {__spec__.name} as m; m.load_here({name!r})"]
        environment = os.environ | {"RECIR_CACHE_DIR": cache}
        return json.loads(subprocess.check_output(command, env=environment))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        marks = min(load_cold(name) for _ in range(ROUNDS))
        shares = (f"{total:.2f} s, +{spent / (total - spent):.0%}" for total, spent in marks)
        print(Path(name).name, "to the first step: {}; and a run: {}".format(*shares), flush=True)
