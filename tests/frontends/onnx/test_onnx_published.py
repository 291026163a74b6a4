"""Published models. Silero VAD comes with its package; the others are looked for in the folder that
STREAMING_MODELS names, as for `python -m benchmarks.streaming`."""

import os
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from exported import TOOLCHAINS, needed, run_layer

import recir.onnx
from benchmarks.streaming import engines
from benchmarks.streaming.models import listed

MODELS = listed(Path(os.environ.get("STREAMING_MODELS", "absent")))


def graph_of(name):
    if not MODELS[name].is_present:
        pytest.skip(f"needs {MODELS[name].path.name}")
    return engines.Graph(MODELS[name])


@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_with_onnx_runtime(name):
    graph = graph_of(name)
    makers, tokens = (engines.on_recir, engines.on_ort), graph.tokens(40)
    assert engines.error_of(*(engines.rows_of(make(graph), tokens) for make in makers)) < 1e-4


@pytest.mark.skipif("STREAMING_MODELS" not in os.environ, reason="takes minutes")
@pytest.mark.parametrize("toolchain", ["clang", "aarch64-gcc"])
@pytest.mark.parametrize("name", ["silero", "gtcrn"])
def test_its_c_gives_the_bits_of_the_jit(name, toolchain):
    graph, toolchain = graph_of(name), needed(TOOLCHAINS[toolchain])
    layer = recir.onnx.load(graph.model.path, **graph.model.options)
    x = np.array(graph.tokens(20)).reshape(20, -1)
    wanted, result = layer.run(layer.init(), x), run_layer(layer, [x], toolchain)
    assert result.selftest == 0
    assert [rows.tobytes() for rows, _ in result.passes] == [wanted.tobytes()] * 2
