"""Offline PyTorch models, exported with a time axis and streamed.

    python tests/onnx_torch.py [PATTERN] [--backend numba]

The script tries each model with both exporters, and with an open and a fixed length.
"""

import argparse
import contextlib
import io
import itertools
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import recir.onnx


class Model(nn.Module):
    """`forward(self, x)` over the named parts. Time is None in `shape`, and the result's `axis`."""

    def __init__(self, shape, forward, axis=None, **parts):
        super().__init__()
        self.shape, self.time, self.body = shape, shape.index(None), forward
        self.axis = self.time if axis is None else axis
        for name, part in parts.items():
            setattr(self, name, part)
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                norm.running_mean.normal_()
                norm.running_var.uniform_(0.5, 2)
        self.eval()

    def forward(self, x):
        return self.body(self, x)

    def example(self, length):
        return torch.randn([size or length for size in self.shape])


def causal(conv, x):
    return conv(F.pad(x, (conv.dilation[0] * (conv.kernel_size[0] - 1), 0)))


def stacked(cell, **options):
    rnn = cell(3, 6, 2, batch_first=True, **options)
    return Model((1, None, 3), lambda m, x: m.head(m.rnn(x)[0]), rnn=rnn, head=nn.Linear(6, 2))


def convolutions(count, make):
    return nn.ModuleList(make(2**k) for k in range(count))


def wavenet():
    def forward(m, x):
        x, skips = m.first(x), 0
        for conv, mix in zip(m.convs, m.mixes, strict=True):
            signal, gate = causal(conv, x).chunk(2, 1)
            z = torch.tanh(signal) * torch.sigmoid(gate)
            x, skips = x + mix(z), skips + z
        return m.last(torch.relu(skips))

    convs = convolutions(5, lambda d: nn.Conv1d(4, 8, 3, dilation=d))
    mixes = convolutions(5, lambda d: nn.Conv1d(4, 4, 1))
    ends = {"first": nn.Conv1d(1, 4, 1), "last": nn.Conv1d(4, 1, 1)}
    return Model((1, 1, None), forward, convs=convs, mixes=mixes, **ends)


def padded_once():
    """As amp models do it: one pad for the whole receptive field, and residuals cut to fit."""

    def forward(m, x):
        x = m.first(F.pad(x, (14, 0)))
        for conv in m.convs:
            z = torch.tanh(conv(x))
            x = x[:, :, -z.shape[2] :] + z
        return x

    convs = convolutions(3, lambda d: nn.Conv1d(4, 4, 3, dilation=d))
    return Model((1, 1, None), forward, first=nn.Conv1d(1, 4, 1), convs=convs)


def chomped():
    def forward(m, x):
        for conv in m.convs:
            x = x + torch.relu(m.norm(conv(x))[:, :, : -conv.padding[0]])
        return x

    convs = convolutions(3, lambda d: nn.Conv1d(4, 4, 3, padding=2 * d, dilation=d, groups=2))
    return Model((2, 4, None), forward, convs=convs, norm=nn.BatchNorm1d(4))


def conv_then_rnn():
    def forward(m, x):
        x = F.gelu(causal(m.conv, x.transpose(1, 2))).transpose(1, 2)
        return F.log_softmax(m.rnn(m.norm(x))[0], -1)

    parts = {"conv": nn.Conv1d(3, 5, 4, dilation=2), "norm": nn.LayerNorm(5)}
    return Model((1, None, 3), forward, rnn=nn.GRU(5, 4, batch_first=True), **parts)


def spectral():
    """A denoiser in small: an encoder, RNNs along frequency and along time, and a decoder."""

    def forward(m, x):
        e = m.act(m.norm(m.encode(F.pad(x, (0, 0, 1, 0)))))
        b, c, t, f = e.shape
        z = m.across(e.permute(0, 2, 3, 1).reshape(b * t, f, c))[0].reshape(b, t, f, c)
        z = m.along(z.transpose(1, 2).reshape(b * f, t, c))[0]
        z = m.mix(z.reshape(-1, c)).reshape(b, f, t, c).permute(0, 3, 2, 1)
        return x * torch.sigmoid(m.decode(torch.cat([z, e], 1))[:, :, :-1])

    return Model(
        (1, 2, None, 9),
        forward,
        encode=nn.Conv2d(2, 4, (2, 3), (1, 2), (0, 1)),
        norm=nn.BatchNorm2d(4),
        act=nn.PReLU(4),
        across=nn.GRU(4, 2, batch_first=True, bidirectional=True),
        along=nn.LSTM(4, 4, batch_first=True),
        mix=nn.Linear(4, 4),
        decode=nn.ConvTranspose2d(8, 2, (2, 3), (1, 2), (0, 1)),
    )


def running_mean():
    def forward(m, x):
        counts = torch.arange(1, x.shape[2] + 1, dtype=x.dtype) * x.shape[1]
        return x - x.sum(1, keepdim=True).cumsum(2) / counts

    return Model((1, 4, None), forward)


def shifts():
    def forward(m, x):
        before = torch.cat([torch.ones(1, 2, 3), x[:, :-1]], 1)[:, 1:]
        slope = F.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0))
        peak = F.max_pool1d(F.pad(x.transpose(1, 2), (2, 0)), 3, 1).transpose(1, 2)
        return torch.cat([before, slope, peak, torch.ones_like(x)], -1)

    return Model((1, None, 3), forward)


def learned_start():
    def forward(m, x):
        return m.rnn(x, m.start.expand(1, x.shape[1], 4).contiguous())[0].permute(1, 2, 0)

    start = nn.Parameter(torch.randn(1, 1, 4))
    return Model((None, 2, 3), forward, 2, rnn=nn.GRU(3, 4), start=start)


MODELS = {
    "lstm": lambda: stacked(nn.LSTM),
    "gru": lambda: stacked(nn.GRU, bias=False),
    **{
        make.__name__: make
        for make in (
            wavenet,
            padded_once,
            chomped,
            conv_then_rnn,
            spectral,
            running_mean,
            shifts,
            learned_start,
        )
    },
}


def export(model, path, dynamo, length=None):
    """`length` fixes the time axis."""
    x, options = model.example(length or 11), {}
    if length is None and dynamo:
        options["dynamic_shapes"] = ({model.time: torch.export.Dim.AUTO},)
    elif length is None:
        options["dynamic_axes"] = {"x": {model.time: "time"}}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, **options)


def check(name, folder, dynamo, length=None, backend="reference"):
    torch.manual_seed(0)
    model, path = MODELS[name](), Path(folder, "model.onnx")
    export(model, path, dynamo, length)
    layer = recir.onnx.load(path, time={"x": model.time}, backend=backend)
    x = model.example(70)
    with torch.no_grad():
        wanted = model(x).movedim(model.axis, 0).flatten(1).numpy()
    rows = layer.run(layer.init(), x.movedim(model.time, 0).flatten(1).numpy())
    np.testing.assert_allclose(rows, wanted, atol=1e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--backend", default="reference")
    args, failed = parser.parse_args(), 0
    logging.disable(logging.WARNING)
    for name, dynamo, length in itertools.product(MODELS, (False, True), (None, 9)):
        title = f"{name} {'dynamo' if dynamo else 'torchscript'} {'fixed' if length else 'open'}"
        if not re.search(args.pattern, title):
            continue
        try:
            with tempfile.TemporaryDirectory() as folder:
                check(name, folder, dynamo, length, args.backend)
            print(f"ok      {title}", flush=True)
        except Exception as error:
            failed += 1
            print(f"FAILED  {title}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
