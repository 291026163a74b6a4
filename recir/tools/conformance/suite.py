"""Finds case files, tells the kinds of case apart, and gives each a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from recir import documents
from recir.errors import LimitError, RecirError, UsageError
from recir.formats.paths import expanded
from recir.frontends import language
from recir.resources import data_folder
from recir.tools.conformance import models, refusals, results
from recir.tools.conformance.evaluation import Options, Unsupported
from recir.tools.conformance.hex_tensors import members_of

# Returns what is wrong, or None.
_Judge = Callable[[], str | None]
_MANIFEST = "manifest.json"  # lists the files that a walk of its folder finds anyway


class Verdict(NamedTuple):
    status: Literal["PASS", "FAIL", "SKIP"]
    file: str
    name: str
    kind: str
    detail: str


def case_files(paths: Sequence[str]) -> dict[Path, str]:
    """The JSON files at or under `paths`, the bundled ones by default, and a label for each."""
    files: dict[Path, str] = {}
    for path in (Path(expanded(each)) for each in paths) if paths else [data_folder("spec_cases")]:
        if path.is_dir():
            found = sorted(file for file in path.rglob("*.json") if file.is_file())
            found = [file for file in found if file.name != _MANIFEST]
            files |= {file: file.relative_to(path).as_posix() for file in found}
        elif path.name == _MANIFEST:
            files |= {path.parent / name: name for name in _listed_in(path)}
        elif path.exists():
            files[path] = str(path)
        else:
            raise UsageError(f"there is no file or folder {path}")
    return files


def _listed_in(manifest: Path) -> list[str]:
    cases = members_of(language.read_json(manifest), str(manifest)).get("cases")
    if not isinstance(cases, list):
        raise UsageError(f'{manifest} must list its "cases"')
    names = (members_of(case, f"each case of {manifest}").get("file") for case in cases)
    return [name for name in names if isinstance(name, str) and name.endswith(".json")]


def verdicts(files: Mapping[Path, str], options: Options, only: str = "") -> Iterator[Verdict]:
    """Runs the cases of some files.

    `options` are those of `recir.compile`. `only` keeps the cases with it in `file:name`.
    """
    for path, label in files.items():
        try:
            raw = language.read_json(path)
        except RecirError as error:
            yield Verdict("FAIL", label, "", "file", str(error))
            continue
        for name, kind, judge in _cases(raw, path, options):
            if only in f"{label}:{name}":
                status, detail = _outcome(judge)
                yield Verdict(status, label, name, kind, detail)


def _cases(raw: Any, path: Path, options: Options) -> Iterator[tuple[str, str, _Judge]]:
    if isinstance(raw, dict) and raw.keys() & {"rule", "prompts", "steps"}:
        yield "", *_kind_of(raw, path, options)
    elif documents.is_document(raw):
        yield "", "document", partial(refusals.reason_to_refuse, None, raw)
    elif isinstance(raw, dict) and isinstance(cases := raw.get("cases", raw.get("vectors")), list):
        for number, case in enumerate(cases):
            name = case.get("name", number) if isinstance(case, dict) else number
            yield str(name), *_kind_of(case, path, options)
    else:
        yield "", "file", partial(_skip, "this is neither a case file nor a document")


def _kind_of(case: Any, path: Path, options: Options) -> tuple[str, _Judge]:
    keys, folder = case.keys() if isinstance(case, dict) else set(), path.parent
    if "rule" in keys and keys & {"doc", "text", "gguf"}:
        return "document refusal", partial(refusals.document_refusal_fault, case, folder)
    if keys >= {"model", "prompts"}:
        return "model", partial(models.model_fault, case, folder, options)
    if keys >= {"model", "steps"}:
        return "trace", partial(models.trace_fault, case, folder, options)
    if keys >= {"type", "bytes"}:
        return "stored type", partial(results.stored_type_fault, case)
    if "text" in keys and keys & {"sha256", "refused"}:
        return "digest", partial(results.digest_fault, case)
    if "node" not in keys:
        if keys & {"gguf", "ir"}:
            return "acceptance", partial(refusals.acceptance_fault, case, folder)
        return "unknown", partial(_skip, "recir does not know this kind of case")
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
