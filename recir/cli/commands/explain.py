"""Describe a model's shapes, costs and schedule."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from recir.cli import options, output
from recir.cli.targets import one_target

USAGE = "NODE [options]"
EXAMPLES = """\
# Say what one token of a bundled cell costs, and how its loops are arranged.
recir explain gru
"""


def configure(parser: ArgumentParser) -> None:
    options.add_node(parser)
    options.add_compiler(parser, backend=False)
    options.add_json(parser)


def run(args: Namespace) -> int:
    from recir.api.explain import facts

    rec = one_target(args).compile()
    if args.json:
        output.print_json(facts(rec))
    else:
        print(rec.explain().rstrip("\n"))
    return 0
