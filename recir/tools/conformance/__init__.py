"""Runs case files against a backend."""

from recir.tools.conformance.suite import Verdict, case_files, verdicts

__all__ = ["Verdict", "case_files", "verdicts"]
