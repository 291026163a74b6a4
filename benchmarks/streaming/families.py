"""Writes step graphs of other families of streaming models, with random weights.

    python -m benchmarks.streaming.families FOLDER [NAME ...] [--dynamo]
    python -m benchmarks.streaming FOLDER --models FOLDER/models.json

Each has the kinds of layer, and about the sizes, of its family. None is a published model.
"""

import argparse
import json
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F


class Step(nn.Module):
    """Runs `body(self, *inputs)`. The first call makes the layers and caches that it asks for."""

    def __init__(self, body):
        super().__init__()
        self.body, self.parts, self.shapes = body, nn.ModuleList(), []
        self.inputs = [torch.randn(shape) for shape in body.shapes]
        self.given = None
        self(*self.inputs)
        self.eval()

    def forward(self, *tensors):
        inputs, self.given = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        self.used, self.updates = 0, []
        return self.body(self, *inputs), *self.updates

    def layer(self, kind, *args, **options):
        if self.used == len(self.parts):
            self.parts.append(part := kind(*args, **options).eval())
            if hasattr(part, "running_var"):
                part.running_mean.normal_(0, 0.1)
                part.running_var.uniform_(0.5, 2)
        self.used += 1
        return self.parts[self.used - 1]

    def cache(self, *shape):
        """The next state. The caller appends its new value to `updates` before asking again."""
        if self.given:
            return self.given[len(self.updates)]
        self.shapes.append(shape)
        return torch.zeros(shape)

    def past(self, x, count, axis=2):
        """`x` after the `count` positions that came before it."""
        cache = self.cache(*x.shape[:axis], count, *x.shape[axis + 1 :])
        joined = torch.cat([cache, x], axis)
        self.updates.append(joined[(slice(None),) * axis + (slice(-count, None),)])
        return joined

    def dense(self, x, width):
        return self.layer(nn.Linear, x.shape[-1], width)(x)

    def norm(self, x, axes=1):
        return self.layer(nn.LayerNorm, x.shape[-axes:])(x)

    def conv(self, x, channels, *args, transposed=False, **options):
        kinds = (nn.ConvTranspose1d, nn.ConvTranspose2d) if transposed else (nn.Conv1d, nn.Conv2d)
        return self.layer(kinds[x.ndim - 3], x.shape[1], channels, *args, **options)(x)

    def activated(self, x):
        x = self.layer((nn.BatchNorm1d, nn.BatchNorm2d)[x.ndim - 3], x.shape[1])(x)
        return self.layer(nn.PReLU, x.shape[1])(x)

    def gru(self, x, width):
        rnn = self.layer(nn.GRU, x.shape[-1], width, batch_first=True)
        y, h = rnn(x, self.cache(1, len(x), width))
        self.updates.append(h)
        return y

    def lstm(self, x, width):
        rnn = self.layer(nn.LSTM, x.shape[-1], width, batch_first=True)
        y, both = rnn(x, tuple(self.cache(2, 1, len(x), width)))
        self.updates.append(torch.stack(both))
        return y

    def across(self, kind, x, width):
        return self.layer(kind, x.shape[-1], width, batch_first=True, bidirectional=True)(x)[0]

    def attention(self, x, heads, past=0):
        q, k, v = (
            self.dense(x, 3 * x.shape[-1]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        )
        k, v = (self.past(k, past), self.past(v, past)) if past else (k, v)
        scores = torch.softmax(q @ k.transpose(2, 3) * q.shape[-1] ** -0.5, -1)
        return self.dense((scores @ v).transpose(1, 2).flatten(2), x.shape[-1])


FAMILIES = {}


def family(*shapes):
    def register(body):
        body.shapes, FAMILIES[body.__name__] = shapes, body
        return body

    return register


@family((1, 1, 42))
def small_grus(m, x):
    first = torch.tanh(m.dense(x, 24))
    voice = m.gru(first, 24)
    noise = m.gru(torch.cat([first, voice, x], -1), 48)
    gains = m.gru(torch.cat([voice, noise, x], -1), 96)
    return torch.sigmoid(torch.cat([m.dense(gains, 22), m.dense(voice, 1)], -1))


@family((1, 1, 161))
def large_grus(m, x):
    x = m.gru(m.gru(m.dense(x, 400), 400), 400)
    return torch.sigmoid(m.dense(m.dense(m.dense(x, 600).relu(), 600).relu(), 161))


@family((1, 1, 257), (1, 1, 257))
def echo_canceller(m, near, far):
    x = torch.cat([m.norm(torch.log(each * each + 1e-2)) for each in (near, far)], -1)
    return torch.sigmoid(m.dense(m.lstm(m.lstm(x, 256), 256), 257))


@family((1, 64, 1))
def amp_lstm(m, x):
    return x + m.dense(m.lstm(x, 40), 1)


def _wavenet(m, audio):
    x, skips = audio, 0
    for channels, head in (16, 8), (8, 1):
        x = m.conv(x, channels, 1, bias=False)
        for dilation in (2**k for k in range(10)):
            z = m.conv(m.past(x, 2 * dilation), channels, 3, dilation=dilation)
            z = torch.tanh(z + m.conv(audio, channels, 1, bias=False))
            x, skips = x + m.conv(z, channels, 1), skips + z
        skips = m.conv(skips, head, 1)
    return skips


@family((1, 1, 1))
def wavenet_sample(m, x):
    return _wavenet(m, x)


@family((1, 1, 64))
def wavenet_block(m, x):
    return _wavenet(m, x)


@family((1, 1, 64))
def separator(m, audio):
    encoded = m.conv(m.past(audio, 16), 128, 32, 16).relu()
    x = m.conv(encoded, 64, 1)
    for dilation in (1, 2, 4, 8, 16, 32) * 2:
        z = m.layer(nn.PReLU)(m.conv(x, 128, 1))
        z = m.norm(z.transpose(1, 2)).transpose(1, 2)
        z = m.conv(m.past(z, 2 * dilation), 128, 3, dilation=dilation, groups=128)
        x = x + m.conv(m.activated(z), 64, 1)
    masked = encoded * torch.sigmoid(m.conv(x, 128, 1))
    return m.conv(m.past(masked, 1), 1, 32, 16, transposed=True)[..., 16:-16]


@family((1, 1, 64))
def waveform_unet(m, x):
    skips = []
    for channels in 16, 32, 64:
        x = F.glu(m.conv(m.conv(m.past(x, 4), channels, 8, 4).relu(), 2 * channels, 1), 1)
        skips.append(x)
    x = m.lstm(x.transpose(1, 2), 64).transpose(1, 2)
    for channels in 32, 16, 1:
        x = F.glu(m.conv(x + skips.pop(), 2 * x.shape[1], 1), 1)
        x = m.conv(m.past(x, 1), channels, 8, 4, transposed=True)[..., 4:-4]
    return x


@family((1, 1, 1, 161))
def conv_recurrent(m, x):
    skips = []
    for channels in 16, 32, 32, 64:
        skips.append(x := F.leaky_relu(m.conv(m.past(x, 1), channels, (2, 3), (1, 2))))
    groups = x.transpose(1, 2).flatten(2).chunk(4, -1)
    x = torch.cat([m.gru(group, group.shape[-1]) for group in groups], -1).reshape(x.shape)
    for channels, extra in (32, 0), (32, 0), (16, 1), (1, 0):
        x = m.past(x + m.conv(skips.pop(), x.shape[1], 1, groups=x.shape[1]), 1)
        x = m.conv(x, channels, (2, 3), (1, 2), (1, 0), (0, extra), transposed=True)
        x = m.activated(x)
    return torch.sigmoid(x)


@family((1, 2, 1, 201))
def dual_path(m, spectrum):
    x, skips = m.norm(spectrum), []
    for channels, kernel, stride in (16, 5, 2), (32, 3, 2), (32, 3, 1):
        x = m.conv(m.past(x, 1), channels, (2, kernel), (1, stride), (0, kernel // 2))
        skips.append(x := m.activated(x))
    x = x[:, :, 0].transpose(1, 2)
    for _ in range(2):
        x = x + m.norm(m.dense(m.across(nn.LSTM, x, 16), 32), 2)
        x = x + m.norm(m.dense(m.lstm(x.transpose(0, 1), 32), 32).transpose(0, 1), 2)
    x = x.transpose(1, 2)[:, :, None]
    for channels, kernel, stride in (32, 3, 1), (16, 3, 2), (2, 5, 2):
        x = m.past(torch.cat([x, skips.pop()], 1), 1)
        x = m.conv(x, channels, (2, kernel), (1, stride), (1, kernel // 2), transposed=True)
        x = m.activated(x)
    (a, b), (c, d) = spectrum.unbind(1), x.unbind(1)
    return torch.stack([a * c - b * d, a * d + b * c], -1)


@family((1, 256, 2))
def band_attention(m, spectrum):
    compressed = spectrum * (spectrum.norm(dim=-1, keepdim=True).clamp(min=1e-5) ** -0.7)
    skips = [F.silu(m.conv(compressed.transpose(1, 2), 24, 8, 4, 2))]
    for _ in range(2):
        skips.append(F.silu(m.conv(skips[-1], 24, 3, padding=1)))
    x = m.conv(m.dense(skips[-1], 16), 20, 1).transpose(1, 2)
    for _ in range(2):
        x = x + m.dense(m.gru(x.transpose(0, 1), 20), 20).transpose(0, 1)
        x = x + m.attention(x, 4)
    x = m.conv(m.dense(x.transpose(1, 2), 64), 24, 1)
    for _ in range(2):
        x = F.silu(m.conv(torch.cat([x, skips.pop()], 1), 24, 1))
        x = F.silu(m.conv(x, 24, 3, padding=1))
    return compressed * m.conv(x, 2, 8, 4, 2, transposed=True).transpose(1, 2)


@family((1, 257, 2))
def band_split(m, spectrum):
    bands = spectrum.split([4] * 8 + [8] * 8 + [16] * 6 + [32, 33], 1)
    x = torch.stack([m.dense(m.norm(band.flatten(1)), 32) for band in bands], 1)
    for _ in range(2):
        x = x + m.dense(m.gru(m.norm(x).transpose(0, 1), 32), 32).transpose(0, 1)
        x = x + m.dense(m.across(nn.GRU, m.norm(x), 32), 32)
    masks = [
        F.glu(m.dense(torch.tanh(m.dense(x[:, k], 64)), 4 * band.shape[1]))
        for k, band in enumerate(bands)
    ]
    return spectrum * torch.cat(masks, -1).reshape(spectrum.shape)


@family((1, 1, 129))
def sub_bands(m, x):
    whole = m.dense(m.lstm(x, 128), 129).relu()
    near = F.unfold(F.pad(x[..., None], (0, 0, 7, 7), "reflect"), (15, 1))
    x = torch.cat([near, whole], 1).permute(2, 0, 1)
    return m.dense(m.lstm(m.lstm(x, 32), 32), 2)


@family((1, 4, 80))
def conformer(m, x):
    x = m.dense(x, 96)
    for _ in range(3):
        x = x + m.attention(m.norm(x), 4, past=32)
        z = F.glu(m.conv(m.norm(x).transpose(1, 2), 192, 1), 1)
        z = F.silu(m.conv(m.past(z, 14), 96, 15, groups=96))
        x = x + m.conv(z, 96, 1).transpose(1, 2)
        x = m.norm(x + 0.5 * m.dense(F.gelu(m.dense(m.norm(x), 256)), 96))
    return F.log_softmax(m.dense(x, 128), -1)


@family((1, 1, 2, 40))
def keyword_spotter(m, x):
    x = m.activated(m.conv(m.past(x, 3), 32, 5, 2, (0, 2)))
    for stride in 1, 2, 1, 2:
        x = m.activated(m.conv(m.past(x, 2), 32, 3, (1, stride), (0, 1), groups=32))
        x = m.conv(x, 32, 1).relu()
        gate = m.conv(m.conv(x.mean((2, 3), keepdim=True), 8, 1).relu(), 32, 1)
        x = x * F.hardsigmoid(gate)
    x = m.past(F.max_pool2d(x, (1, 2)), 24)
    return torch.softmax(m.dense(F.adaptive_avg_pool2d(x, 1).flatten(1), 12), -1)


@family((1, 2, 1, 129))
def dense_blocks(m, x):
    x = m.conv(x, 16, (1, 3), (1, 2), (0, 1))
    for dilation in 1, 2, 4, 8:
        z = m.conv(m.past(x, dilation), 16, (2, 3), 1, (0, 1), (dilation, 1))
        x = torch.cat([m.layer(nn.PReLU, 16)(m.norm(z)), x], 1)
    x = m.conv(x[:, :16], 32, (1, 3), padding=(0, 1))
    x = x.reshape(1, 2, 16, 1, -1).permute(0, 2, 3, 4, 1).flatten(3)  # a sub-pixel convolution
    return m.conv(F.interpolate(F.elu(x), scale_factor=(1, 2)), 2, (1, 2))


def written(name, folder, dynamo=False):
    """Writes the graph, and returns its entry for a list like models.json."""
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        step = Step(FAMILIES[name])
        state = {f"cache{k}": f"cache{k}_out" for k in range(len(step.shapes))}
        torch.onnx.export(
            step,
            (*step.inputs, *map(torch.zeros, step.shapes)),
            Path(folder, f"{name}.onnx"),
            input_names=[*(f"x{k}" for k in range(len(step.inputs))), *state],
            output_names=["y", *state.values()],
            dynamo=dynamo,
            verbose=False,
        )
    return {"file": f"{name}.onnx", "state": state}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dynamo", action="store_true", help="use PyTorch's newer exporter")
    args = parser.parse_args()
    if unknown := set(args.names) - set(FAMILIES):
        parser.error(f"{min(unknown)} is none of {', '.join(FAMILIES)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    entries = {name: written(name, args.folder, args.dynamo) for name in args.names or FAMILIES}
    (args.folder / "models.json").write_text(json.dumps(entries, indent=1))


if __name__ == "__main__":
    main()
