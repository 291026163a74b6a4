"""The checks that a precondition can name. Each returns what is wrong, in words, or None."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_LARGEST_MATRIX = 512  # the time to find eigenvalues grows with the cube
_MOST_WORK = 2**28
_MOST_SECTIONS = 128
_SQUARINGS = 8
_ROUNDING = 2.0**-24
_SMALLEST = 2.0**-126  # of the normal numbers
_SLACK = 1e-5  # for a matrix or a pole that is meant to lie on the boundary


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


def _not_tiny(values: np.ndarray, least: float) -> str | None:
    tiny = values[(values > 0) & (values < least)]
    return f"has {tiny[0]!s}, which is between 0 and {least:g}" if tiny.size else None


def _not_all_negative(values: np.ndarray, fewest: int = 1) -> str | None:
    return "is negative throughout" if values.size >= fewest and (values < 0).all() else None


def _covariance(matrix: np.ndarray) -> str | None:
    slack = _SLACK * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > slack:
        return "is not symmetric"
    if len(matrix) <= _LARGEST_MATRIX and np.linalg.eigvalsh(matrix.astype(float))[0] < -slack:
        return "has a negative eigenvalue"
    return None


def _innovation(
    prior: np.ndarray, design: np.ndarray, drift: np.ndarray, noise: np.ndarray, error: float
) -> str | None:
    """Whether float32 can invert a Kalman filter's H P H' + R, given P0, H, Q and R."""
    design = design.astype(float)
    both = design @ design.T + noise
    if abs(np.linalg.det(both)) <= _ROUNDING**2 * both.diagonal().prod():
        return "meets an H and an R that are singular together: give each measurement some noise"
    first = (design @ prior @ design.T).diagonal()
    later = (design @ drift @ design.T + noise).diagonal()
    if 0 < later.prod() < _SMALLEST or (first + later).prod() > 1 / _SMALLEST:
        return "and the other covariances are too far from 1: change the units"
    if (ratio := (first / later)[later > 0].max(initial=0)) * _ROUNDING > error:
        return f"is {ratio:.1g} times the noise, which rounding then hides: start less diffusely"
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


def _quiet_cascade(sections: np.ndarray, error: float) -> str | None:
    """Later sections may amplify an earlier one's rounding to the share `error` of the output."""
    if len(sections) > _MOST_SECTIONS:
        return None
    sections = sections.astype(float)
    poles = np.concatenate([np.roots(row[3:]) for row in sections])
    if not np.abs(poles).max() < 1:
        return None
    # A response changes fastest beside a pole, within its distance from the circle.
    beside = np.abs(np.angle(poles)) + np.linspace(-4, 4, 17)[:, None] * (1 - np.abs(poles))
    angles = np.unique(np.clip(np.append(beside, np.linspace(0, np.pi, 129)), 0, np.pi))
    delays = np.exp(-1j * np.outer(range(3), angles))
    below = np.abs(sections[:, 3:] @ delays) ** 2
    gains = np.abs(sections[:, :3] @ delays) ** 2 / below
    after = np.cumprod(np.vstack([np.ones_like(angles), gains[:0:-1]]), axis=0)[::-1] / below
    widths = np.gradient(angles) / np.pi
    powers = np.cumprod(gains, axis=0) @ widths
    if powers.min() < (_SMALLEST * _ROUNDING / error) ** 2:
        return "has a gain that is too small for float32"
    share = _ROUNDING * np.sqrt(powers @ (after @ widths) / powers[-1])
    return f"amplifies rounding to {min(share, 1):.0%} of the output" if share > error else None


def _growth(modulus: float, most: float, what: str) -> str | None:
    return f"is unstable: it has {what} of modulus {modulus:.7g}" if modulus > most else None


CHECKS: dict[str, Callable[..., str | None]] = {
    "within": _within,
    "positive": _positive,
    "not_tiny": _not_tiny,
    "not_all_negative": _not_all_negative,
    "covariance": _covariance,
    "innovation": _innovation,
    "stable_poles": _stable_poles,
    "stable_matrix": _stable_matrix,
    "stable_denominators": _stable_denominators,
    "quiet_cascade": _quiet_cascade,
}
