"""Whether a result matches the expected one, and where it first does not."""

from __future__ import annotations

import numpy as np


def difference(
    got: np.ndarray, expected: np.ndarray, tol: float | None, per_token: bool = False
) -> str | None:
    """The first wrong element in words, or None. Without a `tol` the bits must match."""
    if got.shape != expected.shape:
        return f"the shape is {list(got.shape)}, expected {list(expected.shape)}"
    if tol is None:
        wrong, allowed = differing_bits(got, expected), "bit for bit"
    else:
        finite = np.isfinite(expected)
        bound = tol * max(1.0, float(np.abs(expected[finite]).max(initial=0)))
        with np.errstate(invalid="ignore"):
            close = np.abs(got.astype(np.float64) - expected) <= bound
        wrong = np.where(finite, ~close, differing_bits(got, expected))
        allowed = f"within {bound:.3g}"
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    place = f"token {at[0]}, element {at[1]}" if per_token else f"element {list(at)}"
    return (
        f"{place} is {_spelled(got[at])}, expected {_spelled(expected[at])} {allowed}; "
        f"{wrong.sum()} of {wrong.size} values differ"
    )


def differing_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sign of a zero counts, and any NaN matches any NaN."""
    if first.dtype.kind != "f":  # an integer state
        return first != second
    return (first.view(np.uint32) != second.view(np.uint32)) & ~(np.isnan(first) & np.isnan(second))


def _spelled(value: np.float32) -> str:
    return f"{value!s} ({value.view(np.uint32):08x})"
