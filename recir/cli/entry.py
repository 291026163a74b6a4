"""Picks the command, and turns what it raises into a message and an exit code."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from recir._version import __version__
from recir.cli import output
from recir.cli.commands import (
    adapter,
    bench,
    cache,
    cells,
    check,
    conformance,
    emit,
    explain,
    run,
    tune,
)
from recir.errors import RecirError

_COMMANDS = (check, run, bench, explain, emit, tune, cells, conformance, adapter, cache)
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(argv)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        output.note("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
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
    with output.plain_warnings():
        return args.run(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="recir",
        description="Compile and run the recurrence op of the keramos model IR.",
        epilog="Try `recir bench mamba1`, or `recir COMMAND --help`.",
    )
    parser.add_argument("--version", action="version", version=f"recir {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name, about = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=about, description=about)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser
