"""Inputs of which some are audio files, read a block at a time."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Mapping

import numpy as np

from recir.api.internal import core_of, node_of
from recir.api.layer import Layer
from recir.cli.output import counted
from recir.errors import UsageError
from recir.formats import frames, sample_rates
from recir.formats.audio import AudioSource
from recir.formats.source import TensorSource
from recir.formats.stored import as_stored
from recir.ir import Input
from recir.tools.workload import Workload


class Recording:
    """A `Feed`. A token is `frame` samples of every channel, or else each channel is a stream.

    Its last `hop` samples are new, and before the first sample there are zeros.
    """

    def __init__(
        self,
        layer: Layer,
        given: Mapping[int, tuple[TensorSource, str]],
        held: Mapping[int, np.ndarray],
        args: Namespace,
    ) -> None:
        self.layer, self._held = layer, held
        tensors, tokens, batch = node_of(layer).inputs, args.tokens, args.batch
        first, audio = next((k, s) for k, (s, _) in given.items() if isinstance(s, AudioSource))
        self.channels = audio.shape(given[first][1])[1]
        stated = frames.stated_in(node_of(layer).prose)
        usual = stated.taken if stated else 1 if args.hop is None else tensors[first].numel
        self.frame: int = args.frame or usual
        self.hop: int = args.hop or self.frame
        if self.hop > self.frame:
            raise UsageError(f"--hop {self.hop} would skip samples: a frame has only {self.frame}")
        _check_rate(layer, audio, given, held)
        self._by_place = {
            place: _Track(tensors[place], source, name, self.frame, self.hop)
            for place, (source, name) in given.items()
        }
        self._tracks = list(self._by_place.values())
        if len({track.tokens for track in self._tracks}) > 1:
            counts = ", ".join(f"{track.label} has {track.tokens}" for track in self._tracks)
            raise UsageError(f"the inputs must have the same number of tokens, but {counts}")
        whole = self._tracks[0].tokens
        if tokens is not None and tokens > whole:
            raise UsageError(f"--tokens is {tokens}, but the inputs have {whole}")
        self.tokens = whole if tokens is None else tokens
        self.samples = min(self.tokens * self.hop, *(t.samples for t in self._tracks if t.is_audio))
        streams = {track.streams for track in self._tracks} - {1} | ({batch} if batch else set())
        if len(streams) > 1:
            raise UsageError(f"the channels and --batch ask for {sorted(streams)} streams at once")
        self.batch = streams.pop() if streams else None
        self.channels //= self._by_place[first].streams  # in a token

    def between(self, start: int, stop: int) -> Workload:
        found = {place: track.read(start, stop) for place, track in self._by_place.items()}
        found |= {place: np.tile(row, (1, stop - start, 1)) for place, row in self._held.items()}
        blocks = [found[place] for place in sorted(found)]
        if self.batch is None:
            return Workload(self.layer, [block[0] for block in blocks])
        whole = (np.broadcast_to(block, (self.batch, *block.shape[1:])) for block in blocks)
        return Workload(self.layer, list(map(np.ascontiguousarray, whole)))


def _check_rate(
    layer: Layer,
    audio: AudioSource,
    given: Mapping[int, tuple[TensorSource, str]],
    held: Mapping[int, np.ndarray],
) -> None:
    """A model is told its rate when it is imported, or by an input beside the audio."""
    values = [tensor.value for tensor in layer.recurrence.inputs]
    beside = {values[place]: row for place, row in held.items()} | {
        values[place]: source.read(name)
        for place, (source, name) in given.items()
        if sample_rates.is_sample_rate(values[place]) and not isinstance(source, AudioSource)
    }
    told = sample_rates.stated_in(beside) or core_of(layer).node.prose.get(sample_rates.KEY)
    if told not in (None, audio.rate):
        raise UsageError(
            f"{audio.label} has {audio.rate} Hz, and the model is set up for {told!r:.20} Hz; "
            "resample the audio, since recir does not"
        )


class _Track:
    def __init__(
        self, tensor: Input, source: TensorSource, name: str, frame: int, hop: int
    ) -> None:
        self.label, self.is_audio = source.label, isinstance(source, AudioSource)
        shape = source.shape(name) or (1,)
        self.samples, columns = shape[0], math.prod(shape[1:])
        self._stored = source.stored(name).reshape((self.samples, columns))
        self._width = tensor.numel
        self._frame, self._hop = (frame, hop) if self.is_audio else (1, 1)
        self.tokens = -(-self.samples // self._hop)
        # Audio is decoded forwards, so what the next block shares with this one is kept.
        self._first, self._rows = 0, np.zeros((0, columns), np.float32)
        if self._width == self._frame * columns:
            self.streams = 1
        elif self.is_audio and self._width == frame:
            self.streams = columns
        elif self.is_audio:
            raise UsageError(
                f"a token of {tensor} has {counted(self._width, 'value')}, and {self.label} "
                f"gives {frame * columns}: {counted(columns, 'channel')} of --frame {frame}; "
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
        first, last = (start + 1) * self._hop - self._frame, stop * self._hop
        kept = self._rows[first - self._first :] if first >= self._first else self._rows[:0]
        rows = np.zeros((max(last - first, 0), self._rows.shape[1]), np.float32)
        rows[: len(kept)] = kept[: len(rows)]
        low, high = max(first + len(kept), 0), min(last, self.samples)
        if low < high:
            rows[low - first : high - first] = self._stored.rows(low, high)
        self._first, self._rows = first, rows
        tokens = rows[self._hop * np.arange(stop - start)[:, None] + np.arange(self._frame)]
        by_stream = tokens if self.streams == 1 else np.ascontiguousarray(np.moveaxis(tokens, 2, 0))
        return by_stream.reshape(self.streams, stop - start, self._width)
