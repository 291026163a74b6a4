"""Writes four models with random weights, in each form that ONNX Runtime's quantisers have.

    python -m benchmarks.published.quantised DIR
    python -m benchmarks.published DIR --models DIR/models.json

Signed weights have seven bits, so that ONNX Runtime takes its quickest sums and none saturates.
"""

import json
import logging
import os
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

TOKENS = 200


class Dense(nn.Sequential):
    def __init__(self) -> None:
        sizes = zip((120, 512, 512), (512, 512, 32), strict=True)
        super().__init__(*(layer for pair in sizes for layer in (nn.Linear(*pair), nn.ReLU())))


class Spectrogram(nn.Sequential):
    """Convolutions over a window of 24 frames, as a keyword spotter has."""

    def __init__(self) -> None:
        layers = [nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, 2, 1)]
        layers += nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 64, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12)
        super().__init__(*(each for layer in layers for each in (layer, nn.ReLU())), *head)


class Causal(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(128, 128, 3, dilation=2**k) for k in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(nn.functional.pad(x, (2 * layer.dilation[0], 0))).relu()
        return x


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(80, 256, 2), nn.Linear(256, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0])


# Each with the shape of its input, and its time axis.
MODELS = {
    "dense": (Dense, (1, 120), None),
    "spectrogram": (Spectrogram, (1, 1, 24, 20), None),
    "causal": (Causal, (1, 128, TOKENS), 2),
    "recurrent": (Recurrent, (TOKENS, 1, 80), 0),
}


def write(folder: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self, shape: tuple[int, ...]) -> None:
            self.samples = iter([{"x": 0.5 * torch.randn(shape).numpy()} for _ in range(8)])

        def get_next(self) -> dict | None:
            return next(self.samples, None)

    torch.manual_seed(0)
    entries, types = {}, quantization.QuantType
    signed = {"weight_type": types.QInt8, "reduce_range": True}
    for name, (kind, shape, axis) in MODELS.items():
        plain = folder / f"{name}.onnx"
        names = {"input_names": ["x"], "dynamic_axes": {} if axis is None else {"x": {axis: "T"}}}
        torch.onnx.export(kind().eval(), torch.zeros(shape), plain, dynamo=False, **names)
        along = {} if axis is None else {"time": {"x": axis}, "steps": TOKENS}
        for form in "dynamic", "QDQ", "QOperator":
            path = folder / f"{name}_{form}.onnx"
            if form == "dynamic":
                quantization.quantize_dynamic(plain, path, **signed)
            else:
                static = quantization.QuantFormat[form], None, True  # with a scale for each channel
                given = Samples(shape), *static
                quantization.quantize_static(
                    plain, path, *given, activation_type=types.QUInt8, **signed
                )
            entries[path.stem] = {"file": path.name, "state": {}, "tolerance": 0.03, **along}
    (folder / "models.json").write_text(json.dumps(entries, indent=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    (target := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    write(target)
