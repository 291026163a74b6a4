"""Where the rows of a run go, piece by piece."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from recir.api.internal import node_of
from recir.cli.delay import Aligned, Sink
from recir.cli.files import Files
from recir.cli.recording import Recording
from recir.errors import MissingExtraError, UsageError
from recir.formats import csv_file, frames
from recir.formats.arrays import FLOAT32
from recir.formats.atomic import atomic_file
from recir.formats.audio import audio_format, audio_writer
from recir.formats.csv_numbers import is_number
from recir.formats.tensors import writable_suffix, write_tensors
from recir.formats.text import spreadsheet_cell

_NOT_AUDIO = (".npy", ".npz", ".safetensors", *csv_file.SUFFIXES)
_MOST_PRINTED = 64  # values; of more, only those at the edges are printed


def rows_file(args: Namespace, feed: Aligned, files: Files) -> AbstractContextManager[Sink]:
    """Writes `--out`. Audio, a table and a single stream's .npy file are never whole in memory."""
    if is_audio_name(args.out):
        return _audio(args, feed, files.rate)
    if csv_file.is_table_name(args.out):
        return _table(args, feed, files)
    return _tensor(args.out, feed)


class Preview:
    """Keeps only the first and last rows of a run, which are all that NumPy prints of many."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._rows = np.zeros((*shape[:-2], 0, shape[-1]), FLOAT32)

    def add(self, start: int, rows: np.ndarray) -> None:
        self._rows = np.concatenate([self._rows, rows], -2)
        if self._rows.shape[-2] > 2 * _MOST_PRINTED:
            self._rows = np.delete(self._rows, np.s_[_MOST_PRINTED:-_MOST_PRINTED], -2)

    def __str__(self) -> str:
        return np.array2string(self._rows, max_line_width=100, precision=6, threshold=_MOST_PRINTED)


def is_audio_name(path: str | None) -> bool:
    """Raises for a name that stands for no format at all."""
    if path is None or Path(path).suffix.lower() in _NOT_AUDIO:
        return False
    refusal = (
        f"cannot write {path}: its name must end in {', '.join(_NOT_AUDIO)}, "
        "or the suffix of an audio format, such as .wav or .flac"
    )
    try:
        if audio_format(path) is None:
            raise UsageError(refusal)
    except MissingExtraError as error:
        raise MissingExtraError(f"{refusal}; for audio, {error}") from None
    return True


@contextmanager
def _tensor(path: str, feed: Aligned) -> Iterator[Sink]:
    name, shape = node_of(feed.layer).out or "out", feed.shape
    if writable_suffix(path, [name]) == ".npy" and feed.batch is None:
        with atomic_file(path) as file:
            header = {"descr": FLOAT32.str, "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(file, header)

            def append(start: int, rows: np.ndarray) -> None:
                file.write(rows.tobytes())

            yield append
    else:
        whole = np.zeros(shape, FLOAT32)

        def place(start: int, rows: np.ndarray) -> None:
            whole[..., start : start + rows.shape[-2], :] = rows

        yield place
        write_tensors(path, {name: whole})


@contextmanager
def _table(args: Namespace, feed: Aligned, files: Files) -> Iterator[Sink]:
    """A line for each token, with the kept columns first and the streams side by side."""
    names, kept = [], []
    if args.keep:
        table = files.tables[0]
        columns = table.columns(args.keep)
        names, kept = [table.names[column] for column in columns], table.texts(columns)
    width = len(names)
    with csv_file.table_writer(args.out) as write:
        write([list(map(spreadsheet_cell, [*names, *_row_names(feed)]))])

        def append(start: int, rows: np.ndarray) -> None:
            count = rows.shape[-2]
            lines = np.moveaxis(rows, -2, 0).reshape(count, -1)
            cells = kept[start * width : (start + count) * width]
            texts = [cell if is_number(cell) else spreadsheet_cell(cell) for cell in cells]
            # NumPy prints the fewest digits that give the same float32 back.
            write([*texts[n * width : (n + 1) * width], *map(str, lines[n])] for n in range(count))

        yield append


def _row_names(feed: Aligned) -> list[str]:
    node, outputs = node_of(feed.layer), feed.layer.recurrence.outputs
    sizes = [(output.name, output.numel) for output in outputs]
    if not node.parts:
        sizes = [(node.out or "out", sizes[0][1])]
    names = [name if size == 1 else f"{name}_{n}" for name, size in sizes for n in range(size)]
    if feed.batch is None:
        return names
    return [f"stream{stream}_{name}" for stream in range(feed.batch) for name in names]


@contextmanager
def _audio(args: Namespace, feed: Aligned, rate: int | None) -> Iterator[Sink]:
    """A row is some samples of some channels, and each stream adds its own."""
    width, streams = feed.layer.recurrence.out_width, feed.batch or 1
    hop, frame = _samples_a_token(args, feed)
    if width % frame:
        raise UsageError(
            f"cannot write {args.out}: rows of {width} values are no audio at {frame} samples a "
            "token (--frame)"
        )
    if args.rate is None and (rate is None or rate * frame % hop):
        cause = "no input is audio" if rate is None else f"{rate} Hz * {frame} / {hop} is not whole"
        raise UsageError(f"{cause}, so {args.out} needs --rate")
    rate = args.rate or (rate or 0) * frame // hop
    given = feed.given
    filler = given.tokens * hop - given.samples if isinstance(given, Recording) else 0
    length = max(feed.shape[-2] * frame - filler * frame // hop, 0)
    channels = streams * width // frame
    with audio_writer(args.out, (length, channels), rate, args.encoding) as write:

        def append(start: int, rows: np.ndarray) -> None:
            samples = rows.reshape(streams, -1, width // frame).swapaxes(0, 1)
            write(samples.reshape(-1, channels)[: length - start * frame])

        yield append


def _samples_a_token(args: Namespace, feed: Aligned) -> tuple[int, int]:
    """The samples by which each token advances the input, and the samples in each row."""
    given, stated = feed.given, frames.stated_in(node_of(feed.layer).prose)
    if isinstance(given, Recording) and given.hop < given.frame:
        if (width := feed.layer.recurrence.out_width) != given.hop * given.channels:
            raise UsageError(
                f"cannot write {args.out}: at --hop {given.hop}, a row has to be that many new "
                f"samples of each channel, and it has {width} values"
            )
        return given.hop, given.hop
    if stated is None or args.frame not in (None, stated.taken):
        frame = given.frame if isinstance(given, Recording) else args.frame or 1
        return frame, frame
    if not stated.given or (stated.given > 1 and len(feed.layer.recurrence.outputs) > 1):
        raise UsageError(
            f"cannot write {args.out}: the rows are not the samples of one signal; write them as "
            ".npy, or pick one output of a graph with --output"
        )
    return stated
