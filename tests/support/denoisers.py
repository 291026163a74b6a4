"""Small graphs with the inputs and outputs of GTCRN and DTLN, for the page on audio."""

import numpy as np
import onnx
import soundfile
from onnx_graphs import graph


def write_stand_ins():
    for name, shape in ("gtcrn", [1, 257, 1, 2]), ("dtln_1", [1, 1, 257]), ("dtln_2", [1, 1, 512]):
        text = f"""(float{shape} x, float{shape} cache) => (float{shape} y, float{shape} cache_out)
            {{ cache_out = Max(x, cache)  gain = Sigmoid(cache_out)  y = Mul(x, gain) }}"""
        onnx.save(graph(text), f"{name}.onnx")
    soundfile.write("noisy.wav", np.sin(np.arange(2000) / 9) / 4, 16000)
