"""Inputs of the kinds that the models were trained on. A kind is `name[:number[:number]]`."""

from pathlib import Path

import numpy as np

SAMPLES = 2**20


class Feeds:
    def __init__(self, recording: Path | None) -> None:
        if recording is None:
            swell = 0.05 + 0.04 * np.sin(np.arange(SAMPLES) / 900)
            self._audio = swell * np.random.default_rng(0).standard_normal(SAMPLES)
        else:
            import soundfile

            self._audio = np.resize(soundfile.read(recording)[0], SAMPLES)

    def make(self, kind: str, shape: list[int], count: int, seed: int) -> np.ndarray:
        """`[count, *shape]`"""
        name, *numbers = kind.split(":")
        self._rng, self._start = np.random.default_rng(seed), 8000 + 3000 * seed
        values = getattr(self, name)(count, int(np.prod(shape)), *map(float, numbers))
        return np.ascontiguousarray(np.reshape(values, (count, *shape)), np.float32)

    def audio(self, count: int, size: int, hop: int = 0) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(self._audio[self._start :], size)
        return windows[:: hop or size][:count]

    def spec(self, count: int, size: int) -> np.ndarray:
        """`[bins, 2]`"""
        return self._stft(count, size // 2).view(float)

    def spec_planar(self, count: int, size: int) -> np.ndarray:
        """`[2, bins]`, of about unit size."""
        bins = self._stft(count, 481)[:, : size // 2]
        bins /= np.sqrt(np.abs(bins).mean(0))
        return np.stack([bins.real, bins.imag], 1)

    def mag(self, count: int, size: int) -> np.ndarray:
        return np.abs(self._stft(count, size))

    def fbank(self, count: int, size: int, bands: float = 0, scale: float = 1) -> np.ndarray:
        """Normalised log-mel frames, stacked to the size."""
        width = int(bands) or size
        centres = 700 * (10 ** (np.linspace(0, 2840, width + 2) / 2595) - 1) / 8000 * 256
        apart = np.abs(np.arange(257) - centres[1:-1, None])
        bank = np.maximum(0, 1 - apart / np.maximum(np.diff(centres)[1:, None], 1))
        levels = np.log(np.abs(self._stft(count * size // width, 257)) ** 2 @ bank.T + 1e-6)
        return scale * (levels - levels.mean(0)) / levels.std(0)

    def smooth(self, count: int, size: int, scale: float = 0.5, offset: float = 0) -> np.ndarray:
        """A slow random signal, as from sensors."""
        values = self._rng.standard_normal((count, size))
        for token in range(1, count):
            values[token] = 0.9 * values[token - 1] + 0.436 * values[token]
        return scale * values + offset

    def binary(self, count: int, size: int) -> np.ndarray:
        return self._rng.random((count, size)) < 0.2

    def const(self, count: int, size: int, value: float) -> np.ndarray:
        return np.full((count, size), value)

    def first(self, count: int, size: int) -> np.ndarray:
        """1 for the first token, and then 0."""
        return np.eye(count, 1).repeat(size, 1)

    def _stft(self, count: int, bins: int) -> np.ndarray:
        length = 2 * (bins - 1)
        return np.fft.rfft(self.audio(count, length, length // 2) * np.hanning(length))
