"""The standard streams, which may be closed, full, or a pipe that nobody reads any more."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TextIO

from recir import inputs
from recir.errors import UsageError
from recir.formats.text import printable


def stdin() -> IO[bytes]:
    if sys.stdin is None or sys.stdin.closed:
        raise UsageError("cannot read stdin: it is closed")
    with suppress(OSError):  # a stream in memory has no descriptor
        inputs.note(sys.stdin.fileno())
    return sys.stdin.buffer


@contextmanager
def guarded() -> Iterator[None]:
    """Inside, no escape code passes stdout, and remarks to a closed stderr are dropped."""
    before = sys.stdout, sys.stderr
    out, err = (None if stream is None or stream.closed else stream for stream in before)
    for stream in (out, err):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.stdout, sys.stderr = _Results(out), err or io.StringIO()
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before
        for stream in filter(None, (out, err)):
            _flush_or_discard(stream)


class _Results:
    """Stands in for stdout."""

    def __init__(self, stream: TextIO | None) -> None:
        self._closed, self._stream = stream is None, stream or io.StringIO()

    def write(self, text: str) -> int:
        if self._closed:
            raise UsageError("cannot write to stdout: it is closed")
        with _writing():
            self._stream.write(printable(text))
        return len(text)

    def flush(self) -> None:
        with _writing():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Windows reports a pipe without a reader as an invalid argument.
        if error.errno == errno.EPIPE or (error.errno == errno.EINVAL and sys.platform == "win32"):
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
        raise UsageError(f"cannot write to stdout: {error.strerror or error}") from error


def _flush_or_discard(stream: TextIO) -> None:
    """Python flushes once more as it exits, and would complain of what is still waiting."""
    try:
        stream.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
