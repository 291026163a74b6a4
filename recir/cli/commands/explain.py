"""Describe a model's shapes, costs and schedule."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace

from recir.cli import options
from recir.cli.targets import one_target
from recir.progress import status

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
    with status("Planning the model"):
        text = json.dumps(facts(rec), indent=2) if args.json else rec.explain()
    print(text.rstrip("\n"))
    return 0
