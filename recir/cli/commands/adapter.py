"""Answer the keramos conformance runner, in JSON Lines on stdin and stdout."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from recir.cli import options, streams
from recir.tools.adapter import serve


def configure(parser: ArgumentParser) -> None:
    options.add_compiler(parser, tailored=False)


def run(args: Namespace) -> int:
    replies = sys.stdout
    # A stray print, such as one of numba's debug dumps, would break the protocol.
    with redirect_stdout(sys.stderr):
        serve(streams.stdin(), replies, options.compile_options(args))
    return 0
