"""Run conformance cases, by default the bundled ones."""

from __future__ import annotations

import textwrap
from argparse import ArgumentParser, Namespace

from recir.cli import options, output
from recir.tools.conformance import Verdict, case_files, verdicts

USAGE = "[PATH ...] [options]"
EXAMPLES = """\
# Run the bundled cases that have "lstm" in their name, on the interpreter.
recir conformance -k lstm --backend reference
"""


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="a case file, a document, or a folder of them")
    add("-k", "--only", default="", metavar="TEXT", help="run the cases with TEXT in FILE:NAME")
    add("-q", "--quiet", action="store_true", help="leave out the cases that pass")
    options.add_compiler(parser, one_node=False)
    options.add_json(parser)


def run(args: Namespace) -> int:
    found = []
    for verdict in verdicts(case_files(args.paths), options.compile_options(args), args.only):
        found.append(verdict)
        if not args.json and not (args.quiet and verdict.status == "PASS"):
            _print(verdict)
    statuses: list[str] = [verdict.status for verdict in found]
    passed, failed, skipped = map(statuses.count, ("PASS", "FAIL", "SKIP"))
    if args.json:
        totals = {"passed": passed, "failed": failed, "skipped": skipped}
        output.print_json({**totals, "cases": [verdict._asdict() for verdict in found]})
    else:
        print(f"{passed} passed, {failed} failed, {skipped} skipped", flush=True)
    if not passed and not failed:
        output.note("error: no case ran")
    return int(failed > 0 or passed == 0)


def _print(verdict: Verdict) -> None:
    print(verdict.status, verdict.file + (f":{verdict.name}" if verdict.name else ""), flush=True)
    if verdict.detail:
        print(textwrap.indent(verdict.detail, " " * len("PASS ")), flush=True)
