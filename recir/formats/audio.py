"""Audio in any format that libsndfile opens, read and written in blocks."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recir.errors import MissingExtraError, UsageError, missing_extra, warn
from recir.formats.arrays import as_float32
from recir.formats.atomic import atomic_file
from recir.formats.source import FileSource
from recir.formats.stored import Shape, StoredTensor

_FORMATS = {"AIF": "AIFF", "OGA": "OGG", "OPUS": "OGG"}  # where a suffix is not the format's name
_LEAST_LOSSY = ("FLOAT", "PCM_24")
_MOST_FLAC_CHANNELS = 8
_MOST_32_BIT_BYTES = 2**32 - 2**16  # in a format whose sizes have 32 bits
_SAMPLE_BYTES = {"PCM_16": 2, "PCM_24": 3, "DOUBLE": 8}
_UNKNOWN_LENGTH = 2**62
_UNRECOGNISED = 1  # libsndfile's SF_ERR_UNRECOGNISED_FORMAT
_BLOCK = 2**16  # samples

# libsndfile reads what is left of a file that is cut off, and says so only in its log.
_STATED_BYTES = re.compile(
    r"^ *(?:data|SSND|BODY|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE
)
_ENDS_EARLY = re.compile("end-of-stream bit|File seems to be truncated|a truncated file")
_NIST_LENGTH, _NIST_HEADER_BYTES = re.compile(rb"\nsample_count -i (\d+)"), 1024
# What programs state when they write to a pipe, and so cannot know the size.
_PLACEHOLDERS = (range(0x7F000000, 0x80010000), range(0xFFFF0000, 0x100000000))
_MPEG_ESTIMATE_ERROR, _MPEG_FRAME, _MPEG_TAG_BYTES = 0.005, 1152, 4096


class NotAudioError(UsageError):
    """A file in none of libsndfile's formats."""


class AudioSource(FileSource):
    """One tensor, `[samples, channels]`, named after the file. Integers are scaled to [-1, 1).

    It is decoded from start to end, since a seek is inexact or impossible in some formats.
    """

    format = "audio"
    rate: int

    def _read_shapes(self) -> dict[str, Shape]:
        try:
            file = _reader(_native(self.path))
        except (_soundfile().LibsndfileError, TypeError) as error:  # the second for a .raw file
            if getattr(error, "code", _UNRECOGNISED) != _UNRECOGNISED:
                raise
            raise NotAudioError(f"{self.label} is in no format that libsndfile opens") from None
        with file:
            if _is_cut_off(file.extra_info) or file.frames < self._nist_length(file):
                raise UsageError(
                    f"{self.label} is cut off after {file.frames} samples; get the whole file, or "
                    "encode what is left into a new one"
                )
            if not 0 < file.frames < _UNKNOWN_LENGTH:
                raise UsageError(
                    f"{self.label} states no length: it is empty, or was written to a pipe or not "
                    "closed; encode it once more, into a file"
                )
            self.rate = file.samplerate
            length = self._mpeg_length() if file.format == "MP3" else file.frames
            return {self.path.stem: (length, file.channels)}

    def _nist_length(self, file: Any) -> int:
        """The samples that a NIST header states, which libsndfile ignores; otherwise 0."""
        if file.format != "NIST":
            return 0
        with self.path.open("rb") as raw:
            stated = _NIST_LENGTH.search(raw.read(_NIST_HEADER_BYTES))
        return int(stated[1]) if stated else 0

    def _mpeg_length(self) -> int:
        """MPEG audio need not state its length, and libsndfile stops at its own estimate."""
        with self.path.open("rb") as raw, _reader(raw) as file:
            length = sum(iter(lambda: len(file.read(_BLOCK, "float32")), 0))
            is_short = file.frames - length > _MPEG_ESTIMATE_ERROR * length + _MPEG_FRAME
            if is_short or self._version[0] - raw.tell() > _MPEG_TAG_BYTES:
                raise UsageError(
                    f"{self.label} is cut off, or has a variable bit rate and does not state its "
                    "length; convert it to WAV or FLAC"
                )
        return length

    def stored(self, name: str) -> StoredTensor:
        channels = self.shape(name)[1]
        file: Any = None
        position = 0

        def read(start: int, stop: int) -> np.ndarray:
            nonlocal file, position
            first, last = start // channels, -(-stop // channels)
            with self._reading():
                if file is None or first < position:
                    file, position = _reader(_native(self.path)), 0
                for at in range(position, first, _BLOCK):
                    file.read(min(_BLOCK, first - at))
                samples, position = file.read(last - first, "float64"), last
                self._require_unchanged()
                if len(samples) != last - first:
                    raise ValueError(f"it ends at sample {first + len(samples)}")
            wanted = samples.reshape(-1)[start - first * channels : stop - first * channels]
            return as_float32(wanted, self.label)

        return StoredTensor(self.shape(name), "F32", read)


def audio_format(path: str) -> str | None:
    """The format that a file name's suffix stands for, as libsndfile calls it."""
    suffix = Path(path).suffix.upper().removeprefix(".")
    kind = _FORMATS.get(suffix, suffix)
    # A raw file has no header, and an SD2 file has it in a second file.
    return kind if kind in _soundfile().available_formats().keys() - {"RAW", "SD2"} else None


@contextmanager
def audio_writer(
    path: str, shape: tuple[int, int], rate: int, encoding: str | None = None
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends `[samples, channels]`; `shape` is that of the whole.

    Samples are clipped only if the caller names an encoding that needs it.
    """
    soundfile, may_clip = _soundfile(), encoding is not None
    kind, encoding = _format_and_encoding(path, shape, encoding)
    clipped = 0

    def write(samples: np.ndarray) -> None:
        nonlocal clipped
        if encoding not in ("FLOAT", "DOUBLE") and not (np.abs(samples) <= 1).all():
            if not np.isfinite(samples).all():
                raise UsageError(
                    f"cannot write {path}: the rows have NaN or infinity, which {encoding} cannot "
                    "hold; a .wav file in the encoding FLOAT keeps them"
                )
            if not may_clip:
                raise UsageError(
                    f"cannot write {path}: a sample reaches {np.abs(samples).max():.6g}, and "
                    f"{encoding} clips at 1; write a .wav file, which keeps it, or give "
                    f"--encoding {encoding} to clip"
                )
            clipped += int(np.count_nonzero(np.abs(samples) > 1))
            samples = np.clip(samples, -1, 1)
        for at in range(0, len(samples), _BLOCK):  # libvorbis puts a whole write on the stack
            file.write(samples[at : at + _BLOCK])

    with atomic_file(path) as target:
        name = _native(target.name)
        try:
            with soundfile.SoundFile(name, "w", rate, shape[1], encoding, format=kind) as file:
                yield write
            if os.path.isfile(name):  # libsndfile does not report a failure of its close
                with soundfile.SoundFile(name) as file:
                    if file.samplerate != rate:
                        raise UsageError(f"cannot write {path}: {kind} has no rate of {rate} Hz")
                    if file.frames < shape[0] or _is_cut_off(file.extra_info):
                        raise UsageError(f"cannot write {path}: it was cut short")
                    if kind == "FLAC":  # its header is right even if its end is missing
                        file.seek(shape[0] - 1)
        except (soundfile.LibsndfileError, AssertionError, OverflowError) as error:
            # soundfile asserts that a write was whole, and libsndfile keeps errno to itself.
            raise UsageError(
                f"cannot write {path}: the disk is full, or {kind} cannot hold {shape[1]} channels "
                f"of {encoding} at {rate} Hz ({getattr(error, 'error_string', error)})"
            ) from error
    if clipped:
        warn(f"{clipped} samples of {path} were outside [-1, 1], and {encoding} has clipped them")


def _format_and_encoding(path: str, shape: tuple[int, int], given: str | None) -> tuple[str, str]:
    """The encoding is by default the format's least lossy."""
    soundfile, kind = _soundfile(), audio_format(path)
    assert kind is not None
    known = soundfile.available_subtypes(kind)
    usual = "OPUS" if path.lower().endswith(".opus") else soundfile.default_subtype(kind)
    encoding = (given or next((each for each in _LEAST_LOSSY if each in known), usual)).upper()
    if encoding not in known:
        raise UsageError(f"{kind} has no encoding {encoding}; it has {', '.join(known)}")
    if kind == "FLAC" and (shape[1] > _MOST_FLAC_CHANNELS or not shape[0]):
        raise UsageError(
            f"cannot write {path}: FLAC holds 1 or more samples of up to {_MOST_FLAC_CHANNELS} "
            f"channels, and the rows make {shape[0]} of {shape[1]}"
        )
    is_large = shape[0] * shape[1] * _SAMPLE_BYTES.get(encoding, 4) > _MOST_32_BIT_BYTES
    return "RF64" if kind == "WAV" and is_large else kind, encoding


def _is_cut_off(log: str) -> bool:
    sizes = [(int(stated), int(found)) for stated, found in _STATED_BYTES.findall(log)]
    return bool(_ENDS_EARLY.search(log)) or any(
        stated > found and not any(stated in span for span in _PLACEHOLDERS)
        for stated, found in sizes
    )


def _reader(file: Any) -> Any:
    reader = _soundfile().SoundFile(file)
    # Otherwise soundfile seeks after every read, which spoils the next block of MPEG audio.
    reader.seekable = lambda: False
    return reader


def _native(path: str | Path) -> str | bytes:
    """soundfile would encode a name strictly, and a file's name need not be valid text."""
    return os.fspath(path) if os.name == "nt" else os.fsencode(path)


def _soundfile() -> Any:
    try:
        import soundfile
    except ImportError:
        raise missing_extra("soundfile", "audio") from None
    except OSError as error:
        raise MissingExtraError(f"soundfile cannot load libsndfile: {error}") from None
    return soundfile
