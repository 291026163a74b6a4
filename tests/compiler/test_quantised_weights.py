"""Kernels on quantised weights give the bits of the values that the gguf package reads."""

import exported
import gguf
import numpy as np
import pytest
from fuzz.data import draw, same_bits
from gguf_files import QUANTS, random_blocks, write_gguf
from safetensors import safe_open

import recir
from recir.api.internal import bound_of, stored_weights
from recir.compiler.buffers import StoredType

ROWS, COLUMNS = 70, 512
NODE = {
    "dialect": "recir-1",
    "in": ["x", "id"],
    "index": {"o": ROWS, "i": COLUMNS, "j": 9},
    "inputs": ["x[i]", "id[]"],
    "weights": {"W[o,i]": "W"},
    "readout": ["y[o] = sum(i, W[o,i] * x[i])", "edge[j] = W[at(id[]), j + 507]"],
}


def quantised(folder, name):
    """A layer, its inputs, and the rows of the reference backend on float32 weights."""
    rng = np.random.default_rng(0)
    blocks = random_blocks(rng, name, (ROWS, COLUMNS))
    layer = recir.compile(NODE).bind(write_gguf(folder / "w.gguf", {"W": blocks}))
    inputs = draw(rng, (20, COLUMNS)), rng.integers(-2, ROWS + 2, (20, 1))
    reference = recir.compile(NODE, "reference").bind({"W": gguf.dequantize(*blocks)})
    return layer, inputs, reference.run(reference.init(), *inputs)


@pytest.mark.parametrize("name", QUANTS)
def test_a_step_widens_each_type_exactly(tmp_path, name):
    layer, inputs, rows = quantised(tmp_path, name)
    same_bits([layer.step(layer.init(), *token) for token in zip(*inputs, strict=True)], rows)
    assert stored_weights(layer)["W"].type == name
    held = bound_of(layer).kernels.step.interface.weights
    assert held and all(buffer.element is not StoredType.F32 for buffer, _ in held)


@pytest.mark.parametrize("name", ["Q5_0", "Q4_K"])
def test_runs_and_exports_do_too(tmp_path, name):
    layer, inputs, rows = quantised(tmp_path, name)
    same_bits(layer.run(layer.init(), *inputs), rows)
    if exported.TOOLCHAINS["gcc"].lacks:
        pytest.skip("needs a C compiler")
    found = exported.run_layer(layer, [x.astype("f4") for x in inputs], exported.TOOLCHAINS["gcc"])
    for each, _ in found.passes:
        same_bits(each, rows)


@pytest.mark.parametrize("name", ["Q4_0", "Q6_K"])
def test_a_checkpoint_keeps_them_narrow(tmp_path, name):
    layer, inputs, rows = quantised(tmp_path, name)
    layer.save(path := tmp_path / "layer.safetensors")
    assert path.stat().st_size < 1.1 * (tmp_path / "w.gguf").stat().st_size + 3000
    with safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "2"
    layer.init().save(path)
    again, _ = recir.load_checkpoint(path)
    assert stored_weights(again)["W"].type == name
    same_bits(again.weights["W"], layer.weights["W"])
    same_bits(again.step(again.init(), inputs[0][0], inputs[1][0]), rows[0])
