"""Finds case files, tells the kinds of case apart, and gives each a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from recir import documents, frontend
from recir.conformance import refusals, results
from recir.conformance.evaluation import Unsupported
from recir.errors import LimitError, RecirError, UsageError
from recir.resources import data_folder

# Returns what is wrong, or None.
_Judge = Callable[[], str | None]


class Verdict(NamedTuple):
    status: Literal["PASS", "FAIL", "SKIP"]
    file: str
    name: str
    kind: str
    detail: str


def case_files(paths: Sequence[str]) -> dict[Path, str]:
    """The JSON files at or under `paths`, the bundled ones by default, and a label for each."""
    files: dict[Path, str] = {}
    for path in map(Path, paths) if paths else [data_folder("spec_cases")]:
        if path.is_dir():
            found = sorted(file for file in path.rglob("*.json") if file.is_file())
            files |= {file: file.relative_to(path).as_posix() for file in found}
        elif path.exists():
            files[path] = str(path)
        else:
            raise UsageError(f"there is no file or folder {path}")
    return files


def verdicts(
    files: Mapping[Path, str], options: Mapping[str, Any], only: str = ""
) -> Iterator[Verdict]:
    """`options` are those of `recir.compile`. `only` keeps the cases with it in `file:name`."""
    for path, label in files.items():
        try:
            raw = frontend.read_json(path)
        except RecirError as error:
            yield Verdict("FAIL", label, "", "file", str(error))
            continue
        for name, kind, judge in _cases(raw, path, options):
            if only in f"{label}:{name}":
                status, detail = _outcome(judge)
                yield Verdict(status, label, name, kind, detail)


def _cases(raw: Any, path: Path, options: Mapping[str, Any]) -> Iterator[tuple[str, str, _Judge]]:
    if refusals.is_document_refusal(raw):
        yield "", *_kind_of(raw, path, options)
    elif documents.is_document(raw):
        yield "", "document", partial(refusals.document_fault, raw)
    elif isinstance(raw, dict) and isinstance(raw.get("cases"), list):
        for number, case in enumerate(raw["cases"]):
            name = case.get("name", number) if isinstance(case, dict) else number
            yield str(name), *_kind_of(case, path, options)
    else:
        yield "", "file", partial(_skip, "this is neither a case file nor a document")


def _kind_of(case: Any, path: Path, options: Mapping[str, Any]) -> tuple[str, _Judge]:
    if refusals.is_document_refusal(case):
        return "document refusal", partial(refusals.document_refusal_fault, case, path.parent)
    if not isinstance(case, dict) or "node" not in case:
        return "unknown", partial(_skip, "the case has no node")
    if "rule" in case:
        return "node refusal", partial(refusals.node_refusal_fault, case)
    if "out_grad" in case:
        return "gradient", partial(results.gradient_fault, case, options)
    return "op", partial(results.op_fault, case, options)


def _outcome(judge: _Judge) -> tuple[Literal["PASS", "FAIL", "SKIP"], str]:
    try:
        fault = judge()
    except (Unsupported, LimitError) as reason:
        return "SKIP", str(reason)
    except RecirError as error:
        fault = str(error)
    return ("PASS", "") if fault is None else ("FAIL", fault)


def _skip(reason: str) -> None:
    raise Unsupported(reason)
