"""Keeps Python's collector out of the compiler's long phases."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """They make 10^5 small objects that stay; each search for cycles would walk them all again."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
