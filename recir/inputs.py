"""Keeps track of the files that a command reads, so that none of its outputs replaces one."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from recir.errors import UsageError

File = str | os.PathLike[str] | int  # a path or a descriptor
Identity = tuple[int, int]

_names: ContextVar[dict[Identity, str] | None] = ContextVar("names", default=None)


@contextmanager
def protected() -> Iterator[None]:
    """Inside this block, `refuse_to_replace` raises for every file that was passed to `note`."""
    token = _names.set({})
    try:
        yield
    finally:
        _names.reset(token)


@contextmanager
def unnoted() -> Iterator[None]:
    """For a look at an output before it is replaced, which does not make that file an input."""
    with protected():
        yield


def note(file: File) -> None:
    """Records that a file is being read."""
    names = _names.get()
    if names is not None and (found := identity(file)):
        names.setdefault(found, "on stdin" if isinstance(file, int) else os.fspath(file))


def release(file: File) -> None:
    """Allows a file to be replaced, because the command is meant to update it."""
    if (names := _names.get()) and (found := identity(file)):
        names.pop(found, None)


def refuse_to_replace(path: str | os.PathLike[str]) -> None:
    if (names := _names.get()) and (found := identity(path)) and found in names:
        raise UsageError(
            f"cannot write {os.fspath(path)}: that would replace the input {names[found]}; "
            "give the output another name"
        )


def identity(file: File) -> Identity | None:
    """What all names and links of a regular file share. Anything else has no identity."""
    with suppress(OSError, ValueError):
        status = os.stat(file if isinstance(file, int) else os.path.expanduser(file))
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None
