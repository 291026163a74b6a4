"""The results as plain text, Markdown or JSON."""

import json
import platform
from dataclasses import asdict

from .ratios import CALL_COST, MEAN, speed_ups
from .timing import Case, Results
from .workloads import TOKENS

Rows = list[list[str]]  # the first is the header


def figure(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.{3 if microseconds < 1 else 2 if microseconds < 10 else 1}f}"


def _times(results: Results, tokens: int) -> Rows:
    times = results.microseconds
    ran = {case.peer for case in times if case.tokens == tokens}
    peers = [peer for peer in results.versions if peer in ran]
    return [["workload", *peers]] + [
        [name, *(figure(times.get(Case(name, peer, tokens))) for peer in peers)]
        for name in results.workloads
    ]


def _ratios(results: Results) -> Rows:
    table = speed_ups(results)
    return [["workload", *table]] + [
        [name, *(f"{ratios[name]:.2f}x" if name in ratios else "-" for ratios in table.values())]
        for name in [*results.workloads, MEAN]
    ]


def table_text(rows: Rows, markdown: bool) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    if markdown:
        rows = [rows[0], ["-" * widths[0], *("-" * (w - 1) + ":" for w in widths[1:])], *rows[1:]]
    padded = [[name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for name, *rest in rows]
    return "\n".join(f"| {' | '.join(row)} |" if markdown else "  ".join(row) for row in padded)


def _notes(results: Results) -> list[str]:
    versions = [f"Python {platform.python_version()}", *dict.fromkeys(results.versions.values())]
    pinned = "not pinned" if results.core is None else f"pinned to core {results.core}"
    load = "" if results.load is None else f", load average {results.load:.1f}"
    return [
        f"CPU: {results.cpu}; one thread, {pinned}{load}",
        f"Versions: {', '.join(versions)}",
        f"Largest relative error against float64: {results.largest_error:.1e}",
        *(f"Skipped {peer}: {reason}" for peer, reason in results.skipped.items()),
    ]


def as_text(results: Results, markdown: bool) -> str:
    tables = {
        "Step, microseconds per token:": _times(results, 1),
        f"Prefill of {TOKENS} tokens, microseconds per token:": _times(results, TOKENS),
        f"Speed-up of recir (above 1 is faster; means leave out {CALL_COST}):": _ratios(results),
    }
    sections = [
        f"{title}\n\n{table_text(rows, markdown)}" for title, rows in tables.items() if rows[0][1:]
    ]
    notes = "\n".join(f"- {note}" if markdown else note for note in _notes(results))
    return "\n\n".join([*sections, notes])


def as_json(results: Results) -> str:
    document = asdict(results)
    times = document.pop("microseconds")
    document["timings"] = [case._asdict() | {"us_per_token": t} for case, t in times.items()]
    document["speed_ups"] = speed_ups(results)
    return json.dumps(document, indent=1) + "\n"
