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
from recir.ir import Node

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
        help="check a document's recurrences alone, and not the whole model",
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
        findings = [_error(str(error))]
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
    if source.is_checkpoint:  # of a language model
        documents.load_model(source.content, files.weights, progress=False, backend="reference")
        return [], None
    if isinstance(source.content, Path) and documents.is_model_source(source.content):
        judgement = validate(open_model(source.content, files.weights))
        return judgement.errors, judgement.declined
    findings = documents.diagnose(source.content, files.weights)
    if args.recurrences or any(finding.severity == "error" for finding in findings):
        return findings, None
    judgement = validate(open_model(source.content, files.weights))
    if judgement.errors:
        note = "as a whole model; --recurrences checks its recurrences alone"
        return [*judgement.errors, *findings], note
    return findings, judgement.declined


def _node_findings(source: Source, sizes: dict[str, int], files: Files) -> list[Diagnostic]:
    given = sized(source, sizes, files)[0]
    if isinstance(given, Node):
        language.check_built(given)
        return _weight_findings(given, files)
    findings = language.diagnose(given)
    if files.weights is None or any(finding.severity == "error" for finding in findings):
        return findings
    return [*_weight_findings(language.build(given), files), *findings]


def _weight_findings(node: Node, files: Files) -> list[Diagnostic]:
    """The faults for which `bind` would refuse the tensors of `--weights`."""
    if files.weights is None:
        return []
    number = files.application
    stored = stored_names([weight.tensor for weight in node.weights], number, **files.naming)
    faults = [weight_fault(w, files.weights, stored[fill(w.tensor, number)]) for w in node.weights]
    if any(faults):
        return list(filter(None, faults))
    return list(map(_error, weight_faults(node.prose, node, files.weights, stored, number)))


def _error(message: str) -> Diagnostic:
    return Diagnostic("error", None, None, None, None, message)


def _print(report: dict[str, Any]) -> None:
    name, severities = report["node"], [found["severity"] for found in report["diagnostics"]]
    for found in report["diagnostics"]:
        output.note(f"{name}: {found['severity']}: {found['message']}")
    parts = ["ok" if report["valid"] else "refused"]
    parts += [output.counted(severities.count(kind), kind) for kind in dict.fromkeys(severities)]
    remark = f" ({report['note']})" if report["note"] else ""
    print(f"{name}: {', '.join(parts)}{remark}", flush=True)
