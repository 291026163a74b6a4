"""Report every fault and warning of nodes and documents, without compiling."""

from __future__ import annotations

import dataclasses
from argparse import ArgumentParser, Namespace
from typing import Any

from recir import documents, frontend
from recir.cli import options, output
from recir.cli.files import Files
from recir.cli.sizing import sized
from recir.cli.sources import Source, open_source
from recir.cli.targets import refuse_node_options
from recir.errors import Diagnostic, RecirError, SpecError
from recir.formats.tensors import fill, stored_names, weight_fault

_DOCUMENT_NOTE = "only recurrences are checked; other ops are neither run nor judged"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("nodes", nargs="+", metavar="NODE", help=options.NODE_HELP)
    options.add_sizes(parser)
    options.add_weights(parser)
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")
    options.add_json(parser)


def run(args: Namespace) -> int:
    files = Files(args)
    reports = [_report(argument, dict(args.set), files) for argument in args.nodes]
    if args.json:
        output.print_json(reports)
    else:
        for report in reports:
            _print(report)
    failed = (report["diagnostics"] if args.strict else not report["valid"] for report in reports)
    return int(any(failed))


def _report(argument: str, sizes: dict[str, int], files: Files) -> dict[str, Any]:
    source = None
    try:
        source = open_source(argument)
        findings = _findings(source, sizes, files)
    except SpecError as error:
        findings = [error.diagnostic]
    except RecirError as error:
        findings = [Diagnostic("error", None, None, None, None, str(error))]
    return {
        "node": argument,
        "valid": all(finding.severity != "error" for finding in findings),
        "note": _DOCUMENT_NOTE if source is not None and source.is_document else None,
        "diagnostics": [dataclasses.asdict(finding) for finding in findings],
    }


def _findings(source: Source, sizes: dict[str, int], files: Files) -> list[Diagnostic]:
    if source.is_document:
        refuse_node_options(sizes, files)
        return documents.diagnose(source.content, files.weights)
    raw = sized(source, sizes, files)[0]
    findings = frontend.diagnose(raw)
    if files.weights is None or any(finding.severity == "error" for finding in findings):
        return findings
    node, number = frontend.build(raw), files.application
    stored = stored_names([weight.tensor for weight in node.weights], number, **files.naming)
    names = {weight: stored[fill(weight.tensor, number)] for weight in node.weights}
    faults = [weight_fault(weight, files.weights, name) for weight, name in names.items()]
    if any(faults):
        return [*filter(None, faults), *findings]
    shapes = {weight.name: files.weights.shape(name) for weight, name in names.items()}
    return findings + frontend.stored_shape_warnings(node, shapes, raw)


def _print(report: dict[str, Any]) -> None:
    name, severities = report["node"], [found["severity"] for found in report["diagnostics"]]
    for found in report["diagnostics"]:
        output.note(f"{name}: {found['severity']}: {found['message']}")
    parts = ["ok" if report["valid"] else "refused"]
    parts += [output.counted(severities.count(kind), kind) for kind in dict.fromkeys(severities)]
    remark = f" ({report['note']})" if report["note"] else ""
    print(f"{name}: {', '.join(parts)}{remark}", flush=True)
