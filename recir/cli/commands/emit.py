"""Print the generated numba source, or the result of a pass."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from recir.cli import options
from recir.cli.targets import one_target
from recir.formats.atomic import atomic_file
from recir.progress import status

USAGE = "NODE [options]"
EXAMPLES = """\
# Print the kernel that takes one token.
recir emit ema --kernel step
# Print the kernel for many tokens, as the fusion pass leaves its loops.
recir emit ema --kernel run --after fusion
"""


def configure(parser: ArgumentParser) -> None:
    options.add_node(parser)
    parser.add_argument(
        "--kernel",
        metavar="NAME",
        help="init, prepare, step, run, advance, picked, batch, buffers or backward "
        "(default: the first four)",
    )
    parser.add_argument(
        "--after",
        metavar="PASS",
        help="print the kernel, by default the step, as this pass leaves it",
    )
    parser.add_argument("-o", "--out", metavar="FILE", help="write to a file instead")
    options.add_compiler(parser, backend=False)


def run(args: Namespace) -> int:
    rec = one_target(args).compile()
    with status("Planning the model"):
        source = rec.source(args.kernel, after=args.after).rstrip("\n")
    if args.out is None:
        print(source)
    else:
        with atomic_file(args.out) as file:
            file.write(f"{source}\n".encode())
    return 0
