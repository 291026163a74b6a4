"""Sums of products of bytes, against NumPy's integers."""

import export_sweep
import numpy as np
import pytest
from exported import TOOLCHAINS, needed

import recir
from recir.api.internal import bound_of
from recir.codegen.numba.target import host

INPUTS, OUTPUTS = 303, 41
NODE = {
    "dialect": "recir-2",
    "in": ["x"],
    "index": {"i": INPUTS, "o": OUTPUTS},
    "inputs": ["x[i]"],
    "weights": {"W[o,i]": "W"},
    "integers": ["total"],
    "let": [
        "total[o] = sum(i, int(max(min(x[i], 32767), -32768)) * int(max(min(W[o,i], 127), -128)))"
    ],
    "readout": ["y[o] = float(total[o])", "low[o] = float(mod(total[o], 4096))"],
}


@pytest.fixture(scope="module")
def product():
    rng = np.random.default_rng(0)
    x, w = rng.integers(-(2**15), 2**15, (9, INPUTS)), rng.integers(-128, 128, (OUTPUTS, INPUTS))
    x[0], x[1], w[0], w[1] = -(2**15), 2**15 - 1, -128, 127
    return recir.compile(NODE).bind({"W": w.astype(np.int8)}), np.float32(x), x @ w.T


def test_it_is_exact_and_reads_a_byte_of_each_weight(product):
    layer, x, sums = product
    wanted = np.float32(np.hstack([sums, sums % 4096]))
    np.testing.assert_array_equal(layer.run(layer.init(), x), wanted)
    np.testing.assert_array_equal(layer.step(layer.init(), x[0]), wanted[0])
    held = sum(layout.size for _, layout in bound_of(layer).kernels.step.interface.weights)
    assert 4 * held < 1.25 * INPUTS * OUTPUTS


@pytest.mark.parametrize("toolchain", ["clang", "tcc"])
def test_its_c_has_the_same_bits(product, toolchain):
    layer, x, _ = product
    export_sweep.check(layer, [x], {toolchain: needed(TOOLCHAINS[toolchain])}, "external")


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes_serve_as_floats_and_signed_ones_stay_bytes(dtype, tmp_path):
    outputs = host().caches[0] // (4 * INPUTS) + 14  # a matrix that fits this cache is widened
    node = {key: NODE[key] for key in ("in", "inputs", "weights")}
    node["index"] = {"i": INPUTS, "o": outputs}
    node |= {"dialect": "recir-1", "readout": "y[o] = sum(i, x[i] * W[o,i])"}
    rng = np.random.default_rng(0)
    w, x = rng.integers(0, 256, (outputs, INPUTS)).astype(dtype), rng.integers(9, size=(20, INPUTS))
    recir.compile(node).bind({"W": w}).save(path := tmp_path / "layer.safetensors")
    assert dtype is np.uint8 or path.stat().st_size < 1.25 * w.size
    layer, _ = recir.load_checkpoint(path)
    np.testing.assert_array_equal(layer.run(layer.init(), x), x @ w.T)
    export_sweep.check(layer, [np.float32(x)], {"tcc": needed(TOOLCHAINS["tcc"])}, "external")
