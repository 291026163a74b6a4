"""PyTorch's offline models stream with PyTorch's results; `tests/onnx_torch.py` tries more."""

import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("torch")

import onnx
from onnx_graphs import check_steps
from onnx_torch import MODELS, check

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
