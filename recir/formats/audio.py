"""WAV and FLAC files, read and written in blocks through the soundfile package."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recir.errors import MissingExtraError, RecirWarning, UsageError, missing_extra
from recir.formats.atomic import atomic_file
from recir.formats.source import FileSource, first_bytes
from recir.formats.stored import Shape, StoredTensor

# By suffix, each format's default: the encoding that loses least.
ENCODINGS = {".wav": "FLOAT", ".flac": "PCM_24"}

_MOST_FLAC_CHANNELS = 8
_MOST_WAV_BYTES = 2**32 - 2**16  # its sizes have 32 bits; RF64 is its form for more
_SAMPLE_BYTES = {"PCM_16": 2, "PCM_24": 3, "DOUBLE": 8}
_UNKNOWN_LENGTH = 2**62
_PLACEHOLDER_BYTES = 0x7FFF0000  # from here up, what a program that writes WAV to a pipe states


def is_audio(path: str) -> bool:
    """Judged by the content. A FLAC file may have an ID3 tag in front."""
    if os.path.isdir(path):
        return False
    start = first_bytes(path)
    is_wav = start[:4] in (b"RIFF", b"RIFX", b"RF64") and start[8:12] == b"WAVE"
    return is_wav or start.startswith((b"fLaC", b"ID3"))


class AudioSource(FileSource):
    """One tensor, `[samples, channels]`, named after the file. Integers are scaled to [-1, 1)."""

    format = "audio"
    rate: int

    def _read_shapes(self) -> dict[str, Shape]:
        with _open(self.path) as file:
            if not file.seekable() or file.subtype.startswith("MPEG"):
                raise UsageError(
                    f"{self.label} is {file.subtype_info}, which cannot be read in exact blocks; "
                    "convert it to PCM in a WAV or FLAC file"
                )
            if not 0 < file.frames < _UNKNOWN_LENGTH:
                raise UsageError(
                    f"{self.label} states no length: it is empty, or was written to a pipe or not "
                    "closed; encode it once more, into a file"
                )
            short = re.search(r"^data : (\d+) \(should be", file.extra_info, re.MULTILINE)
            if short and int(short[1]) < _PLACEHOLDER_BYTES:
                text = f"{self.label} is cut off; the {file.frames} samples that it has are read"
                warnings.warn(text, RecirWarning, stacklevel=1)
            self.rate = file.samplerate
            return {self.path.stem: (file.frames, file.channels)}

    def stored(self, name: str) -> StoredTensor:
        channels = self.shape(name)[1]

        def read(start: int, stop: int) -> np.ndarray:
            first, last = start // channels, -(-stop // channels)
            with self._reading(), _open(self.path) as file:
                self._require_unchanged()
                file.seek(first)
                samples = file.read(last - first, "float32", always_2d=True)
                if len(samples) != last - first:
                    raise ValueError(f"it ends at sample {first + len(samples)}")
            return samples.reshape(-1)[start - first * channels : stop - first * channels]

        return StoredTensor(self.shape(name), "F32", read)


@contextmanager
def audio_writer(
    path: str, shape: tuple[int, int], rate: int, encoding: str | None = None
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends `[samples, channels]`; `shape` is that of the whole."""
    soundfile, suffix = _soundfile(), Path(path).suffix.lower()
    kind, encoding = suffix[1:].upper(), (encoding or ENCODINGS[suffix]).upper()
    if encoding not in (known := soundfile.available_subtypes(kind)):
        raise UsageError(f"{kind} has no encoding {encoding}; it has {', '.join(known)}")
    if kind == "FLAC" and (shape[1] > _MOST_FLAC_CHANNELS or not shape[0]):
        raise UsageError(
            f"cannot write {path}: FLAC holds 1 or more samples of up to {_MOST_FLAC_CHANNELS} "
            f"channels, and the rows make {shape[0]} of {shape[1]}"
        )
    if kind == "WAV" and shape[0] * shape[1] * _SAMPLE_BYTES.get(encoding, 4) > _MOST_WAV_BYTES:
        kind = "RF64"
    spoilt = 0

    def write(samples: np.ndarray) -> None:
        nonlocal spoilt
        if encoding not in ("FLOAT", "DOUBLE"):
            spoilt += samples.size - int(np.count_nonzero(np.abs(samples) <= 1))
            samples = np.nan_to_num(np.clip(samples, -1, 1))
        file.write(samples)

    with atomic_file(path) as target:
        try:
            with _open(target.name, "w", rate, shape[1], encoding, format=kind) as file:
                yield write
            written = shape[0]
            if os.path.isfile(target.name):  # libsndfile does not report a failure of its close
                with _open(target.name) as file:
                    written = file.frames if not shape[0] else file.seek(shape[0] - 1) + 1
            if written < shape[0]:
                raise UsageError(f"cannot write {path}: it was cut short")
        except (soundfile.LibsndfileError, AssertionError, OverflowError) as error:
            # soundfile asserts that a write was whole, and libsndfile keeps errno to itself.
            raise UsageError(
                f"cannot write {path}: the disk is full, or {kind} cannot hold {shape[1]} channels "
                f"of {encoding} at {rate} Hz ({getattr(error, 'error_string', error)})"
            ) from error
    if spoilt:
        warnings.warn(
            f"{spoilt} samples of {path} were outside [-1, 1] and are clipped; "
            "a .wav file in the encoding FLOAT keeps them",
            RecirWarning,
            stacklevel=1,
        )


def _open(path: str | Path, *arguments: Any, **options: Any) -> Any:
    # soundfile would encode a name strictly, and a file's name need not be valid text.
    name = os.fspath(path) if os.name == "nt" else os.fsencode(path)
    return _soundfile().SoundFile(name, *arguments, **options)


def _soundfile() -> Any:
    try:
        import soundfile
    except ImportError:
        raise missing_extra("soundfile", "audio") from None
    except OSError as error:
        raise MissingExtraError(f"soundfile cannot load libsndfile: {error}") from None
    return soundfile
