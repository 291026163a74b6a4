"""A progress bar on stderr."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    label: str, total: float, shown: bool | None = None
) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the amount done. By default it shows on a terminal alone."""
    if not (sys.stderr.isatty() if shown is None else shown):
        yield lambda done: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    # No refresh thread: it would disturb what is being timed.
    bar = progress.Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(label, total=total)
    with bar:
        yield lambda done: bar.update(task, completed=done, refresh=True)
