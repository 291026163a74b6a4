"""Refusals of nodes and of documents. Each function returns what is wrong, or None."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from recir import documents, frontend
from recir.conformance.evaluation import Unsupported
from recir.errors import Diagnostic, SpecError, UsageError

_PINNED = ("rule", "section", "where", "column")


def is_document_refusal(raw: Any) -> bool:
    return isinstance(raw, dict) and "rule" in raw and ("doc" in raw or "text" in raw)


def refused_document(case: dict[str, Any]) -> Any:
    """The JSON that a document refusal holds. Its text may break rule 35."""
    if "doc" in case:
        return case["doc"]
    if not isinstance(case["text"], str):
        raise UsageError("text must be a string")
    return frontend.parse_json(case["text"])


def node_refusal_fault(case: dict[str, Any]) -> str | None:
    errors = _errors(frontend.diagnose(case.get("node")))
    if not errors and "slot" in case:
        errors = frontend.slot_diagnostics(frontend.build(case["node"]), case["slot"])
    return _mismatch(case, errors)


def document_refusal_fault(case: dict[str, Any], folder: Path) -> str | None:
    gguf = _beside(case.get("gguf"), folder)
    try:
        raw = refused_document(case)
        if not documents.is_document(raw):
            raise Unsupported("it holds no model document")
        errors = _errors(documents.diagnose(raw, gguf))
    except SpecError as error:
        errors = [error.diagnostic]
    fault = _mismatch(case, errors)
    if fault is None or (errors and errors[0].rule is not None):
        return fault
    if errors:
        raise Unsupported(errors[0].message)
    if case["rule"] in (25, 34) and case.get("gguf") and gguf is None:
        raise Unsupported(f"rule {case['rule']} needs {case['gguf']}, which is not here")
    if case["rule"] in (2, 18, 35) or case.get("section") == "6.10":
        return fault
    raise Unsupported(f"its recurrences keep rule {case['rule']}, and other ops are not judged")


def document_fault(raw: dict[str, Any]) -> str | None:
    """A document on its own is expected to load."""
    errors = _errors(documents.diagnose(raw))
    if errors:
        return errors[0].message
    if not documents.load(raw, backend="reference"):
        raise Unsupported("the document has no recurrence, and other ops are not judged")
    return None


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


def _beside(name: Any, folder: Path) -> Path | None:
    """A case names its GGUF file from its own folder or from one above, such as the suite's."""
    if not isinstance(name, str):
        return None
    folder = folder.resolve()
    return next((f / name for f in (folder, *folder.parents) if (f / name).is_file()), None)
