"""Small offline PyTorch models from `[1, channels, time]` to the same, with random weights."""

import contextlib
import io
import itertools
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class AlongTime(nn.Module):
    """A recurrent module, or a norm over the channels, for `[batch, channels, time]`."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x.permute(2, 0, 1))
        return (y[0] if isinstance(y, tuple) else y).permute(1, 2, 0)


class Cropped(nn.ConvTranspose1d):
    """It gives `stride` positions for each one, and so is causal."""

    def forward(self, x):
        return super().forward(x)[..., : self.stride[0] - self.kernel_size[0]]


def causal(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    padding = nn.ConstantPad1d((kernel - stride, 0), 0.0)
    return nn.Sequential(padding, nn.Conv1d(inputs, outputs, kernel, stride))


class Codec(nn.Sequential):
    """In the style of SEANet: causal strides down to an LSTM, and up again."""

    channels = 1

    def __init__(self, width: int = 8, strides: tuple[int, ...] = (2, 4, 8)) -> None:
        def unit(n: int) -> nn.Module:
            return Skip(nn.ELU(), causal(n, n // 2, 3), nn.ELU(), nn.Conv1d(n // 2, n, 1))

        down, up = [causal(1, width, 7)], [nn.ELU(), causal(width, 1, 7)]
        for stride in strides:
            down += [unit(width), nn.ELU(), causal(width, 2 * width, 2 * stride, stride)]
            up = [nn.ELU(), Cropped(2 * width, width, 2 * stride, stride), unit(width), *up]
            width *= 2
        super().__init__(*down, Skip(AlongTime(nn.LSTM(width, width))), *up)


class DeepFilter(nn.Module):
    """In the style of DeepFilterNet: a GRU that sees two frames ahead predicts a centred filter."""

    channels, taps = 32, 5

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.predict = nn.Sequential(
            nn.ConstantPad1d((0, 2), 0.0),
            nn.Conv1d(self.channels, width, 3),
            nn.ReLU(),
            AlongTime(nn.GRU(width, width)),
            nn.Conv1d(width, self.taps * self.channels, 1),
            nn.Tanh(),
        )

    def forward(self, x):
        gains, padded = self.predict(x).split(self.channels, 1), F.pad(x, (2, 2))
        return sum(g * padded[..., k : k + 1 - self.taps or None] for k, g in enumerate(gains))


class Demucs(nn.Module):
    """A U-Net without padding round an LSTM, at twice the rate if the sinc has `zeros`."""

    channels = 1

    def __init__(self, width: int = 8, depth: int = 3, zeros: int = 8) -> None:
        super().__init__()
        self.down, self.up, self.zeros, inputs = nn.ModuleList(), nn.ModuleList(), zeros, 1
        for level in range(depth):
            down = nn.Conv1d(inputs, width, 8, 4), nn.ReLU(), nn.Conv1d(width, 2 * width, 1)
            self.down.append(nn.Sequential(*down, nn.GLU(1)))
            up = nn.Conv1d(width, 2 * width, 1), nn.GLU(1), nn.ConvTranspose1d(width, inputs, 8, 4)
            self.up.insert(0, nn.Sequential(*up, *[nn.ReLU()] * bool(level)))
            inputs, width = width, 2 * width
        self.memory = AlongTime(nn.LSTM(inputs, inputs, 2))
        between = torch.arange(2 * zeros) - zeros + 0.5
        window = torch.hann_window(4 * zeros + 1, periodic=False)[1::2]
        self.register_buffer("sinc", (torch.sinc(between) * window)[None, None])

    def forward(self, x):
        length, skips = x.shape[-1], []
        x = F.pad(x, (0, 128))
        if self.zeros:
            halfway = F.conv1d(x, self.sinc, padding=self.zeros)[..., 1:]
            x = torch.stack([x, halfway], -1).view(1, 1, -1)
        for down in self.down:
            skips.append(x := down(x))
        x = self.memory(x)
        for up in self.up:
            x = up(x + skips.pop()[..., : x.shape[-1]])
        if self.zeros:
            odd = F.conv1d(x[..., 1::2], self.sinc, padding=self.zeros)[..., :-1]
            x = (x[..., ::2] + odd) / 2
        return x[..., :length]


class CumulativeNorm(nn.Module):
    """By the mean and the variance of all channels so far."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width, 1) + 0.5)

    def forward(self, x):
        count = x.shape[1] * torch.arange(1, x.shape[2] + 1, dtype=x.dtype)
        mean, power = (y.sum(1, keepdim=True).cumsum(2) / count for y in (x, x * x))
        return (x - mean) / torch.sqrt(power - mean * mean + 1e-5) * self.gain


class TasNet(nn.Module):
    """In the style of Conv-TasNet: dilated depthwise blocks mask a learned transform."""

    channels = 1

    def __init__(self, is_causal: bool = False, basis: int = 64, width: int = 32) -> None:
        super().__init__()

        def norm(n: int) -> nn.Module:
            return CumulativeNorm(n) if is_causal else AlongTime(nn.LayerNorm(n))

        def block(dilation: int, n: int = 2 * width) -> nn.Module:
            pads = (2 * dilation, 0) if is_causal else (dilation, dilation)
            depthwise = nn.ConstantPad1d(pads, 0.0), nn.Conv1d(n, n, 3, 1, 0, dilation, n)
            first, last = nn.Conv1d(width, n, 1), nn.Conv1d(n, width, 1)
            return Skip(first, nn.PReLU(), norm(n), *depthwise, nn.PReLU(), norm(n), last)

        self.encode = nn.Conv1d(1, basis, 16, 8, bias=False)
        self.decode = nn.ConvTranspose1d(basis, 1, 16, 8, bias=False)
        blocks = [block(2**level) for _ in range(2) for level in range(4)]
        last = nn.PReLU(), nn.Conv1d(width, basis, 1), nn.Sigmoid()
        self.mask = nn.Sequential(norm(basis), nn.Conv1d(basis, width, 1), *blocks, *last)

    def forward(self, x):
        encoded = torch.relu(self.encode(x))
        return self.decode(encoded * self.mask(encoded))


class WaveUNet(nn.Module):
    """Centred convolutions, with every other position dropped and linearly interpolated again."""

    channels = 1

    def __init__(self, widths: tuple[int, ...] = (1, 12, 24, 36)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(nn.Conv1d(a, b, 9, padding=4) for a, b in pairs)
        self.up = nn.ModuleList(nn.Conv1d(2 * b, a, 5, padding=2) for a, b in reversed(pairs))

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(F.leaky_relu(down(x)))
            x = skips[-1][..., ::2]
        for up in self.up:
            doubled = F.interpolate(x, scale_factor=2, mode="linear")
            x = torch.tanh(up(torch.cat([doubled, skips.pop()], 1)))
        return x


class Vocoder(nn.Sequential):
    """In the style of HiFi-GAN: from frames to samples, by centred and dilated convolutions."""

    channels = 20

    def __init__(self, width: int = 64, strides: tuple[int, ...] = (8, 4, 2)) -> None:
        parts: list[nn.Module] = [nn.Conv1d(self.channels, width, 7, padding=3)]
        for stride in strides:
            up = nn.ConvTranspose1d(width, width := width // 2, 2 * stride, stride, stride // 2)
            dilated = (nn.Conv1d(width, width, 3, 1, d, d) for d in (1, 3, 9))
            parts += [nn.LeakyReLU(0.1), up, *(Skip(nn.LeakyReLU(0.1), conv) for conv in dilated)]
        super().__init__(*parts, nn.Conv1d(width, 1, 7, padding=3), nn.Tanh())


MODELS = {
    "codec": Codec,
    "wide_codec": lambda: Codec(16, (2, 4, 5, 8)),
    "deep_filter": DeepFilter,
    "demucs": Demucs,
    "tasnet": TasNet,
    "causal_tasnet": lambda: TasNet(is_causal=True),
    "wave_unet": WaveUNet,
    "vocoder": Vocoder,
    "plain_demucs": lambda: Demucs(zeros=0),
}


def made(name: str) -> nn.Module:
    torch.manual_seed(0)
    return MODELS[name]().eval()


def export(model: nn.Module, path: Path, dynamo: bool = False, is_open: bool = True) -> Path:
    """`is_open` leaves the length open, as far as the exporter can."""
    options: dict = {"input_names": ["x"], "dynamo": dynamo}
    if is_open and dynamo:
        options["dynamic_shapes"] = ({2: torch.export.Dim.AUTO},)
    elif is_open:
        options["dynamic_axes"] = {"x": {2: "time"}}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, (torch.randn(1, model.channels, 384),), path, **options)
    return path


def by_token(signal: np.ndarray, width: int) -> np.ndarray:
    """`[1, channels, time]` as the whole time-major rows of that width."""
    flat = signal[0].T.ravel()
    return flat[: len(flat) // width * width].reshape(-1, width)


def error_of(layer, model: nn.Module, tokens: int = 40) -> float:
    """The largest difference between the rows and the offline model's, from the first on."""
    (width,), latency = layer.recurrence.input_widths, layer.latency
    x = torch.randn(1, model.channels, (tokens + latency) * width // model.channels)
    with torch.no_grad():
        offline = by_token(model(x).numpy(), layer.recurrence.out_width)[:tokens]
    rows = layer.run(layer.init(), by_token(x.numpy(), width))
    return float(np.abs(rows - np.pad(offline, [(latency, 0), (0, 0)])).max())
