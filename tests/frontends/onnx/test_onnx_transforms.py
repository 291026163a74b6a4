"""DFT and STFT against NumPy and ONNX Runtime."""

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from numpy.testing import assert_allclose
from onnx_graphs import check_steps, graph, noise

import recir.onnx


def transformed(body, x, backend="reference", **stored):
    model = graph(f"(float{list(x.shape)} x) => (y) {{ {body} }}", **stored)
    layer = recir.onnx.load(model, state={}, backend=backend, cache=False)
    assert set(layer.weights) <= set(stored)  # there is no matrix
    return layer.step(layer.init(), x.ravel())


def assert_parts(row, wanted):
    parts = np.stack([wanted.real, wanted.imag], -1) if np.iscomplexobj(wanted) else wanted
    assert_allclose(row, parts.ravel(), atol=2e-6 * np.abs(wanted).max())


@pytest.mark.parametrize("length", [1, 5, 12, 14, 131])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"),
    [(1, 0, 0), (2, 0, 0), (1, 1, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)],
)
def test_dft_cuts_or_pads_to_its_length(length, parts, inverse, onesided):
    x = noise(np.random.default_rng(0), (2, 12, 3, parts))
    z = x[..., 0].astype(complex) + (1j * x[..., 1] if parts == 2 else 0)
    function = np.fft.fft if not inverse else np.fft.irfft if onesided else np.fft.ifft
    wanted = function(z, length, 1)
    wanted = wanted[:, : length // 2 + 1] if onesided and not inverse else wanted
    body = f"y = DFT<axis = 1, inverse = {inverse}, onesided = {onesided}>(x, n)"
    assert_parts(transformed(body, x, n=length), wanted)


@pytest.mark.parametrize(("parts", "backend"), [(1, "numba"), (2, "reference")])
def test_stft_takes_windowed_frames(parts, backend):
    x, window = noise(np.random.default_rng(0), (2, 100, parts)), np.hanning(40).astype(np.float32)
    z = x[..., 0] + (1j * x[..., 1] if parts == 2 else 0)
    frames = np.lib.stride_tricks.sliding_window_view(z, 40, 1)[:, ::15] * window
    wanted = np.fft.rfft(frames) if parts == 1 else np.fft.fft(frames)
    body = f"y = STFT<onesided = {2 - parts}>(x, hop, w)"
    assert_parts(transformed(body, x, backend, hop=15, w=window), wanted)


def test_a_transform_inside_a_scan():
    model = graph("""(float[3, 1, 6, 2] x, float[1, 6, 2] s) => (y, t) {
        t, y = Scan<num_scan_inputs = 1, body = step (a, b) => (c, d) {
            e = Add(a, b)  d = DFT(e)  c = Tanh(d) }>(s, x) }""")
    check_steps(model, {"s": "t"})
