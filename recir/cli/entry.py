"""Picks the command, and turns what it raises into a message and an exit code."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from recir import inputs
from recir._version import __version__
from recir.cli import commands, output, streams
from recir.errors import RecirError
from recir.formats.text import printable

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit code."""
    with streams.guarded():
        try:
            code = _dispatch(argv)
            sys.stdout.flush()
            return code
        except KeyboardInterrupt:
            output.note("interrupted")
            return _INTERRUPTED
        except BrokenPipeError:
            return _BROKEN_PIPE
        except MemoryError as error:
            output.note(f"error: out of memory: {error}")
        except (RecirError, OSError) as error:
            output.note(f"error: {error}")
        return 1


def _dispatch(argv: Sequence[str] | None) -> int:
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    with output.plain_warnings(), inputs.protected():
        return args.run(args)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.color = False  # Python 3.14's escape codes would be spelt out like any others

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="recir",
        description="Compile and run streaming models: a recurrence, an ONNX graph, a model file.",
        epilog="Try `recir bench mamba1`, or `recir COMMAND --help`.",
    )
    parser.add_argument("--version", action="version", version=f"recir {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        about = module.__doc__
        command = subparsers.add_parser(found.name.rstrip("_"), help=about, description=about)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser
