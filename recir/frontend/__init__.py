"""From a JSON node to checked IR, or to diagnostics."""

from recir.frontend.checker import build, diagnose
from recir.frontend.fingerprint import fingerprint
from recir.frontend.sizes import infer_sizes, listed_names
from recir.frontend.slots import slot_diagnostics
from recir.frontend.source import fill_sizes, parse_json, read_json
from recir.frontend.warnings import stored_shape_warnings

__all__ = [
    "build",
    "diagnose",
    "fill_sizes",
    "fingerprint",
    "infer_sizes",
    "listed_names",
    "parse_json",
    "read_json",
    "slot_diagnostics",
    "stored_shape_warnings",
]
