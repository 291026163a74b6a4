"""Says on stderr what a long wait is for."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recir.api.arguments import flag


def is_shown(progress: Any = None) -> bool:
    """On a terminal, unless the caller says."""
    if progress is None:
        return sys.stderr is not None and sys.stderr.isatty()
    return flag(progress, "progress")


@contextmanager
def status(text: str, shown: bool) -> Iterator[None]:
    """On a terminal it is a line with the time so far, which goes away afterwards."""
    if not shown:
        yield
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.SpinnerColumn(), text, progress.TimeElapsedColumn()
    options = {"transient": console.is_terminal, "redirect_stdout": False}
    with progress.Progress(*columns, console=console, **options) as line:  # type: ignore[arg-type]
        line.add_task(text)
        yield
