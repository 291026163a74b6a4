"""Paths as a user writes them."""

from __future__ import annotations

import os


def expanded(path: str | os.PathLike[str]) -> str:
    """The path with a leading `~` or `~user` filled in, as a shell would."""
    try:
        return os.path.expanduser(path)
    except ValueError:  # a NUL in the user's name; opening the path reports it
        return os.fspath(path)
