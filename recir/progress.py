"""Shows on stderr how a long job is going, by default only on a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from recir.api.arguments import flag


def is_shown(progress: Any = None) -> bool:
    """Whether to show progress, for a `progress` argument that is True, False or None."""
    if progress is None:
        return sys.stderr is not None and sys.stderr.isatty()
    return flag(progress, "progress")


@contextmanager
def status(text: str, shown: bool | None = None) -> Iterator[None]:
    """Shows a spinner, the text and the time so far, for work of unknown length."""
    if not is_shown(shown):
        yield
        return
    from rich import progress

    with _display(progress.SpinnerColumn(), text, progress.TimeElapsedColumn()) as line:
        line.add_task(text)
        yield


@contextmanager
def progress_bar(
    label: str, total: float, shown: bool | None = None
) -> Iterator[Callable[[float], None]]:
    """Shows a bar, and yields a function that takes the amount done."""
    if not is_shown(shown):
        yield lambda done: None
        return
    from rich import progress

    bar = _display(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        auto_refresh=False,  # a thread that redraws the bar would disturb what is being timed
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(label, total=total)
    with bar:
        yield lambda done: bar.update(task, completed=done, refresh=True)


def _display(*columns: Any, auto_refresh: bool = True, redirect_stdout: bool = False) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(
        *columns,
        console=console,
        transient=console.is_terminal,
        auto_refresh=auto_refresh,
        redirect_stdout=redirect_stdout,
    )
