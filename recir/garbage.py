"""Keeps Python's collector out of the compiler's long phases."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()  # one for each block that has turned the collector off


def _resume_in_child() -> None:
    """The thread that would have turned the collector on again does not exist in a child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector.

    The compiler makes 10^5 small objects that stay, and each search for cycles would walk them all
    again.
    """
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)
