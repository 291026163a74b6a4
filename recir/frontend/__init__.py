"""From a JSON node to checked IR, or to diagnostics."""

from recir.frontend.checker import build, diagnose
from recir.frontend.fingerprint import fingerprint
from recir.frontend.outline import fill_sizes
from recir.frontend.slots import slot_diagnostics
from recir.frontend.source import parse_json, read_json

__all__ = [
    "build",
    "diagnose",
    "fill_sizes",
    "fingerprint",
    "parse_json",
    "read_json",
    "slot_diagnostics",
]
