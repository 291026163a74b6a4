"""From a JSON node to checked IR, or to diagnostics."""

from recir.frontends.language.built import check_built
from recir.frontends.language.checker import build, diagnose
from recir.frontends.language.fingerprint import fingerprint
from recir.frontends.language.sizes import infer_sizes, listed_names
from recir.frontends.language.slots import slot_diagnostics
from recir.frontends.language.source import fill_sizes, parse_json, read_json
from recir.frontends.language.warnings import stored_shape_warnings

__all__ = [
    "build",
    "check_built",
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
