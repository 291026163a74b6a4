"""Results go to stdout and remarks to stderr. No text is ever read as markup."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from recir import inputs
from recir.errors import RecirWarning, UsageError
from recir.formats.atomic import writable_path
from recir.formats.text import printable

_UNLIMITED_WIDTH = 10_000


def note(text: str) -> None:
    with suppress(OSError):  # a remark that cannot be made is no reason to stop
        print(printable(text), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], words: Collection[int] = (0,)
) -> None:
    """The columns in `words` are set to the left and may wrap; the others hold numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, header in enumerate(headers):
        table.add_column(
            Text(printable(header)), justify="left" if column in words else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(Text, map(printable, row)))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH, color_system=None)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows each warning once, without Python's file name and source line."""
    shown = set()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            note(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", RecirWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def check_destinations(*paths: str | None) -> None:
    """Refuses before the work what would fail after it. Call it once the inputs are open."""
    named = [writable_path(path) for path in paths if path is not None]
    given = [Path(os.path.realpath(path)) for path in named]
    files = [inputs.identity(path) or path for path in given]
    for name, path, file in zip(named, given, files, strict=True):
        inputs.refuse_to_replace(name)
        if files.count(file) > 1:
            raise UsageError(f"{path} is given for two outputs")
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}: permission denied")


def settings(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def figure(value: float) -> str:
    """Three significant digits, and no exponent for a large number."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
