"""Inputs of which some are audio files, read a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from recir.api.internal import core_of, node_of
from recir.api.layer import Layer
from recir.errors import UsageError
from recir.formats import sample_rates
from recir.formats.audio import AudioSource
from recir.formats.source import TensorSource
from recir.formats.stored import as_stored
from recir.ir import Input
from recir.tools.bench.workload import Workload


class Recording:
    """A `Feed`. A token is `frame` samples of every channel, or else each channel is a stream."""

    def __init__(
        self,
        layer: Layer,
        given: Sequence[tuple[TensorSource, str]],
        frame: int,
        tokens: int | None,
        batch: int | None,
    ) -> None:
        self.layer, self.frame = layer, frame
        _check_rate(layer, given)
        self._tracks = [
            _Track(tensor, source, name, frame)
            for tensor, (source, name) in zip(node_of(layer).inputs, given, strict=True)
        ]
        if len({track.tokens for track in self._tracks}) > 1:
            counts = ", ".join(f"{track.label} has {track.tokens}" for track in self._tracks)
            raise UsageError(f"the inputs must have the same number of tokens, but {counts}")
        whole = self._tracks[0].tokens
        if tokens is not None and tokens > whole:
            raise UsageError(f"--tokens is {tokens}, but the inputs have {whole}")
        self.tokens = whole if tokens is None else tokens
        self.samples = min(self.tokens * frame, *(t.samples for t in self._tracks if t.is_audio))
        streams = {track.streams for track in self._tracks} - {1} | ({batch} if batch else set())
        if len(streams) > 1:
            raise UsageError(f"the channels and --batch ask for {sorted(streams)} streams at once")
        self.batch = streams.pop() if streams else None

    def between(self, start: int, stop: int) -> Workload:
        blocks = [track.read(start, stop) for track in self._tracks]
        if self.batch is None:
            return Workload(self.layer, [block[0] for block in blocks])
        whole = (np.broadcast_to(block, (self.batch, *block.shape[1:])) for block in blocks)
        return Workload(self.layer, list(map(np.ascontiguousarray, whole)))


def _check_rate(layer: Layer, given: Sequence[tuple[TensorSource, str]]) -> None:
    """A model is told its rate when it is imported, or by an input beside the audio."""
    audio = next(source for source, _ in given if isinstance(source, AudioSource))
    beside = {
        tensor.value: source.read(name)
        for tensor, (source, name) in zip(layer.recurrence.inputs, given, strict=True)
        if sample_rates.is_sample_rate(tensor.value) and not isinstance(source, AudioSource)
    }
    told = sample_rates.stated_in(beside) or core_of(layer).node.prose.get(sample_rates.KEY)
    if told not in (None, audio.rate):
        raise UsageError(
            f"{audio.label} has {audio.rate} Hz, and the model is set up for {told!r:.20} Hz; "
            "resample the audio, since recir does not"
        )


class _Track:
    def __init__(self, tensor: Input, source: TensorSource, name: str, frame: int) -> None:
        self.label, self.is_audio = source.label, isinstance(source, AudioSource)
        shape = source.shape(name) or (1,)
        self.samples, columns = shape[0], math.prod(shape[1:])
        self._stored = source.stored(name).reshape((self.samples, columns))
        self._width, self._frame = tensor.numel, frame if self.is_audio else 1
        self.tokens = -(-self.samples // self._frame)
        if self._width == self._frame * columns:
            self.streams = 1
        elif self.is_audio and self._width == frame:
            self.streams = columns
        elif self.is_audio:
            raise UsageError(
                f"a token of {tensor} has {self._width} values, and {self.label} gives "
                f"{frame * columns}: {columns} channels of --frame {frame}; "
                f"--frame {self._width} takes that many samples of a channel at a time"
            )
        else:
            raise UsageError(
                f"beside audio, {name!r} of {self.label} must be [T, {self._width}], "
                f"not {list(shape)}"
            )
        if not self.is_audio:  # a compressed array has no blocks
            self._stored = as_stored(self._stored.values(), name)

    def read(self, start: int, stop: int) -> np.ndarray:
        """`[streams, tokens, width]`. A last frame that is not full ends in zeros."""
        rows = self._stored.rows(start * self._frame, stop * self._frame)
        rows = np.pad(rows, [(0, (stop - start) * self._frame - len(rows)), (0, 0)])
        by_stream = rows if self.streams == 1 else np.ascontiguousarray(rows.T)
        return by_stream.reshape(self.streams, stop - start, self._width)
