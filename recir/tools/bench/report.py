"""Measurements as JSON and CSV, and their change from an earlier report."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from recir import cells
from recir._version import __version__
from recir.errors import UsageError
from recir.formats.paths import expanded
from recir.formats.text import spreadsheet_cell
from recir.frontends.language import read_json
from recir.tools.bench.measurement import Measurement
from recir.tools.bench.whole_model import ModelMeasurement

_FORMAT, _VERSION = "recir-bench", 1
_CHANGES = {"step_change": "step_median_us", "prefill_change": "prefill_us_per_token"}
_RATE_CHANGES = {"decode_change": "decode_tokens_per_s", "prefill_change": "prefill_tokens_per_s"}


def as_json(measurements: Sequence[Measurement], models: Sequence[ModelMeasurement]) -> str:
    report = {
        "format": _FORMAT,
        "version": _VERSION,
        "machine": {
            "recir": __version__,
            "numba": metadata.version("numba"),
            "python": platform.python_version(),
            "platform": platform.platform(),
            "cpus": os.cpu_count(),
        },
        "results": [dataclasses.asdict(measurement) for measurement in measurements],
    }
    if models:
        report["models"] = list(map(dataclasses.asdict, models))
    return json.dumps(report, indent=2) + "\n"


def as_csv(measurements: Sequence[Measurement], models: Sequence[ModelMeasurement]) -> str:
    """One row a measurement, with a `size_NAME` column for each size, and no profile."""
    rows = []
    for found in measurements:
        fields = dataclasses.asdict(found) | {"hazards": " ".join(found.hazards)}
        rows.append(
            {"name": found.name} | {f"size_{k}": v for k, v in found.sizes.items()} | fields
        )
    rows += map(dataclasses.asdict, models)
    rows = [
        {k: v for k, v in row.items() if k not in ("sizes", "index", "profile")} for row in rows
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({k: None for row in rows for k in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {k: spreadsheet_cell(v) if isinstance(v, str) else v for k, v in row.items()}
        for row in rows
    )
    return text.getvalue()


def read_report(path: str) -> dict[str, Any]:
    report = read_json(Path(expanded(path)))
    if not isinstance(report, dict) or report.get("format") != _FORMAT:
        raise UsageError(f"{path} is not a report of `recir bench --json`")
    if report.get("version") != _VERSION:
        raise UsageError(
            f"{path} has format version {report.get('version')!r}; this recir reads {_VERSION}"
        )
    report.setdefault("models", [])
    for group, figures in (("results", _CHANGES), ("models", _RATE_CHANGES)):
        found = report.get(group)
        if not isinstance(found, list) or not all(_has(each, figures.values()) for each in found):
            raise UsageError(f"{path} is damaged: each of its {group} needs positive times")
    return report


def compare(measurement: Measurement, earlier: Sequence[dict[str, Any]]) -> bool:
    """Fills in the change from the result with the same name, sizes and batch, if there is one."""
    options = _options(measurement.name, measurement.sizes)
    for old in earlier:
        same = all(old.get(key) == getattr(measurement, key) for key in ("name", "index", "batch"))
        if same and _options(old["name"], old.get("sizes")) == options:
            for change, time in _CHANGES.items():
                setattr(measurement, change, getattr(measurement, time) / old[time] - 1)
            return True
    return False


def compare_model(found: ModelMeasurement, earlier: Sequence[dict[str, Any]]) -> bool:
    for old in earlier:
        if all(
            old.get(key) == getattr(found, key)
            for key in ("name", "vocab", "applications", "batch")
        ):
            for change, rate in _RATE_CHANGES.items():
                setattr(found, change, old[rate] / getattr(found, rate) - 1)
            return True
    return False


def _options(name: str, sizes: Any) -> dict[str, Any]:
    """The options of a cell, which need not show in its indices."""
    defaults = cells.default_options(name) if name in cells.names() else {}
    given = sizes if isinstance(sizes, dict) else {}
    return {option: given.get(option, default) for option, default in defaults.items()}


def _has(result: Any, figures: Iterable[str]) -> bool:
    return isinstance(result, dict) and all(
        type(result.get(key)) in (int, float) and result[key] > 0 for key in figures
    )
