"""What a node says that its tensors must be like, under its prose key `_preconditions`.

The key is prose, so it never refuses a node: an entry that cannot be read is passed over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from recir import ir
from recir.formats.leftovers import leftovers
from recir.formats.source import TensorSource
from recir.formats.tensors import fill
from recir.frontend.warnings import QUIET_KEY

KEY = "_preconditions"

_LARGEST_MATRIX = 512  # the time to find eigenvalues grows with the cube
_MOST_WORK = 2**28
_SQUARINGS = 8
_ROUNDING = 2.0**-24
_SLACK = 1e-5  # for a matrix or a pole that is meant to lie on the boundary


def weight_warnings(
    raw: Mapping[str, Any],
    node: ir.Node,
    source: TensorSource,
    stored: Mapping[str, str],
    application: int,
) -> list[str]:
    """What `bind` warns of besides shapes. `stored` is the result of `stored_names`."""
    names = {weight.tensor: stored[fill(weight.tensor, application)] for weight in node.weights}
    unused = None if raw.get(QUIET_KEY) is True else leftovers(names, source.names)
    found = [] if unused is None else [unused]
    for weight in node.weights:
        if entries := _entries(raw, weight):
            name = names[weight.tensor]
            values = source.read(name).reshape(weight.shape)
            found += _breaches(f"the tensor {name!r}", weight, values, entries)
    return found


def input_warnings(raw: Mapping[str, Any], tensor: ir.Input, rows: np.ndarray) -> list[str]:
    """The same for an input's rows, for a caller that can spare a pass over them."""
    return list(_breaches(f"the input {tensor.value!r}", tensor, rows, _entries(raw, tensor)))


def _entries(raw: Mapping[str, Any], tensor: ir.Tensor) -> list[dict[str, Any]]:
    entries, quiet = raw.get(KEY), raw.get(QUIET_KEY)
    silenced = quiet is True or tensor.name in (quiet if isinstance(quiet, list) else [quiet])
    if silenced or not isinstance(entries, list):
        return []
    return [
        entry for entry in entries if isinstance(entry, dict) and entry.get("of") == tensor.name
    ]


def _breaches(
    what: str, tensor: ir.Tensor, values: np.ndarray, entries: list[dict[str, Any]]
) -> Iterator[str]:
    """The first alone, since the later ones tend to follow from it."""
    for entry in entries:
        try:
            part = values[tuple(slice(*ends) for ends in entry.get("part", ()))]
            with np.errstate(all="ignore"):
                fault = _CHECKS[entry["check"]](part, **entry.get("with", {}))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            continue
        if fault is not None:
            yield (
                f"{what} {fault}; {entry.get('advice', 'the node does not expect that')} "
                f'(if that is meant, list "{tensor.name}" in "{QUIET_KEY}")'
            )
            return


def _within(values: np.ndarray, low: float = -np.inf, high: float = np.inf) -> str | None:
    outside = values[(values < low) | (values > high)]
    if not outside.size:
        return None
    if low == high:
        return f"has {outside[0]!s} where {low:g} is expected"
    bound = f"below {low:g}" if outside[0] < low else f"above {high:g}"
    return f"has {outside[0]!s}, which is {bound}"


def _positive(values: np.ndarray) -> str | None:
    return f"has {values.min()!s}, which is not positive" if (values <= 0).any() else None


def _not_all_negative(values: np.ndarray, fewest: int = 1) -> str | None:
    return "is negative throughout" if values.size >= fewest and (values < 0).all() else None


def _covariance(matrix: np.ndarray) -> str | None:
    slack = _SLACK * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > slack:
        return "is not symmetric"
    if len(matrix) <= _LARGEST_MATRIX and np.linalg.eigvalsh(matrix.astype(float))[0] < -slack:
        return "has a negative eigenvalue"
    return None


def _stable_poles(pairs: np.ndarray) -> str | None:
    return _growth(np.hypot(pairs[..., 0], pairs[..., 1]).max(), 1 + _SLACK, "a pole")


def _stable_matrix(matrix: np.ndarray) -> str | None:
    if len(matrix) > _LARGEST_MATRIX:
        return None
    power = matrix
    for _ in range(_SQUARINGS):  # a power whose norm is below 1 settles it, ten times as fast
        power = power @ power
        if np.square(power).sum() < 1:
            return None
    largest = np.abs(np.linalg.eigvals(matrix.astype(float))).max()
    # A repeated eigenvalue moves by a root of the rounding.
    return _growth(largest, 1 + _ROUNDING**0.5, "an eigenvalue")


def _stable_denominators(rows: np.ndarray, error: float = np.inf) -> str | None:
    """Each row is a filter's a. Rounding it may change the response by the share `error`."""
    order = int(max(np.flatnonzero(rows.any(axis=0)), default=0))
    rows = rows[:, : order + 1].astype(float)
    rows = rows[np.isfinite(rows).all(axis=1) & (rows[:, 0] != 0)]
    if not order or not len(rows) or order > _LARGEST_MATRIX or len(rows) * order**3 > _MOST_WORK:
        return None
    companions = np.tile(np.eye(order, k=-1), (len(rows), 1, 1))
    companions[:, 0] = -rows[:, 1:] / rows[:, :1]
    poles = np.linalg.eigvals(companions)
    # An integrator or an oscillator has all its poles on the circle by design: their product is 1.
    last = rows[np.arange(len(rows)), order - (rows[:, ::-1] != 0).argmax(axis=1)]
    lossy = np.abs(last) != np.abs(rows[:, 0])
    fault = _growth(np.abs(poles[lossy]).max(initial=0), 1, "a pole")
    if fault := fault or _growth(np.abs(poles).max(), 1 + _SLACK**0.5, "a pole"):
        return f"{fault} in float32"
    # The denominator is least beside its poles.
    beside = np.exp(1j * np.angle(poles[lossy]))
    least = np.abs(beside[:, :, None] - poles[lossy][:, None, :]).prod(axis=2).min(axis=1)
    shares = _ROUNDING * np.abs(rows[lossy] / rows[lossy, :1]).sum(axis=1) / least
    if shares.max(initial=0) <= error:
        return None
    return (
        "has poles so near the unit circle that float32 can change the response by "
        f"{min(shares.max(), 1):.0%}"
    )


def _growth(modulus: float, most: float, what: str) -> str | None:
    return f"is unstable: it has {what} of modulus {modulus:.7g}" if modulus > most else None


_CHECKS: dict[str, Callable[..., str | None]] = {
    "within": _within,
    "positive": _positive,
    "not_all_negative": _not_all_negative,
    "covariance": _covariance,
    "stable_poles": _stable_poles,
    "stable_matrix": _stable_matrix,
    "stable_denominators": _stable_denominators,
}
