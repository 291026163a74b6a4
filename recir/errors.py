"""What recir raises and reports."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

_on_command_line = ContextVar("on_command_line", default=False)


@dataclass(frozen=True)
class Diagnostic:
    """One finding about a node or a document.

    `message` is the whole text for a person. `section` and `rule` are None for a warning and for a
    limit, which break no rule.
    """

    severity: Literal["error", "warning"]
    section: str | None
    rule: int | str | None
    where: str | None
    column: int | None
    message: str

    def __str__(self) -> str:
        return self.message


class RecirError(Exception):
    """The base of every error that recir raises on purpose."""


class SpecError(RecirError, ValueError):
    """A broken rule of IR_SPEC. It has the fields of its `diagnostic`."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic.message)
        self.diagnostic = diagnostic
        self.severity = diagnostic.severity
        self.section = diagnostic.section
        self.rule = diagnostic.rule
        self.where = diagnostic.where
        self.column = diagnostic.column
        self.message = diagnostic.message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.diagnostic,)


class LimitError(RecirError):
    """A node that may be valid but is too large for recir."""


class CompilerError(RecirError):
    """A fault of recir's own, which a verifier or the kernel check has found."""


class CheckpointError(RecirError):
    """A checkpoint file that does not fit."""


class UsageError(RecirError, ValueError, TypeError):
    """An argument or a file that cannot be used, where no rule of IR_SPEC says so."""


class MissingExtraError(RecirError, ImportError):
    """An optional dependency that is not installed."""


class RecirWarning(UserWarning):
    """Something that works but is probably not what was meant."""


_SECTIONS: dict[int | str, str] = {
    2: "2.3",
    4: "3.5",
    5: "7.2",
    11: "6.1",
    13: "6.3",
    "17a": "3.7",
    18: "7.1",
    19: "7.2",
    25: "3.7",
    31: "6.10",
    32: "6.10",
    33: "6.10",
    34: "6.10",
    35: "3.2",
}


def violation(
    rule: int | str,
    text: str,
    where: str | None = None,
    column: int | None = None,
    *,
    section: str | None = None,
) -> Diagnostic:
    """The error for a broken rule, as `IR_SPEC 6.10 (rule 32): update[0], column 7: text`."""
    section = section or _SECTIONS[rule]
    message = f"IR_SPEC {section} (rule {rule}): {_place(where, column)}{text}"
    return Diagnostic("error", section, rule, where, column, message)


def caution(text: str, where: str | None = None, column: int | None = None) -> Diagnostic:
    """A warning, which never refuses a node."""
    return Diagnostic("warning", None, None, where, column, f"{_place(where, column)}{text}")


def warn(message: str) -> None:
    """Issues a `RecirWarning` at the line that called into recir."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "recir":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RecirWarning, stacklevel=level)


def worded(python: str, command_line: str) -> str:
    """The part of a message that depends on whether its reader writes Python or gives flags."""
    return command_line if _on_command_line.get() else python


@contextmanager
def on_command_line() -> Iterator[None]:
    """Inside this block, messages are `worded` for the command line."""
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)


def report_request() -> str:
    """What to say after a fault of recir's own."""
    evidence = worded(
        "`rec.node` and the output of `rec.explain()`",
        "the command, its model and the output of `recir explain` for it",
    )
    request = "This is a fault in recir: please report it to its maintainers"
    return f"{request}, with this message, {evidence}."


def reference_option() -> str:
    """How the reader chooses the reference backend."""
    return worded('backend="reference"', "--backend reference")


def missing_extra(package: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"this needs {package}, which is not installed: run `pip install {package}`, "
        f'or `pip install ".[{extra}]"` in a checkout of recir'
    )


def _place(where: str | None, column: int | None) -> str:
    if where is None:
        return ""
    return f"{where}: " if column is None else f"{where}, column {column}: "
