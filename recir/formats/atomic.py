"""Replacing a file so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from recir.errors import UsageError
from recir.formats.paths import expanded

# Inside `all_or_none`: by target, the finished temporary file, or None while there is none.
_held_back: ContextVar[dict[Path, Path | None] | None] = ContextVar("held_back", default=None)


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` when the block ends without an error.

    A symlink is written through and an existing file keeps its permissions. A device or a pipe
    cannot be replaced, so it is written directly.
    """
    path = _writable_path(path)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as file:
                yield file
        else:
            with _replacing(Path(os.path.realpath(path))) as file:
                yield file
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def all_or_none(*paths: str | os.PathLike[str] | None) -> Iterator[None]:
    """What `atomic_file` writes to these paths takes its place only when the block has ended."""
    held: dict[Path, Path | None] = {
        Path(os.path.realpath(_writable_path(path))): None for path in paths if path is not None
    }
    token = _held_back.set(held)
    try:
        yield
        _replace_all({target: new for target, new in held.items() if new is not None})
    finally:
        _held_back.reset(token)
        for temporary in filter(None, held.values()):
            _remove(temporary)


def _writable_path(path: str | os.PathLike[str]) -> str:
    try:
        named = b"\0" not in os.fsencode(path)
    except (TypeError, UnicodeEncodeError):
        named = False
    if not named or not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a file to write, got {path!r:.60}")
    if not os.path.basename(path):
        raise UsageError(f"cannot write {os.fspath(path)!r}: the path has no file name")
    return expanded(path)


def _replace_all(written: dict[Path, Path]) -> None:
    """A link to each old file lets a failure put back the ones that are already replaced."""
    with ExitStack() as links, ExitStack() as undo:
        for target, temporary in written.items():
            old, existed = _temporary_beside(target), os.path.exists(target)
            links.callback(_remove, old)
            with suppress(OSError):  # a new file, or a file system without links
                os.link(target, old)
            try:
                os.replace(temporary, target)
            except OSError as error:
                raise UsageError(f"cannot write {target}: {error.strerror or error}") from error
            if not existed:
                undo.callback(_remove, target)
            elif old.exists():
                undo.callback(os.replace, old, target)
        undo.pop_all()
    for folder in {target.parent for target in written}:
        _sync_folder(folder)


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    temporary, held = _temporary_beside(target), _held_back.get() or {}
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):  # a new file, or a file system without modes
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target in held:
            held[target] = temporary
        else:
            os.replace(temporary, target)
            _sync_folder(target.parent)
    finally:
        if held.get(target) != temporary:
            _remove(temporary)


def _temporary_beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _sync_folder(folder: Path) -> None:
    """Makes the rename outlast a power cut, on systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
