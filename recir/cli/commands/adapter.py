"""Answer the keramos conformance runner on stdin and stdout."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from recir.cli import options, streams
from recir.tools.adapter import serve

USAGE = "[options]"
EXAMPLES = """\
# Send one request by hand. The runner takes --adapter cmd:"recir adapter".
echo '{"id": 1, "method": "hello"}' | recir adapter
"""


def configure(parser: ArgumentParser) -> None:
    options.add_compiler(parser, one_node=False)


def run(args: Namespace) -> int:
    replies = sys.stdout
    # A stray print, such as one of numba's debug dumps, would break the protocol.
    with redirect_stdout(sys.stderr):
        serve(streams.stdin(), replies, options.compile_options(args))
    return 0
