"""Replacing a file so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from boltons.fileutils import atomic_save

from recir import inputs
from recir.errors import UsageError
from recir.formats.paths import expanded

# Inside `all_or_none`: each finished file's target, and the stack whose closing replaces it.
_held_back: ContextVar[list[tuple[Path, ExitStack]] | None] = ContextVar("held_back", default=None)


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` when the block ends without an error.

    A symlink is written through and an existing file keeps its permissions. A device or a pipe
    cannot be replaced, so it is written directly.
    """
    path = writable_path(path)
    inputs.refuse_to_replace(path)
    with _writing(path), ExitStack() as saving:
        if os.path.exists(path) and not os.path.isfile(path):
            yield saving.enter_context(open(path, "wb"))
            return
        target = Path(os.path.realpath(path))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        temporary = _temporary_beside(target)
        saving.callback(_sync_folder, target.parent)
        saving.callback(_remove, temporary)  # boltons leaves it behind if its own flush fails
        file = saving.enter_context(atomic_save(str(target), part_file=temporary.name))
        file.raw.name = str(temporary)  # for a library that writes by name
        yield file
        if (held := _held_back.get()) is not None:
            file.flush()
            held.append((target, saving.pop_all()))


@contextmanager
def all_or_none() -> Iterator[None]:
    """The files that `atomic_file` writes in this block take their places together at its end."""
    held: list[tuple[Path, ExitStack]] = []
    with ExitStack() as unfinished:
        token = _held_back.set(held)
        try:
            yield
        finally:
            _held_back.reset(token)
            for _, saving in held:
                unfinished.push(saving)
        _replace_all(held)


def writable_path(path: str | os.PathLike[str]) -> str:
    """The path with `~` filled in. Raises for anything that cannot name a file."""
    try:
        named = b"\0" not in os.fsencode(path)
    except (TypeError, UnicodeEncodeError):
        named = False
    if not named or not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a file to write, got {path!r:.60}")
    if not os.path.basename(path):
        raise UsageError(f"cannot write {os.fspath(path)!r}: the path has no file name")
    return expanded(path)


def _replace_all(held: list[tuple[Path, ExitStack]]) -> None:
    """A link to each old file lets a failure put back the ones that are already replaced."""
    placed = set()
    with ExitStack() as links, ExitStack() as undo:
        for target, saving in held:
            # Only now does it show whether the file system takes two spellings for one name.
            if inputs.identity(target) in placed:
                raise UsageError(f"{target} is given for two outputs")
            old, existed = _temporary_beside(target), os.path.exists(target)
            links.callback(_remove, old)
            with suppress(OSError):  # a new file, or a file system without links
                os.link(target, old)
            with _writing(target):
                saving.close()
            placed.add(inputs.identity(target))
            if not existed:
                undo.callback(_remove, target)
            elif old.exists():
                undo.callback(os.replace, old, target)
        undo.pop_all()


@contextmanager
def _writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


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
