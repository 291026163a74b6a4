"""Report the faults of a node or a model, without compiling."""

from __future__ import annotations

import dataclasses
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from recir import documents
from recir.api.preconditions import weight_faults
from recir.cli import options, output
from recir.cli.files import Files
from recir.cli.sizing import sized
from recir.cli.sources import Source, open_source
from recir.cli.targets import refuse_node_options
from recir.documents.sources import open_model
from recir.documents.validation import validate
from recir.errors import Diagnostic, RecirError, SpecError
from recir.formats.tensors import fill, stored_names, weight_fault
from recir.frontends import language

USAGE = "NODE [NODE ...] [options]"
EXAMPLES = """\
# Save a bundled cell to edit, and check it. A warning fails the check too.
recir cells gru > my_cell.json
recir check my_cell.json --strict
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("nodes", nargs="+", metavar="NODE", help=options.NODE_HELP)
    options.add_sizes(parser)
    options.add_weights(parser)
    options.add_graph(parser)
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")
    parser.add_argument(
        "--recurrences",
        action="store_true",
        help="judge a document's recurrences alone, and not the whole model",
    )
    options.add_json(parser)


def run(args: Namespace) -> int:
    files = Files(args)
    reports = [_report(argument, args, files) for argument in args.nodes]
    if args.json:
        output.print_json(reports)
    else:
        for report in reports:
            _print(report)
    failed = (report["diagnostics"] if args.strict else not report["valid"] for report in reports)
    return int(any(failed))


def _report(argument: str, args: Namespace, files: Files) -> dict[str, Any]:
    note = None
    try:
        findings, note = _findings(open_source(argument, args), args, files)
    except SpecError as error:
        findings = [error.diagnostic]
    except RecirError as error:
        findings = [Diagnostic("error", None, None, None, None, str(error))]
    return {
        "node": argument,
        "valid": all(finding.severity != "error" for finding in findings),
        "note": note,
        "diagnostics": [dataclasses.asdict(finding) for finding in findings],
    }


def _findings(source: Source, args: Namespace, files: Files) -> tuple[list[Diagnostic], str | None]:
    """The findings, and the reason, if there is one, why recir would not run a whole model."""
    sizes = dict(args.set)
    if not source.is_document:
        return _node_findings(source, sizes, files), None
    refuse_node_options(sizes, files)
    if isinstance(source.content, Path) and documents.is_model_source(source.content):
        judgement = validate(open_model(source.content, files.weights))
        return judgement.errors, judgement.declined
    findings = documents.diagnose(source.content, files.weights)
    if args.recurrences or any(finding.severity == "error" for finding in findings):
        return findings, None
    judgement = validate(open_model(source.content, files.weights))
    if judgement.errors:
        return [
            *judgement.errors,
            *findings,
        ], "as a whole model; --recurrences judges its recurrences alone"
    return findings, judgement.declined


def _node_findings(source: Source, sizes: dict[str, int], files: Files) -> list[Diagnostic]:
    raw = sized(source, sizes, files)[0]
    findings = language.diagnose(raw)
    if files.weights is None or any(finding.severity == "error" for finding in findings):
        return findings
    node, number = language.build(raw), files.application
    stored = stored_names([weight.tensor for weight in node.weights], number, **files.naming)
    names = {weight: stored[fill(weight.tensor, number)] for weight in node.weights}
    faults = [weight_fault(weight, files.weights, name) for weight, name in names.items()]
    if any(faults):
        return [*filter(None, faults), *findings]
    refusals = weight_faults(raw, node, files.weights, stored, number)
    errors = [Diagnostic("error", None, None, None, None, message) for message in refusals]
    return [*errors, *findings]


def _print(report: dict[str, Any]) -> None:
    name, severities = report["node"], [found["severity"] for found in report["diagnostics"]]
    for found in report["diagnostics"]:
        output.note(f"{name}: {found['severity']}: {found['message']}")
    parts = ["ok" if report["valid"] else "refused"]
    parts += [output.counted(severities.count(kind), kind) for kind in dict.fromkeys(severities)]
    remark = f" ({report['note']})" if report["note"] else ""
    print(f"{name}: {', '.join(parts)}{remark}", flush=True)
