"""Refusals and acceptances. Each function returns what is wrong, or None."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from recir.documents.sources import ModelSource, model_in
from recir.documents.validation import validate
from recir.errors import Diagnostic, LimitError, SpecError, UsageError
from recir.formats.gguf_file import GgufSource
from recir.formats.source import TensorSource
from recir.formats.tensors import open_tensors
from recir.frontends import language
from recir.tools.conformance.evaluation import Unsupported
from recir.tools.conformance.paths import beside, needed

_PINNED = ("rule", "section", "where", "column")
_NEED_TENSORS = (24, 25, 27, 30, 34, 37, 39, 40, 41, 42, 44)
_NOT_WHOLLY_JUDGED = (29, 38)  # a sidecar file, and llama.cpp's graphs


def is_document_refusal(raw: Any) -> bool:
    return isinstance(raw, dict) and "rule" in raw and ("doc" in raw or "text" in raw)


def refused_document(case: dict[str, Any]) -> Any:
    """The JSON that a document refusal holds. Its text may break rule 35."""
    if "doc" in case:
        return case["doc"]
    if not isinstance(case["text"], str):
        raise UsageError("text must be a string")
    return language.parse_json(case["text"])


def node_refusal_fault(case: dict[str, Any]) -> str | None:
    errors = _errors(language.diagnose(case.get("node"), strict=True))
    if not errors and "slot" in case:
        errors = language.slot_diagnostics(language.build(case["node"]), case["slot"])
    return _mismatch(case, errors)


def document_refusal_fault(case: dict[str, Any], folder: Path) -> str | None:
    """Why a case that expects a refusal fails, or None if it passes.

    Without `doc` and `text`, the GGUF file is at fault.
    """
    gguf, holds_document = beside(case.get("gguf"), folder), is_document_refusal(case)
    if gguf is None and not holds_document:
        raise Unsupported(f"{case.get('gguf')} is not here")
    try:
        document = refused_document(case) if holds_document else None
        file = None if gguf is None else open_tensors(gguf)
        judgement = validate(ModelSource(document if holds_document else _embedded(file), file))
    except SpecError as error:
        return _mismatch(case, [error.diagnostic])
    if any(_mismatch(case, [error]) is None for error in judgement.errors):
        return None
    if case["rule"] in _NEED_TENSORS and case.get("gguf") and gguf is None:
        raise Unsupported(f"rule {case['rule']} needs {case['gguf']}, which is not here")
    if case["rule"] in _NOT_WHOLLY_JUDGED:
        raise Unsupported(f"recir does not judge all of rule {case['rule']}")
    if judgement.declined is not None:
        raise Unsupported(judgement.declined)
    for limit in (error for error in judgement.errors if error.rule is None):
        raise Unsupported(limit.message)
    return _mismatch(case, judgement.errors)


def acceptance_fault(case: dict[str, Any], folder: Path) -> str | None:
    return reason_to_refuse(needed(case.get("gguf"), folder), needed(case.get("ir"), folder))


def reason_to_refuse(gguf: Path | None, ir: Any) -> str | None:
    """The first broken rule of a model, or None if all of it has been judged. `ir` is a path or a
    document, and takes the place of the embedded one.
    """
    if gguf is None and ir is None:
        raise UsageError("check needs the path of a gguf or an ir file")
    for path in (gguf, ir):
        if isinstance(path, Path) and not os.path.isfile(path):
            raise UsageError(f"there is no file {path}")
    try:
        file = None if gguf is None else open_tensors(gguf)
        validate(
            ModelSource(_embedded(file) if ir is None else language.read_json(ir), file)
        ).runnable()
    except LimitError:
        raise
    except (SpecError, UsageError) as error:
        return str(error)
    return None


def _embedded(file: TensorSource | None) -> Any:
    assert file is not None
    if isinstance(file, GgufSource) and file.document is None:
        raise Unsupported(f"{file.label} has no document")
    return model_in(file).document


def _errors(findings: list[Diagnostic]) -> list[Diagnostic]:
    return [finding for finding in findings if finding.severity == "error"]


def _mismatch(case: dict[str, Any], errors: list[Diagnostic]) -> str | None:
    if not errors:
        return f"accepted, expected a refusal under rule {case['rule']}"
    for key in _PINNED:
        found = getattr(errors[0], key)
        if case.get(key) is not None and str(case[key]) != str(found):
            return f"{key} is {found}, expected {case[key]}: {errors[0].message}"
    return None
