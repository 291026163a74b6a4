"""Print the generated numba source."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from recir.cli import options
from recir.cli.targets import one_target
from recir.formats.atomic import atomic_file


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
    source = one_target(args).compile().source(args.kernel, after=args.after).rstrip("\n")
    if args.out is None:
        print(source)
    else:
        with atomic_file(args.out) as file:
            file.write(f"{source}\n".encode())
    return 0
