"""Picks the command, and turns what it raises into a message and an exit code."""

from __future__ import annotations

import _thread
import argparse
import importlib
import sys
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from recir import inputs
from recir._version import __version__
from recir.cli import commands, options, output, streams
from recir.errors import RecirError, on_command_line
from recir.formats.text import printable

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE
_REPEAT_AFTER = 0.05  # seconds, by which the finaliser has ended
# The modules of `commands`, with the main jobs first.
_COMMANDS = (
    *("run", "bench", "export", "generate", "import_", "check", "cells"),
    *("tune", "explain", "emit", "conformance", "adapter", "cache"),
)
_ABOUT = """\
Compile a streaming model into one fast, checked kernel, and run it, time it or
write it as C. A model is an ONNX graph, an amp capture, a language model, a
bundled cell, or a recurrence of your own.
"""
_EXAMPLES = """\
# Time a bundled cell, and then write it as C, with made-up weights.
recir bench gru
recir export gru --example -o build
# Show the options and examples of a command.
recir run --help
"""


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
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] in ([], ["help"]):
        words = [*words[1:2], "--help"]
    try:
        args, unknown = _parser().parse_known_args(words)
        if unknown:
            args.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    except SystemExit as stop:
        return int(stop.code or 0)
    with output.plain_warnings(), inputs.protected(), on_command_line(), _no_lost_interrupt():
        return args.run(args)


@contextmanager
def _no_lost_interrupt() -> Iterator[None]:
    """Repeats a Ctrl-C that Python drops because it came in a finaliser. A compile runs many."""
    usual = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            return usual(dropped)
        timer = threading.Timer(_REPEAT_AFTER, _thread.interrupt_main)
        cleanup.callback(timer.cancel)
        timer.start()

    with ExitStack() as cleanup:
        cleanup.callback(setattr, sys, "unraisablehook", usual)
        sys.unraisablehook = hook
        yield


class _Parser(argparse.ArgumentParser):
    def __init__(self, examples: str, **settings: Any) -> None:
        epilog = f"examples:\n{textwrap.indent(examples, '  ')}"
        super().__init__(
            epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter, **settings
        )
        self.color = False  # Python 3.14's escape codes would be spelt out like any others

    def error(self, message: str) -> NoReturn:
        super().error(printable(f"{message}\n`{self.prog} --help` has the options and examples."))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(_EXAMPLES, prog="recir", description=_ABOUT)
    parser.add_argument("--version", action="version", version=f"recir {__version__}")
    parser.set_defaults(**options.DEFAULTS)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        command = subparsers.add_parser(
            name.rstrip("_"),
            help=module.__doc__,
            description=module.__doc__,
            usage=f"%(prog)s {module.USAGE}",
            examples=module.EXAMPLES,
        )
        module.configure(command)
        command.set_defaults(run=module.run, parser=command)
    return parser
