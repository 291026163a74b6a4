"""PyTorch's offline models stream with PyTorch's results; `tests/onnx_torch.py` tries more."""

import pytest

pytest.importorskip("onnx")
pytest.importorskip("torch")

from onnx_torch import MODELS, check


@pytest.mark.parametrize("length", [None, 9], ids=["open", "fixed"])
@pytest.mark.parametrize("name", MODELS)
def test_the_torchscript_exporter(name, length, tmp_path):
    compiled = name in ("wavenet", "spectral") and length is None
    check(name, tmp_path, False, length, "numba" if compiled else "reference")


@pytest.mark.parametrize("name", ["lstm", "wavenet", "conv_then_rnn", "learned_start"])
def test_the_dynamo_exporter(name, tmp_path):
    pytest.importorskip("onnxscript")
    check(name, tmp_path, True)
