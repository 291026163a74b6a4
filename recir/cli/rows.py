"""Where the rows of a run go, piece by piece."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from recir.bench.workload import Feed, rows_shape
from recir.cli.recording import Recording
from recir.errors import UsageError
from recir.formats.arrays import FLOAT32
from recir.formats.atomic import atomic_file
from recir.formats.audio import ENCODINGS, audio_writer
from recir.formats.tensors import writable_suffix, write_tensors

Sink = Callable[[int, np.ndarray], None]  # takes a piece's first token and its rows, in order


@contextmanager
def rows_file(args: Namespace, feed: Feed, name: str, input_rate: int | None) -> Iterator[Sink]:
    """Writes `--out`. Audio and a single stream's .npy file are never whole in memory."""
    shape = rows_shape(feed)
    if is_audio_name(args.out):
        with _audio(args, feed, args.rate or input_rate) as sink:
            yield sink
    elif writable_suffix(args.out, [name], ENCODINGS) == ".npy" and feed.batch is None:
        with atomic_file(args.out) as file:
            header = {"descr": FLOAT32.str, "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(file, header)

            def append(start: int, rows: np.ndarray) -> None:
                file.write(rows.tobytes())

            yield append
    else:
        whole = np.zeros(shape, FLOAT32)
        yield into(whole)
        write_tensors(args.out, {name: whole})


def into(whole: np.ndarray) -> Sink:
    def place(start: int, rows: np.ndarray) -> None:
        whole[..., start : start + rows.shape[-2], :] = rows

    return place


def is_audio_name(path: str | None) -> bool:
    return path is not None and Path(path).suffix.lower() in ENCODINGS


@contextmanager
def _audio(args: Namespace, feed: Feed, rate: int | None) -> Iterator[Sink]:
    """A row is `--frame` samples of some channels, and each stream adds its own."""
    frame, width, streams = args.frame, feed.layer.recurrence.out_width, feed.batch or 1
    if rate is None:
        raise UsageError(f"no input is audio, so {args.out} needs --rate")
    if width % frame:
        raise UsageError(
            f"cannot write {args.out}: rows of {width} values are no audio at --frame {frame}"
        )
    length = feed.samples if isinstance(feed, Recording) else feed.tokens * frame
    channels = streams * width // frame
    with audio_writer(args.out, (length, channels), rate, args.encoding) as write:

        def append(start: int, rows: np.ndarray) -> None:
            samples = rows.reshape(streams, -1, width // frame).swapaxes(0, 1)
            write(samples.reshape(-1, channels)[: length - start * frame])

        yield append
