"""PyTorch's offline models stream with PyTorch's results; `tests/onnx_torch.py` tries more."""

import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("torch")

import onnx
from onnx_graphs import check_steps
from onnx_torch import MODELS, check

import recir.onnx
from benchmarks.rates import models
from benchmarks.streaming import families


@pytest.mark.parametrize("length", [None, 9], ids=["open", "fixed"])
@pytest.mark.parametrize("name", MODELS)
def test_the_torchscript_exporter(name, length, tmp_path):
    compiled = name in ("wavenet", "spectral") and length is None
    check(name, tmp_path, False, length, "numba" if compiled else "reference")


@pytest.mark.parametrize("name", ["lstm", "gru", "wavenet", "conv_then_rnn"])
def test_the_dynamo_exporter(name, tmp_path):
    pytest.importorskip("onnxscript")
    check(name, tmp_path, True)


@pytest.mark.parametrize("name", ["small_grus", "waveform_unet", "keyword_spotter"])
def test_the_benchmarks_step_graphs(name, tmp_path):
    entry = families.written(name, tmp_path)
    check_steps(onnx.load(tmp_path / entry["file"]), entry["state"], tokens=3)


@pytest.mark.parametrize(
    ("name", "token", "latency", "dynamo"),
    [
        ("codec", 64, 0, False),
        ("deep_filter", 32, 2, False),
        ("demucs", 32, 3, False),
        ("tasnet", 8, 31, False),
        ("causal_tasnet", 8, 1, False),
        ("wave_unet", 8, 6, False),
        ("wave_unet", 8, 6, True),
    ],
)
def test_models_with_strides_and_look_ahead(name, token, latency, dynamo, tmp_path):
    if dynamo:
        pytest.importorskip("onnxscript")
    model = models.made(name)
    path = models.export(model, tmp_path / "model.onnx", dynamo, is_open=not dynamo)
    layer = recir.onnx.load(path, time={"x": 2}, latency=latency, backend="reference")
    assert layer.recurrence.input_widths == (token,)
    assert models.error_of(layer, model, 8) < 1e-5
