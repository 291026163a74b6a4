"""Op, gradient, stored-type and digest cases. Each check returns what is wrong, or None."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from recir.api.arguments import whole_number
from recir.documents.digest import canonical
from recir.errors import UsageError
from recir.formats.gguf_file import dequantize
from recir.frontends import language
from recir.tools.conformance.compare import difference
from recir.tools.conformance.evaluation import (
    Evaluation,
    Options,
    evaluation_of,
)
from recir.tools.conformance.hex_tensors import decode, decode_all, members_of

_FORWARD_TOL, _GRADIENT_TOL = 1e-5, 1e-4

# What it is, its value, the expected value, the tolerance, and whether its rows are tokens.
Comparison = tuple[str, np.ndarray | None, np.ndarray, float | None, bool]


def op_fault(case: dict[str, Any], options: Options) -> str | None:
    return _first_fault(_op_comparisons(case, evaluation_of(case, options)))


def gradient_fault(case: dict[str, Any], options: Options) -> str | None:
    evaluation = evaluation_of(case, options)
    expected, tol = _expected(case), _tolerance(case, _GRADIENT_TOL)
    found = evaluation.gradients(case["out_grad"])
    inputs = {tensor.value for tensor in evaluation.layer.recurrence.inputs}
    return _first_fault(
        (f"the gradient of {name!r}", found.get(name), gradient, tol, name in inputs)
        for name, gradient in expected.items()
    )


def stored_type_fault(case: dict[str, Any]) -> str | None:
    rows, n = (whole_number(case.get(key), key, 0) for key in ("rows", "n"))
    found, expected = dequantized(case, rows * n), decode(case.get("expect"), "expect")
    return difference(found, expected.ravel(), None)


def dequantized(request: Mapping[str, Any], count: int) -> np.ndarray:
    """The values of the hex `bytes` of a `type`, by the code that reads a GGUF file."""
    name, digits = request.get("type"), request.get("bytes")
    if not isinstance(name, str) or not isinstance(digits, str):
        raise UsageError('"type" and "bytes" must be strings')
    try:
        raw = bytes.fromhex(digits)
    except ValueError as error:
        raise UsageError(f"bytes cannot be read: {error}") from None
    return dequantize(raw, name, count, "bytes")


def digest_fault(case: dict[str, Any]) -> str | None:
    found = digest_of(case)
    if "refused" in case:
        return None if "refused" in found else "the text has a digest, and the case expects none"
    if "refused" in found:
        return found["refused"]
    for key in ("canonical", "sha256"):
        if case.get(key, found[key]) != found[key]:
            return f"{key} is {found[key]!r:.200}, expected {case[key]!r:.200}"
    return None


def digest_of(request: Mapping[str, Any]) -> dict[str, str]:
    """The canonical form of a JSON `text` and its hash, or the reason why it has none."""
    text, keeps_prose = request.get("text"), request.get("prose", False)
    if not isinstance(text, str) or not isinstance(keeps_prose, bool):
        raise UsageError("text must be a string, and prose true or false")
    try:
        form = canonical(language.parse_json(text), keeps_prose)
    except ValueError as error:
        return {"refused": str(error)}
    return {"sha256": hashlib.sha256(form.encode()).hexdigest(), "canonical": form}


def _op_comparisons(case: dict[str, Any], evaluation: Evaluation) -> Iterator[Comparison]:
    tol = tolerance_of(case, "EXACT" if evaluation.exact else "ROUNDING")
    ran, stepped = evaluation.start(), evaluation.start()
    rows = evaluation.run(ran)
    outputs, final = _by_entry(evaluation.outputs(rows)), evaluation.slot_tensors(ran)
    for name, expected in _expected(case).items():
        yield f"output {name!r}", outputs.get(name, outputs.get(None)), expected, tol, True
    tensors = evaluation.for_slot(case.get("expect_state"), "expect_state")[1]
    for name, expected in decode_all(tensors, "expect_state").items():
        yield f"state {name!r}", final.get(name), expected, tol, False
    yield "decode against prefill", evaluation.run_by_steps(stepped), rows, None, True
    for name, values in evaluation.slot_tensors(stepped).items():
        yield f"state {name!r}, decode against prefill", values, final[name], None, False


def _first_fault(comparisons: Iterable[Comparison]) -> str | None:
    for what, got, expected, tol, per_token in comparisons:
        if got is None:
            return f"{what} is expected, and the node has none"
        if fault := difference(got, expected, tol, per_token and got.ndim == 2):
            return f"{what}: {fault}"
    return None


def _by_entry(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """The values, with a name such as `L[0]` for each entry of a list."""
    found = {name: value for name, value in values.items() if not isinstance(value, list)}
    lists = ((name, value) for name, value in values.items() if isinstance(value, list))
    return found | {f"{name}[{n}]": each for name, value in lists for n, each in enumerate(value)}


def _expected(case: dict[str, Any]) -> dict[str, np.ndarray]:
    expected = decode_all(_by_entry(members_of(case.get("expect"), "expect")), "expect")
    if not expected:
        raise UsageError("the case expects nothing")
    return expected


def tolerance_of(case: dict[str, Any], default_class: str) -> float | None:
    """A case's tolerance, or None for the class EXACT."""
    kind = case.get("class", default_class)
    if kind not in ("EXACT", "ROUNDING"):
        raise UsageError(f"class must be EXACT or ROUNDING, not {kind!r}")
    return None if kind == "EXACT" else _tolerance(case, _FORWARD_TOL)


def _tolerance(case: dict[str, Any], default: float) -> float:
    tol = case.get("tol", default)
    if type(tol) not in (int, float) or not 0 <= tol < math.inf:
        raise UsageError(f"tol must be a number from 0 up, not {tol!r}")
    return tol
