"""Op cases and gradient cases. Each function returns what is wrong, or None."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from recir.conformance.compare import difference
from recir.conformance.evaluation import Evaluation
from recir.conformance.hex_tensors import decode_all
from recir.errors import UsageError

_FORWARD_TOL, _GRADIENT_TOL = 1e-5, 1e-4

# What it is, its value, the expected value, the tolerance, and whether its rows are tokens.
_Comparison = tuple[str, np.ndarray | None, np.ndarray, float | None, bool]


def op_fault(case: dict[str, Any], options: Mapping[str, Any]) -> str | None:
    return _first_fault(_op_comparisons(case, Evaluation(case, options)))


def gradient_fault(case: dict[str, Any], options: Mapping[str, Any]) -> str | None:
    evaluation = Evaluation(case, options)
    expected, tol = _expected(case), _tolerance(case, _GRADIENT_TOL)
    found = evaluation.gradients(case["out_grad"])
    inputs = {tensor.value for tensor in evaluation.node.inputs}
    return _first_fault(
        (f"the gradient of {name!r}", found.get(name), gradient, tol, name in inputs)
        for name, gradient in expected.items()
    )


def _op_comparisons(case: dict[str, Any], evaluation: Evaluation) -> Iterator[_Comparison]:
    node, layer = evaluation.node, evaluation.layer
    kind = case.get("class", "ROUNDING" if node.rounding_cause else "EXACT")
    if kind not in ("EXACT", "ROUNDING"):
        raise UsageError(f"class must be EXACT or ROUNDING, not {kind!r}")
    tol = None if kind == "EXACT" else _tolerance(case, _FORWARD_TOL)
    ran, stepped = layer.init(), layer.init()
    rows = evaluation.run(ran)
    final = ran.to_dict()
    for name, expected in _expected(case).items():
        yield f"output {name!r}", rows if node.out in (name, None) else None, expected, tol, True
    tensors = evaluation.for_slot(case.get("expect_state"), "expect_state")[1]
    for name, expected in decode_all(tensors, "expect_state").items():
        yield f"state {name!r}", final.get(name), expected, tol, False
    yield "decode against prefill", evaluation.run_by_steps(stepped), rows, None, True
    for name, values in stepped.to_dict().items():
        yield f"state {name!r}, decode against prefill", values, final[name], None, False


def _first_fault(comparisons: Iterator[_Comparison]) -> str | None:
    for what, got, expected, tol, per_token in comparisons:
        if got is None:
            return f"{what} is expected, and the node has none"
        if fault := difference(got, expected, tol, per_token and got.ndim == 2):
            return f"{what}: {fault}"
    return None


def _expected(case: dict[str, Any]) -> dict[str, np.ndarray]:
    expected = decode_all(case.get("expect"), "expect")
    if not expected:
        raise UsageError("the case expects nothing")
    return expected


def _tolerance(case: dict[str, Any], default: float) -> float:
    tol = case.get("tol", default)
    if type(tol) not in (int, float) or not 0 <= tol < math.inf:
        raise UsageError(f"tol must be a number from 0 up, not {tol!r}")
    return tol
